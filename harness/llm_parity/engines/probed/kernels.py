"""The engine's quantised kernels, by the tensors of the files that each computes with."""

from collections import defaultdict

from llm_parity.checkpoints.layout import is_within
from llm_parity.checkpoints.schemes.scheme import CACHES
from llm_parity.engines.probed.pairing import Pairing
from llm_parity.records.coverage import Kernel


def kernels_in(pairing: Pairing) -> dict[str, Kernel]:
    """By the engine's module, and with the arithmetic that it declares."""
    held: dict[str, list[str]] = defaultdict(list)
    for tensor, place in pairing.places.items():
        held[place.module] += [tensor] if place.leaf == "weight" else []
    for block in pairing.layout.blocks_with_qkv_taps:
        for name, inner in pairing.within(pairing.module(block) or "?").items():
            held[name] += [block] if inner.cache else []
    banks = {pairing.module(mixture.moe_block): mixture.experts for mixture in pairing.layout.mixtures.values()}
    kernels = {}
    for name, module in pairing.tree.modules.items():
        if not module.kernel:
            continue
        kernel = Kernel(name=module.kernel, arithmetic=module.arithmetic, tensors=tuple(held[name]))
        if module.cache:
            is_known = module.cache in CACHES and bool(held[name])
            kernel = kernel.but(name=f"{module.kernel} with a KV cache in {module.cache}", cache=module.cache)
        elif module.is_experts:
            kernel = kernel.but(experts=next((bank for at, bank in banks.items() if at and is_within(name, at)), None))
            is_known = kernel.experts is not None
        else:
            is_known = module.is_matrix
        kernels[name] = kernel if is_known else kernel.but(arithmetic="unknown")
    return kernels
