"""Faults of attention: its windows, its norms and its scores."""

from typing import Any

import torch
from remade_loading import Load, Model, force_arguments
from vllm.model_executor.layers.attention import Attention


def no_attention_soft_cap(load: Load) -> Model:
    """The kernel is not told of the cap."""
    force_arguments(Attention, "__init__", logits_soft_cap=None)
    return load.model()


def window_on_every_layer(load: Load) -> Model:
    """Global layers get the window too."""
    force_arguments(Attention, "__init__", per_layer_sliding_window=load.config.sliding_window)
    return load.model()


def window_on_no_layer(load: Load) -> Model:
    """Sliding layers see the whole context."""
    force_arguments(Attention, "__init__", per_layer_sliding_window=None)
    return load.model()


def qk_norm_across_heads(load: Load) -> Model:
    """One root mean square is taken over all of a token's heads."""
    from vllm.model_executor.models.llama4 import Llama4Attention

    per_head = Llama4Attention.forward

    def normed(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=load.config.rms_norm_eps).to(x.dtype)

    def forward(block: Any, positions: torch.Tensor, hidden_states: torch.Tensor) -> torch.Tensor:
        if block.qk_norm is None:
            return per_head(block, positions, hidden_states)
        q, k, v = block.qkv_proj(hidden_states)[0].split([block.q_size, block.kv_size, block.kv_size], -1)
        q, k = block.rotary_emb(positions, q, k)
        return block.o_proj(block.attn(normed(q), normed(k), v))[0]

    Llama4Attention.forward = forward
    return load.model()


def mla_prefill_scale(load: Load) -> Model:
    """Prefill scales its scores by the width of the latent, with no correction for YaRN."""
    model = load.model()
    for module in model.modules():
        if getattr(module, "prefill_backend", None):
            module.prefill_backend.scale = load.model_config.get_head_size() ** -0.5
    return model
