"""Patches of the kind that training libraries make, for `--engine transformers --engine-arg patch=...`."""

import sys

import torch


def fused_activation(model):
    """Harmless: it rounds once."""
    for layer in model.model.layers:
        layer.mlp.act_fn.forward = lambda rows: torch.nn.functional.silu(rows.float()).to(rows.dtype)


def wrong_activation(model):
    model.model.layers[2].mlp.act_fn.forward = torch.nn.functional.gelu


def backward_rotation(model):
    source = sys.modules[type(model).__module__]
    rotate = source.rotate_half
    source.rotate_half = lambda rows: -rotate(rows)


def without_value_bias(model):
    for layer in model.model.layers:
        values = layer.self_attn.v_proj
        values.forward = lambda rows, values=values: torch.nn.functional.linear(rows, values.weight)
