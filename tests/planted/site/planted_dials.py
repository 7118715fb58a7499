"""Faults that work inside a compiled graph, where hooks do not fire.

With PLANTED_DIALS set, each block's output is multiplied by a factor for each row. A fault changes those factors before
a step, so one compilation serves every fault.
"""

import re

_BLOCK = re.compile(r".*\.\d+\.(self_attn|mlp|block_sparse_moe|mamba)")
EAGER, COMPILED = 0, 1


def add_dials(model, config):
    import torch

    def with_dial(block, forward):
        def dialled(*args, **options):
            output = forward(*args, **options)
            factors = block.dial[COMPILED if torch.compiler.is_compiling() else EAGER]
            return (output * factors[: output.shape[0]]).to(output.dtype)

        return dialled

    rows = config.scheduler_config.max_num_batched_tokens + 1
    for name, block in model.named_modules():
        if _BLOCK.fullmatch(name):
            block.dial = torch.ones(2, rows, 1, dtype=torch.float32)
            block.forward = with_dial(block, block.forward)


def turn_dials(plants, faults):
    for block in plants.model.modules():
        if hasattr(block, "dial"):
            block.dial.fill_(1)
    for fault in faults:
        chosen = plants.rows(fault).nonzero()[:, 0]
        for mode in [COMPILED] if fault.get("only_compiled") else [EAGER, COMPILED]:
            plants.module(fault).dial[mode, chosen] = fault["by"]
