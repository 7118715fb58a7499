"""The engine's quantised kernels, by the tensors of the files that each computes with."""

from collections import defaultdict

from llm_parity.checkpoints.layout import is_within
from llm_parity.checkpoints.schemes.scheme import CACHES
from llm_parity.engines.probed.pairing import Pairing
from llm_parity.records.coverage import Kernel


def kernels_in(pairing: Pairing) -> dict[str, Kernel]:
    """Return them by the engine's module, with the arithmetic that each declares."""
    held: dict[str, list[str]] = defaultdict(list)
    for tensor, place in pairing.places.items():
        if place.leaf == "weight":
            held[place.module].append(tensor)
    for block in pairing.layout.blocks_with_qkv_taps:
        for name, inner in pairing.within(pairing.module(block) or "?").items():
            if inner.kernel and inner.kernel.kv_dtype:
                held[name].append(block)
    experts_by_block = {pairing.module(moe.moe_block): moe.experts for moe in pairing.layout.mixtures.values()}
    kernels = {}
    for name, module in pairing.tree.modules.items():
        if (declared := module.kernel) is None:
            continue
        kernel = Kernel(name=declared.name, arithmetic=declared.arithmetic, tensors=tuple(held[name]))
        if declared.kv_dtype:
            is_known = declared.kv_dtype in CACHES and bool(held[name])
            kernel = kernel.but(name=f"{declared.name} with a KV cache in {declared.kv_dtype}", cache=declared.kv_dtype)
        elif declared.is_experts:
            owners = (experts for block, experts in experts_by_block.items() if block and is_within(name, block))
            kernel = kernel.but(experts=next(owners, None))
            is_known = kernel.experts is not None
        else:
            is_known = module.is_matrix
        kernels[name] = kernel if is_known else kernel.but(arithmetic="unknown")
    return kernels
