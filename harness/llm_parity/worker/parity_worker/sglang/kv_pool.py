"""Reads a step's keys and values from SGLang's pool after the step has ended. No Python need run inside it."""

from typing import Any

import torch

from ..errors import NotApplicableError
from ..probes.host import FinishedStep, ReadRows

_PARTS = ("cached-keys", "cached-values")


def finished_step(runner: Any, batch: Any) -> FinishedStep:
    """A pool for layers with a window has slots of its own."""
    pools = (pool.name for pool in runner.token_to_kv_pool.layer_router.sub_pools())
    slots = dict.fromkeys(pools, batch.out_cache_loc)
    for layer_id in runner.token_to_kv_pool.layer_router.layer_ids():
        if not (stored := runner.token_to_kv_pool.layer_router.layer(layer_id)).owner:
            slots[stored.route.sub_pool] = runner.runner_ids.ids_in(stored.route.sub_pool, batch.out_cache_loc)
    return FinishedStep(batch.input_ids, batch.positions, torch.empty(0), slots)


def reader(runner: Any, attention: Any, part: str) -> ReadRows:
    if attention is None or part not in _PARTS:
        raise NotApplicableError("its pool is not read for latent attention")
    if runner.kv_cache_dtype.itemsize < 2:
        raise NotApplicableError(f"a pool in {runner.kv_cache_dtype} is not read")
    stored = runner.token_to_kv_pool.layer_router.layer(attention.layer_id)
    buffer = stored.key if part == _PARTS[0] else stored.value
    if buffer().shape[1:2] != (attention.tp_k_head_num,) or buffer().ndim != 3:
        raise NotApplicableError("its pool does not have one row for each token")
    return lambda step, rows: buffer()[step.slots[stored.route.sub_pool][rows].long()]
