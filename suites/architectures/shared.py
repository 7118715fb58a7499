"""The architectures that the installed vLLM and transformers both have, by their registries."""

import functools
import json
import subprocess
import sys

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

_ASK_VLLM = "import json, vllm; print(json.dumps(list(vllm.ModelRegistry.get_supported_archs())))"
_ASK_SGLANG = (
    "import json; from sglang.srt.models.registry import ModelRegistry; "
    "print(json.dumps(list(ModelRegistry.get_supported_archs())))"
)


@functools.cache
def _served(python, question=_ASK_VLLM):
    """An engine is asked in a process of its own, since importing it patches transformers."""
    ran = subprocess.run([python, "-c", question], capture_output=True, check=True, timeout=600)
    return set(json.loads(ran.stdout.splitlines()[-1]))


def is_multimodal(model_type):
    return "text_config" in CONFIG_MAPPING[model_type].sub_configs


def on_sglang(python):
    """The text models' types for which SGLang has a class of its own."""
    table = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return {name for name, class_name in table.items() if class_name in _served(python, _ASK_SGLANG)}


def shared_architectures(python=None):
    """Their model types. Some types are only another name for one of these."""
    served = _served(python or sys.executable)
    text, multimodal = (
        [name for name, class_name in table.items() if class_name in served and CONFIG_MAPPING[name].model_type == name]
        for table in (
            modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        )
    )
    return sorted(name for name in text if not is_multimodal(name)) + sorted(filter(is_multimodal, multimodal))
