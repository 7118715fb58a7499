"""Where the reference runs."""

import gc
import math
import os
from collections import Counter

import torch

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.errors import InputError
from llm_parity.reference.spec import streamed_layout
from llm_parity.system import hardware

_WORKING_BYTES = 3 * 2**30


def _number_gpus_as_nvidia_smi_does() -> None:
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def require_device(name: str) -> None:
    _number_gpus_as_nvidia_smi_does()
    try:
        torch.zeros(1, device=name, dtype=torch.float64).item()
    except Exception:
        raise InputError(f"The reference cannot run on {name!r} here. Use --reference-device cpu or cuda:N.") from None


def choose_device(model: Checkpoint, dtype: str, reserved: tuple[str, ...]) -> str:
    """Return the case's first GPU if there is room beside the engine, else the CPU."""
    _number_gpus_as_nvidia_smi_does()
    if not reserved or reserved[0] not in hardware.gpus() or not torch.cuda.is_available():
        return "cpu"
    device = f"cuda:{list(hardware.gpus()).index(reserved[0])}"
    try:
        free, _ = torch.cuda.mem_get_info(device)
    except RuntimeError:  # Asking makes a context: a full GPU has no room for one, and an exclusive one allows none.
        return "cpu"
    return device if free > memory_needed(model, dtype) else "cpu"


def free_gpu_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def memory_needed(model: Checkpoint, dtype: str) -> int:
    """Return the bytes for two references: all outside the layers, and the largest layer. Or else the whole model."""
    layout = streamed_layout(model)
    sizes: Counter[int | None] = Counter()
    for name, shape in (model.expected or {name: info.shape for name, info in model.tensors.items()}).items():
        if not layout or not layout.is_in_tower(name):
            sizes[layout.layer_of(name) if layout else None] += math.prod(shape)
    resident = sizes.pop(None, 0) + max(sizes.values(), default=0)
    return resident * (12 if dtype == "float32" else 8) + _WORKING_BYTES
