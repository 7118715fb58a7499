"""Which settings of a LoRA adapter an engine does not honour. Those that are not known to be safe count as such."""

import dataclasses

from llm_parity.checkpoints import adapter_keys
from llm_parity.checkpoints.checkpoint import Checkpoint

_HONOURED = {"r", "lora_alpha", "target_modules", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out"}
_SHOWN_BY_THE_KEYS = {"layers_to_transform", "layers_pattern", "exclude_modules", "ensure_weight_tying"}
_FOR_TRAINING = {"lora_dropout", "init_lora_weights", "loftq_config", "eva_config", "corda_config", "lora_ga_config"}
_FOR_TRAINING |= {"inference_mode", "megatron_config", "megatron_core", "qalora_group_size", "runtime_config"}
_LABELS = {"peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"}
UNMERGEABLE = {
    "alora_invocation_tokens": "it acts only after those tokens",
    "arrow_config": "it chooses among adapters for each token",
    "layer_replication": "it adds layers to the model",
    "use_qalora": "it pools its input",
}
"""Each with the reason why no merged model computes the same."""


def unhonoured(adapter: Checkpoint) -> list[str]:
    config, safe = adapter.config, _HONOURED | _SHOWN_BY_THE_KEYS | _FOR_TRAINING | _LABELS
    names = [name for name, value in config.items() if name not in safe and value and value != "none"]
    if names:
        from peft import LoraConfig

        # PEFT ignores what it does not know, as engines do.
        defaults = {field.name: field.default for field in dataclasses.fields(LoraConfig)}
        names = [name for name in names if name in defaults and config[name] != defaults[name]]
    return names + (["init_lora_weights"] if adapter_keys.changes_base_on_load(adapter) else [])


def why_unmergeable(adapter: Checkpoint) -> str | None:
    name = next((name for name in UNMERGEABLE if adapter.config.get(name)), None)
    return name and f"The adapter cannot be merged, since {UNMERGEABLE[name]}. Serve it with PEFT."
