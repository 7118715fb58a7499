"""Compares vLLM's quantised matrices with the files'."""

from typing import Any

import torch
from vllm import LLM

from llm_parity.engines.repro.parts.judging import is_fault
from llm_parity.engines.repro.parts.quantised import Matrices


@torch.no_grad()
def weight_faults(llm: LLM, decoded: Any, names: list[str], matrices: Matrices, unit: float, limit: float) -> int:
    """Read a block's matrices out of the engine, an input at a time. No kernel rounds such inputs."""
    block, engine_block = names
    engine, faults = llm.apply_model(lambda model: model)[0], 0
    # An engine rounds again what has one scale for a whole tensor.
    scaled_by_row = {module for module, _, scheme in matrices.values() if scheme.grid and scheme.grid.rows}
    for name, layer in engine.get_submodule(engine_block).named_modules():
        path, _, leaf = f"{block}.{name}".removesuffix(".base_layer").rpartition(".")
        fused = [f"{path}.{part}" for part in getattr(engine, "packed_modules_mapping", {}).get(leaf, [leaf])]
        if not hasattr(layer, "quant_method") or not scaled_by_row.issuperset(fused):
            continue
        right = torch.cat([decoded.get_submodule(part).weight for part in fused]).T
        size = -1 if getattr(layer, "input_scale", None) is None else -8 * float(layer.input_scale.max())
        rows = (size * torch.eye(len(right))).to(next(layer.parameters()).device, llm.llm_engine.model_config.dtype)
        held = layer.quant_method.apply(layer, rows, None).float().cpu() / size
        # Sorted, since an engine may put a layer's outputs in another order.
        error = (held.sort().values - right.sort().values).norm() / right.norm()
        faults += is_fault(f"the weights of {' and '.join(fused)}", error / unit, limit)
    return faults
