"""Checkpoints on the Hugging Face hub."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import tenacity

from llm_parity.checkpoints.checkpoint import SMALL_SUFFIXES, Checkpoint, in_folder
from llm_parity.checkpoints.tasks import module_folders
from llm_parity.checkpoints.tensor_files import DTYPES, TensorInfo
from llm_parity.errors import InputError, describe

_BUSY = (408, 429, 500, 502, 503, 504)
_patiently = tenacity.Retrying(
    retry=tenacity.retry_if_exception(lambda error: _status(error) in _BUSY),
    wait=tenacity.wait_exponential(max=30),
    stop=tenacity.stop_after_attempt(7),
    reraise=True,
)


@functools.cache
def fetch(repo: str, revision: str | None, weights: bool) -> Checkpoint:
    """Download the small files, and the weights that transformers would read if they are wanted.

    A branch is resolved once for each process, so that all files are of one commit though the branch moves.
    """
    from huggingface_hub import hf_hub_download

    try:
        if not weights:
            return _without_weights(repo, revision)
        checkpoint = fetch(repo, revision, False)
        _for_each(list(checkpoint.remote_sizes), lambda name: hf_hub_download(repo, name, revision=checkpoint.revision))
        return replace(checkpoint, remote_tensors={}, remote_sizes={})
    except InputError:
        raise
    except Exception as error:
        raise _refusal(repo, revision, error) from None


def _for_each(names: list[str], ask: Callable[[str], Any]) -> dict[str, Any]:
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(lambda name: _patiently(ask, name), names), strict=True))


def _without_weights(repo: str, revision: str | None) -> Checkpoint:
    """Download the small files. Asking for the weights' sizes also shows whether this user may download them."""
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url

    api = HfApi()
    try:
        info = _patiently(api.model_info, repo, revision=revision, timeout=30)
        # This notes the branch's commit in the hub's cache, where a run with no network finds it.
        commit = _patiently(api.resolve_revision, repo, revision=revision).resolved
        if commit != info.sha:
            info = _patiently(api.model_info, repo, revision=commit, timeout=30)
    except Exception as error:
        return _from_cache(repo, revision, error)

    def header(name: str) -> dict[str, TensorInfo]:
        if not name.endswith(".safetensors"):
            return {}
        tensors = api.parse_safetensors_file_metadata(repo, name, revision=commit).tensors
        return {k: TensorInfo(name, k, DTYPES.get(t.dtype, t.dtype), tuple(t.shape)) for k, t in tensors.items()}

    def size(name: str) -> int:
        return get_hf_file_metadata(hf_hub_url(repo, name, revision=commit), timeout=30).size or 0

    files = tuple(sorted(item.rfilename for item in info.siblings or () if "/" not in item.rfilename))
    small = [name for name in files if name.endswith(SMALL_SUFFIXES)]
    if not small:
        raise InputError(f"{repo} has no config.json. For a GGUF file, download it and give its path.")
    paths = _for_each(small, lambda name: hf_hub_download(repo, name, revision=commit))
    checkpoint = Checkpoint(repo, Path(paths[small[0]]).parent, files, commit)
    folders = tuple(f"{name}/" for name in module_folders(checkpoint.folder))
    of_modules = [item.rfilename for item in info.siblings or () if item.rfilename.startswith(folders)]
    _for_each(of_modules, lambda name: hf_hub_download(repo, name, revision=commit))
    absent = [name for name in checkpoint.weight_files if not (checkpoint.folder / name).is_file()]
    return replace(checkpoint, remote_sizes=_for_each(absent, size), remote_tensors=_for_each(absent, header))


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _from_cache(repo: str, revision: str | None, error: Exception) -> Checkpoint:
    """Return an earlier download, for when the hub is out of reach."""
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
    if _status(error) == 429:
        return InputError(f"The hub keeps refusing {repo} for too many requests. Set HF_TOKEN, or try again later.")
    return InputError(
        f"{repo} is not a folder here, and cannot be downloaded ({describe(error, 200)}). "
        "Check the name and the network, or give a local folder."
    )
