"""Lets SGLang run on a CPU, for which PyPI has no build of its kernels. It is copied into SGLang's environment.

SGLang imports names from `sgl_kernel` even where it goes on to use PyTorch. Here every name can be imported and none
computes: a call raises, so no result comes from this file.
"""

import importlib.machinery
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

NAME = "parity_sglang_fallbacks"
_NEEDED = ("sgl_kernel", "sgl_kernel.speculative", "sgl_kernel.mamba")
"""SGLang does without the others where it cannot import them."""


class _AbsentKernels(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*args: object, **options: object) -> None:
            raise RuntimeError(f"{self.__name__}.{name} is a compiled kernel, of which this environment has no build")

        return absent


class _Importer:
    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name == "sglang.srt.lora.layers":
            _do_without_pinning()
        importer: Any = self
        return importlib.machinery.ModuleSpec(name, importer, is_package=True) if name in _NEEDED else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _AbsentKernels(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _do_without_pinning() -> None:
    """SGLang's LoRA code asks for pinned memory on any device, and a CPU build of torch refuses."""
    import torch

    def unpinned(make: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, pin_memory=False, **options: make(*args, **options)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


if __name__ == NAME:
    os.environ.setdefault("SGLANG_USE_CPU_ENGINE", "1")
    sys.meta_path.insert(0, _Importer())
