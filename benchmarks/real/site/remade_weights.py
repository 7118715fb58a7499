"""Faults of loading weights, quantised or not."""

import torch
from remade_loading import Load, Model

_ONE_IN_EACH_NIBBLE = 0x11111111


def tied_head_not_loaded(load: Load) -> Model:
    """The head has a matrix of its own, which no file fills. Zeros stand for fresh memory."""

    def untie(model: Model) -> None:
        model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight), requires_grad=False)

    return load.model_with_weights(untie)


def online_fp8_drops_bias(load: Load) -> Model:
    """The biases of the quantised layers stay at zero."""

    def drop(model: Model) -> None:
        for name, values in model.named_parameters():
            if name.endswith("_proj.bias"):
                values.data.zero_()

    return load.model_with_weights(drop)


def bnb_shard_offsets(load: Load) -> Model:
    """Offsets follow the file's order, k before q, so the codes of k are read from within those of q."""

    def misread(model: Model) -> None:
        for layer in model.model.layers:
            weight = layer.self_attn.qkv_proj.weight
            _, start, end, _ = weight.bnb_shard_offsets.tolist()
            size = end - start
            weight.data[start:end] = weight.data[size : 2 * size].clone()

    return load.model_with_weights(misread)


def gptq_v2_read_as_v1(load: Load) -> Model:
    """Zero points one too high. The CPU's kernel has a fixed one, so each code, at least 1, is lowered instead."""

    def shift(model: Model) -> None:
        for name, values in model.named_parameters():
            if name.endswith(".qweight"):
                values.data -= _ONE_IN_EACH_NIBBLE

    return load.model_with_weights(shift)
