"""Quantised checkpoints as compressed-tensors itself writes them, with the values that it decodes them to."""

import re

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from suites.variants import rewrite

_FORMATS = {
    "FP8": "float",
    "W8A8": "int",
    "W4A16": "pack",
    "W8A16": "pack",
    "NVFP4": "nvfp4-pack",
    "MXFP4": "mxfp4-pack",
}


def group(preset, targets=("Linear",), inputs=None, **weights):
    """One entry of `config_groups`. `inputs` and the rest change its preset."""
    settings = preset_name_to_scheme(preset, list(targets)).model_dump(mode="json")
    settings["weights"] |= weights
    if inputs:
        settings["input_activations"] |= inputs
    return settings | {"format": next(f"{kind}-quantized" for name, kind in _FORMATS.items() if name in preset)}


def compressed(settings, weight):
    """The tensors of one module, and what the library makes of them."""
    scheme = QuantizationScheme(**settings)
    args, state = scheme.weights, {"weight": weight.float()}
    rows, columns = args.block_structure or (len(weight) if args.strategy == "tensor" else 1, args.group_size)
    if args.actorder == "group":
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        state["weight_g_idx"], weight = (order.argsort() // columns).int(), weight[:, order]
    blocks = weight.float().unflatten(1, (-1, columns or weight.shape[1])).unflatten(0, (-1, rows))
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(blocks.min(), blocks.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, state.get("weight_global_scale"))
    is_whole = args.strategy == "tensor"
    state |= {"weight_scale": scale.reshape(1) if is_whole else scale, "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    stored = compressor.compress(state, scheme)
    return {key: value.data for key, value in stored.items()}, compressor.decompress(stored, scheme)["weight"].float()


def write(source, folder, *groups, input_scale=0.5, cache_scale=None, **config):
    """The last group that names a module takes it. Returns the folder, and each quantised weight's values."""
    decoded = {}

    def quantise(table):
        for name in [name for name in table if name.endswith("_proj.weight")]:
            module = name.removesuffix(".weight")
            own = [one for one in groups if one["targets"] == ["Linear"] or re.match(one["targets"][0][3:], module)][-1]
            stored, decoded[name] = compressed(own, table.pop(name))
            table |= {f"{module}.{key}": value for key, value in stored.items()}
            if (inputs := own["input_activations"]) and inputs["dynamic"] is False:
                table[f"{module}.input_scale"] = torch.tensor([input_scale])
            if cache_scale and module[-6:] in ("k_proj", "v_proj"):
                table[f"{module[:-5]}_scale"] = torch.tensor([cache_scale])

    settings = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ["lm_head"]}
    settings |= {"config_groups": {f"group_{at}": one for at, one in enumerate(groups)}, "format": groups[0]["format"]}
    if cache_scale:
        settings["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
    return rewrite(source, folder, quantise, {"quantization_config": settings | config}), decoded
