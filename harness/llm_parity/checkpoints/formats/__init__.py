"""The formats that can be derived from a model. A new one is a file here and a line in FORMATS."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from llm_parity.checkpoints.checkpoint import Checkpoint, in_folder
from llm_parity.checkpoints.find import find, short_name
from llm_parity.checkpoints.formats import bnb, earlier, gguf_file, lora, plain, quantised
from llm_parity.checkpoints.weights import is_projection
from llm_parity.errors import UnsuitedError
from llm_parity.system import cache
from llm_parity.system.files import safe_name
from llm_parity.system.progress import Say

_RECIPE = 2  # Raise it when a format's bytes change, so that old entries are not used.
Writer = Callable[[Checkpoint, Path], None]


@dataclass(frozen=True)
class Format:
    write: Writer | None = None
    """None where the engine gets the model untouched."""
    bits: float | None = None
    """For each quantised weight, with its share of the scales. None where nothing is quantised."""
    inflight: bool = False
    seeded_adapter: bool = False
    gguf: bool = False

    @property
    def quantises(self) -> bool:
        return self.bits is not None


FORMATS = {
    "as-is": Format(),
    "safetensors": Format(plain.write_safetensors),
    "sharded": Format(plain.write_sharded),
    "bin": Format(plain.write_bin),
    "bnb-nf4": Format(bnb.write_nf4, bits=4.13),
    "bnb-int8": Format(bnb.write_int8, bits=8),
    "bnb-inflight": Format(bits=4.13, inflight=True),
    "lora": Format(seeded_adapter=True),
    "gguf": Format(partial(gguf_file.write, kind="F16"), gguf=True),
    "gguf-q8_0": Format(partial(gguf_file.write, kind="Q8_0"), bits=8.5, gguf=True),
    "gguf-q4_0": Format(partial(gguf_file.write, kind="Q4_0"), bits=4.5, gguf=True),
    **{kind: Format(partial(quantised.write, kind=kind), bits=8 if "8" in kind else 4.25) for kind in quantised.KINDS},
}
GROUPS = {"quantised": quantised.KINDS}
CHOICES = (*FORMATS, *GROUPS, "all")


def ungrouped(names: list[str]) -> list[str]:
    return [member for name in names for member in GROUPS.get(name, [name])]


def obstacle(name: str, model: Checkpoint) -> str | None:
    """Return why the format cannot be derived from this model, if it cannot."""
    wanted = FORMATS[name]
    if model.gguf:
        return None if name == "as-is" else "the model is a GGUF file already"
    if model.task != "generate" and (wanted.quantises or wanted.gguf or wanted.seeded_adapter):
        return "this format is derived for models that generate"
    if (wanted.quantises or wanted.gguf) and model.quantisation:
        return "the model is quantised already"
    if wanted.gguf and model.config["model_type"] not in gguf_file.MODEL_TYPES:
        return f"GGUF is derived for these model types only: {', '.join(gguf_file.MODEL_TYPES)}"
    return quantised.obstacle(name, model) if name in quantised.KINDS else None


def require_derivable(name: str, model: Checkpoint) -> None:
    if reason := obstacle(name, model):
        raise UnsuitedError(f"Cannot derive {name} from {model.source}: {reason}. Use the format as-is.")


def derive(name: str, model: Checkpoint, say: Say) -> Checkpoint:
    wanted = FORMATS[name]
    if wanted.write is None:
        return model
    require_derivable(name, model)
    folder = _entry(name, model, wanted.write, _size(wanted, model), say)
    return find(str(folder / gguf_file.FILE)) if wanted.gguf else in_folder(folder, trusted=model.trusted)


def bytes_to_derive(name: str, model: Checkpoint) -> int:
    """Return the room that it takes: zero where the cache has it.

    That is not known before the weights are downloaded.
    """
    if FORMATS[name].write is None:
        return 0
    if model.has_data and (cache.area("checkpoints") / _entry_name(name, model)).is_dir():
        return 0
    return _size(FORMATS[name], model)


def _size(wanted: Format, model: Checkpoint) -> int:
    if wanted.bits is None:
        return model.weight_bytes
    if not model.stored:  # The headers of pickled weights cannot be read from afar.
        return int(model.weight_bytes * wanted.bits / 16)
    sizes = [
        math.prod(info.shape) * wanted.bits / 8 if is_projection(model, name) else info.nbytes
        for name, info in model.tensors.items()
    ]
    return int(sum(sizes))


def seeded_adapter(model: Checkpoint, seed: int, say: Say) -> Checkpoint:
    place = cache.digest(model.source)[:6]  # An adapter names its base, so an equal base elsewhere gets its own.
    return in_folder(_entry(f"lora{seed}-{place}", model, partial(lora.write, seed=seed), 0, say))


def earlier_weights(model: Checkpoint, say: Say) -> Checkpoint:
    return in_folder(_entry("earlier", model, earlier.write, model.weight_bytes, say), trusted=model.trusted)


def _entry(name: str, model: Checkpoint, write: Writer, size: int, say: Say) -> Path:
    def build(folder: Path) -> None:
        cache.require_space(folder, size, f"Deriving {name}")
        say(f"Deriving {name} from {model.source}")
        write(model, folder)

    return cache.entry("checkpoints", _entry_name(name, model), build, sealed=True)


def _entry_name(name: str, model: Checkpoint) -> str:
    key = cache.digest(_RECIPE, model.fingerprint, version("bitsandbytes") if "bnb" in name else None)
    return f"{safe_name(short_name(model.source))}-{name}-{key}"
