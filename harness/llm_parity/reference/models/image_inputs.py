"""Runs a model on a prompt with images. The tower runs once for each set of images, however many passes follow."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from llm_parity.records.images import ImageChat
from llm_parity.reference.images import Inputs, pixel_key
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.wrapping import wrapped


class _DecoderReachedError(Exception):
    pass


def decoder_arguments(
    side: LayerwiseModel, chat: ImageChat, tokens: torch.Tensor | None = None, pixels: torch.Tensor | None = None
) -> dict[str, Any]:
    """Run the model's own forward up to its language model, and return what that is given.

    `tokens` may go on past the prompt. `pixels` stand in place of the processor's.
    """
    side.load_towers()
    inputs, arguments = side.processor.inputs(chat), {}
    prompt_length = inputs["input_ids"].shape[1]
    tokens = (inputs["input_ids"] if tokens is None else tokens).to(side.device)
    plain = tokens.clone()  # A placeholder that the model generates stands for no image.
    plain[:, prompt_length:][tokens[:, prompt_length:] == side.processor.placeholder] = 0
    if pixels is not None:
        inputs[pixel_key(inputs)] = pixels

    def stop(forward: Callable[..., Any], /, **options: Any) -> None:
        arguments.update(options)
        raise _DecoderReachedError

    with contextlib.ExitStack() as stack, contextlib.suppress(_DecoderReachedError):
        stack.enter_context(wrapped(side.module(side.layout.decoder), stop))
        stack.callback(_forget_rope_deltas, side)
        if hasattr(owner := side.model.base_model, "get_image_features"):
            stack.enter_context(wrapped(owner, partial(_remembered, side, chat), "get_image_features"))
        side.model(**_extended(side, inputs, plain), use_cache=False)
    if not plain.equal(tokens):
        arguments["inputs_embeds"][:, prompt_length:] = side.module(side.layout.embedding)(tokens[:, prompt_length:])
    if (positions := arguments.get("position_ids")) is not None:
        # RoPE sees only differences, so a model may start from 1 where an engine starts from 0.
        arguments["position_ids"] = positions - positions[..., :1]
    both_ways = 0 if side.has_causal_images else prompt_length
    return arguments | {"attention_mask": _causal_after(both_ways, arguments.get("attention_mask"))}


def _remembered(side: LayerwiseModel, chat: ImageChat, run: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if chat.images not in side.image_features:
        features = side.image_features[chat.images] = run(*args, **options)
        if getattr(features, "pooler_output", None) is not None:  # The tower's own states are many times as large.
            for name in {"hidden_states", "last_hidden_state"} & features.keys():
                features[name] = None
    return side.image_features[chat.images]


def _forget_rope_deltas(side: LayerwiseModel) -> None:
    """A model with M-RoPE would shift the positions of later passes by them."""
    if hasattr(side.model.base_model, "rope_deltas"):
        side.model.base_model.rope_deltas = None


def _extended(side: LayerwiseModel, inputs: Inputs, tokens: torch.Tensor) -> Inputs:
    prompt, extended = inputs["input_ids"], {}
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor):
            if value.shape == prompt.shape:
                more = 0, tokens.shape[1] - prompt.shape[1]
                value = torch.nn.functional.pad(value, more, value=int(name == "attention_mask"))
            value = value.to(side.device, side.dtype if value.is_floating_point() else None)
        extended[name] = value
    return extended | {"input_ids": tokens}


def _causal_after(length: int, mask: Any) -> Any:
    """Hide later tokens from earlier ones, but within the first `length`. Generated tokens come one by one."""
    if isinstance(mask, dict):
        return {kind: _causal_after(length, inner) for kind, inner in mask.items()}
    if not isinstance(mask, torch.Tensor) or mask.ndim != 4:
        return mask
    keys = torch.arange(mask.shape[-1], device=mask.device)
    hidden = (keys > keys[:, None]) & (keys >= length)
    return mask.masked_fill(hidden, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)
