"""Checkpoints on the Hugging Face hub."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from llm_parity.checkpoints.checkpoint import SMALL_SUFFIXES, Checkpoint, in_folder
from llm_parity.checkpoints.tensor_files import DTYPES, TensorInfo
from llm_parity.errors import InputError, describe


@functools.cache
def fetch(repo: str, revision: str | None, weights: bool) -> Checkpoint:
    """Downloads the small files, and the weights that transformers would read if they are wanted."""
    from huggingface_hub import HfApi, hf_hub_download

    try:
        info = HfApi().model_info(repo, revision=revision, timeout=30)
        files = tuple(sorted(item.rfilename for item in info.siblings or () if "/" not in item.rfilename))
    except Exception as error:
        return _from_cache(repo, revision, error)

    def download(names: list[str]) -> list[str]:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda name: hf_hub_download(repo, name, revision=revision), names))

    def header(name: str) -> dict[str, TensorInfo]:
        if not name.endswith(".safetensors"):
            return {}
        tensors = HfApi().parse_safetensors_file_metadata(repo, name, revision=revision).tensors
        return {k: TensorInfo(name, k, DTYPES.get(t.dtype, t.dtype), tuple(t.shape)) for k, t in tensors.items()}

    try:
        small = download([name for name in files if name.endswith(SMALL_SUFFIXES)])
        if not small:
            raise InputError(f"{repo} has no config.json. For a GGUF file, download it and give its path.")
        found = Checkpoint(repo, Path(small[0]).parent, files, info.sha)
        if weights:
            download(found.weight_files)
        absent = [name for name in found.weight_files if not (found.folder / name).is_file()]
        with ThreadPoolExecutor(8) as pool:
            return replace(found, remote_tensors=dict(zip(absent, pool.map(header, absent), strict=True)))
    except InputError:
        raise
    except Exception as error:
        raise _refusal(repo, revision, error) from None


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _from_cache(repo: str, revision: str | None, error: Exception) -> Checkpoint:
    """With the hub out of reach, an earlier download will do."""
    from huggingface_hub import try_to_load_from_cache

    if _status(error) != 404 and not isinstance(error, ValueError):
        for name in ("config.json", "adapter_config.json"):
            if isinstance(path := try_to_load_from_cache(repo, name, revision=revision), str):
                return replace(in_folder(Path(path).parent, Path(path).parent.name), source=repo)
    raise _refusal(repo, revision, error) from None


def _refusal(repo: str, revision: str | None, error: Exception) -> InputError:
    if type(error).__name__ == "RevisionNotFoundError":
        return InputError(f"{repo} has no revision {revision!r}. Check --revision.")
    if _status(error) in (401, 403, 404):
        return InputError(
            f"{repo}{f' at {revision}' if revision else ''} is not a folder here, and the hub does not give it "
            f"(HTTP {_status(error)}): it is unknown, private or gated. Check the name. For a gated model, ask for "
            f"access at https://huggingface.co/{repo}, then run `hf auth login` or set HF_TOKEN."
        )
    return InputError(
        f"{repo} is not a folder here, and cannot be downloaded ({describe(error, 200)}). "
        "Check the name and the network, or give a local folder."
    )
