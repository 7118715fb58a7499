"""The suspects that belong to no field: a token reads other tokens than it should."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from transformers import DynamicCache

from llm_parity.measure.ledger import Ledger
from llm_parity.records.suspects import Suspect
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import Pass, current_pass
from llm_parity.reference.models.taps import around_kernel
from llm_parity.reference.models.wrapping import first_tensor, with_first_tensor, wrapped

Dataflow = Literal["sees-next", "misses-itself", "forgets-chunks", "forgets-recurrent-state"]
DATAFLOW_SUSPECTS: dict[Dataflow, Suspect] = {
    "sees-next": Suspect("mask-shifted", "mask", "has its causal mask off by one: a token attends to the next one"),
    "misses-itself": Suspect("mask-shifted", "mask", "has its causal mask off by one: no token attends to itself"),
    "forgets-chunks": Suspect("state-lost", "state", "loses what came before a chunk when it prefills in chunks"),
    "forgets-recurrent-state": Suspect("state-lost", "state", "starts each chunk of a prompt from no recurrent state"),
}


@contextlib.contextmanager
def following(side: LayerwiseModel, flows: dict[Pass, Dataflow], ledger: Ledger) -> Iterator[None]:
    """Make each of these passes follow its suspect. They have one sequence, from its start."""
    with contextlib.ExitStack() as stack:
        for name, kind in side.layout.blocks.items() if flows else ():
            if kind == "attention":
                stack.enter_context(around_kernel(side, name, partial(_masked, flows, ledger)))
            if kind == "mixer":
                stack.enter_context(wrapped(side.module(name), partial(_chunk_by_chunk, side, flows, ledger)))
        yield


def _chunks(ledger: Ledger) -> np.ndarray:
    """Return the step that computed each row. Decode rows count with the prompt's last chunk."""
    rows = current_pass().padded.rows
    steps, is_decode = ledger.steps_of(rows), ledger.batch.rows.decode[rows]
    return np.where(is_decode, steps[~is_decode][-1], steps)


def _masked(
    flows: dict[Pass, Dataflow], ledger: Ledger, kernel: Callable[..., Any], /, *tensors: Any, **settings: Any
) -> Any:
    if (flow := flows.get(current_pass())) in (None, "forgets-recurrent-state"):
        return kernel(*tensors, **settings)
    query, rows = tensors[0], current_pass().padded.rows
    mask = tensors[3] if len(tensors) > 3 else settings.pop("attention_mask")
    position = torch.arange(len(rows), device=query.device)
    ahead = position - position[:, None]
    visible = ahead <= 0 if mask is None else mask if mask.dtype == torch.bool else mask == 0
    steps, chunks = (
        torch.as_tensor(values, device=query.device) for values in (ledger.steps_of(rows), _chunks(ledger))
    )
    if flow == "sees-next":
        visible = visible | ((ahead == 1) & (steps == steps[:, None]))
    elif flow == "misses-itself":
        visible = visible & ((ahead != 0) | (position == 0))
    else:
        is_decode = torch.as_tensor(ledger.batch.rows.decode[rows], device=query.device)
        visible = visible & ((chunks == chunks[:, None]) | is_decode[:, None])
    additive = torch.zeros(visible.shape, dtype=query.dtype, device=query.device).masked_fill(~visible, -torch.inf)
    return kernel(*tensors[:3], additive.view(1, 1, len(rows), -1), **settings)


def _chunk_by_chunk(
    side: LayerwiseModel,
    flows: dict[Pass, Dataflow],
    ledger: Ledger,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **options: Any,
) -> Any:
    flow, starts = flows.get(current_pass()), np.flatnonzero(np.diff(_chunks(ledger))) + 1
    if flow not in ("forgets-chunks", "forgets-recurrent-state") or not len(starts):
        return forward(*args, **options)
    hidden, cache, outputs = args[0] if args else options.pop("hidden_states"), DynamicCache(config=side.config), []
    if flow == "forgets-recurrent-state":  # The cache still carries the convolution's rows over.
        options["cache_params"] = cache
    for chunk in hidden.tensor_split(starts.tolist(), 1):
        outputs.append(forward(chunk, *args[1:], **options))
        for state in (state for layer in cache.layers for state in getattr(layer, "recurrent_states", {}).values()):
            if state is not None:
                state.zero_()
    return with_first_tensor(outputs[0], torch.cat([first_tensor(output) for output in outputs], 1))
