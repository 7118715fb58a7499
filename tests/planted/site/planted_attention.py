"""A patch for `--engine transformers` that follows the JSON file in PLANTED_FILE, so that one load serves many runs.

The file may have `sdpa`, the kernel that torch must choose, and `scales`, a factor for the output of some modules.
"""

import json
import os
from functools import partial
from pathlib import Path

from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations import sdpa_attention

_BACKENDS = {
    "any": None,
    "math": [SDPBackend.MATH],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION],  # cuDNN refuses a single key.
}


def follow_file(model):
    forward, groups_heads = model.base_model.forward, sdpa_attention.use_gqa_in_sdpa
    asked = {}

    def on_kernel(*args, **options):
        asked.update(json.loads(Path(os.environ["PLANTED_FILE"]).read_text()))
        if (backends := _BACKENDS[asked["sdpa"]]) is None:
            return forward(*args, **options)
        with sdpa_kernel(backends, set_priority=True):
            return forward(*args, **options)

    def scale(name, module, args, output):
        if (by := asked.get("scales", {}).get(name)) is None:
            return None
        return (output[0] * by, *output[1:]) if isinstance(output, tuple) else output * by

    model.base_model.forward = on_kernel
    # The efficient kernel needs as many heads for keys as for queries.
    sdpa_attention.use_gqa_in_sdpa = lambda *args: asked["sdpa"] != "efficient" and groups_heads(*args)
    for name, module in model.named_modules():
        if name.endswith((".self_attn", ".mlp")):
            module.register_forward_hook(partial(scale, name))
