"""What is known of the arithmetic of vLLM's quantised kernels. docs/quantisation.md says which of them have run."""

from collections import defaultdict

from llm_parity.checkpoints.schemes.scheme import CACHES
from llm_parity.engines.probed.pairing import Pairing
from llm_parity.records.coverage import Arithmetic, Kernel

_EXACT = (
    "CPUInt8ScaledMMLinearKernel",
    "ChannelWiseTorchFP8ScaledMMLinearKernel",
    "PerTensorTorchFP8ScaledMMLinearKernel",
)
# These are known from their source alone, so no more is assumed than the size of their error.
_ROUGHLY = (
    "PerTensorTorchFP8ScaledMMLinearKernel by-batch",
    "ChannelWiseTorchFP8ScaledMMLinearKernel by-batch",
    "CPUInt8ScaledMMLinearKernel sgl",
    "CPUFp8BlockScaledMMKernel",
    "CPUFp8PerTensorScaledMMLinearKernel",
    "CutlassInt8ScaledMMLinearKernel",
    "TritonInt8ScaledMMLinearKernel",
    "CutlassFP8ScaledMMLinearKernel",
    "CutlassFP8ScaledMMLinearKernel by-batch",
    "FlashInferFP8ScaledMMLinearKernel",
    "CutlassFp8BlockScaledMMKernel",
    "TritonFp8BlockScaledMMKernel",
)
_WEIGHTS_ONLY = (
    "CPUWNA16LinearKernel",
    "TritonW4A16LinearKernel",
    "MarlinLinearKernel",
    "MacheteLinearKernel",
    "ExllamaLinearKernel",
    "MarlinFP8ScaledMMLinearKernel",
    "MarlinNvFp4LinearKernel",
    "MarlinMxFp4LinearKernel",
)
_ARITHMETIC: dict[str, Arithmetic] = {
    **dict.fromkeys(_EXACT, "exact"),
    **dict.fromkeys(_ROUGHLY, "roughly"),
    **dict.fromkeys(_WEIGHTS_ONLY, "weights-only"),
    "CPUInt8ScaledMMLinearKernel saturating": "saturating",
    "CPUWNA16LinearKernel int8-input": "roughly-int8",
}
_OF_CACHES: dict[str, Arithmetic] = {
    "CPUAttentionBackendImpl": "exact",
    "TritonAttentionImpl": "exact",
    "CPUAttentionBackendImpl truncating": "truncating",
}
"""They round keys and values as they store them, and nothing else."""


def kernels_in(pairing: Pairing) -> tuple[Kernel, ...]:
    held: dict[str, list[str]] = defaultdict(list)
    for tensor, place in pairing.places.items():
        held[place.module] += [tensor] if place.leaf == "weight" else []
    for block in pairing.layout.opened:
        for name, inner in pairing.within(pairing.module(block) or "?").items():
            held[name] += [block] if inner.cache else []
    kernels = []
    for name, module in pairing.tree.modules.items():
        if module.kernel and module.cache:
            is_known = module.cache in CACHES and held[name]
            arithmetic: Arithmetic = _OF_CACHES.get(module.kernel, "unknown") if is_known else "unknown"
            title = f"{module.kernel} with a KV cache in {module.cache}"
            kernels.append(Kernel(name=title, arithmetic=arithmetic, tensors=tuple(held[name]), cache=module.cache))
        elif module.kernel:
            arithmetic = _ARITHMETIC.get(module.kernel, "unknown")
            kernels.append(Kernel(name=module.kernel, arithmetic=arithmetic, tensors=tuple(held[name])))
    return tuple(kernels)
