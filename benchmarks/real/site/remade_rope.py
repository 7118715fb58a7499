"""Faults of rotary embeddings."""

from typing import Any

from remade_loading import Load, Model, force_arguments
from vllm.model_executor.layers.rotary_embedding import YaRNScalingRotaryEmbedding


def yarn_range_rounded(load: Load) -> Model:
    """The ends of the ramp are always whole numbers."""
    force_arguments(YaRNScalingRotaryEmbedding, "__init__", truncate=True)
    return load.model()


def yarn_mscale_ignored(load: Load) -> Model:
    """The two settings never reach the table."""
    force_arguments(YaRNScalingRotaryEmbedding, "__init__", mscale=None, mscale_all_dim=None)
    return load.model()


def yarn_attention_factor_ignored(load: Load) -> Model:
    """The setting never reaches the table."""
    force_arguments(YaRNScalingRotaryEmbedding, "__init__", attention_factor=None)
    return load.model()


def local_rope_scaled(load: Load) -> Model:
    """Sliding layers keep their own base, and take the rest from the global ones."""
    from vllm.model_executor.models import gemma3

    get_rope, scaled = gemma3.get_rope, load.config.rope_parameters["full_attention"]

    def get_scaled_rope(*args: Any, rope_parameters: dict[str, Any], **options: Any) -> Any:
        return get_rope(*args, rope_parameters=scaled | {"rope_theta": rope_parameters["rope_theta"]}, **options)

    gemma3.get_rope = get_scaled_rope
    return load.model()


def whole_head_rotated(load: Load) -> Model:
    """The angles are worked out for the whole head. The config is put back, since the fault was in the code."""
    settings = load.config.rope_parameters
    share, settings["partial_rotary_factor"] = settings["partial_rotary_factor"], 1.0
    model = load.model()
    settings["partial_rotary_factor"] = share
    return model
