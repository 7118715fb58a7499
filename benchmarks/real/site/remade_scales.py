"""Faults of activations and multipliers."""

from typing import Any

from remade_loading import Load, Model


def exact_gelu(load: Load) -> Model:
    """The gate uses the error function."""
    from vllm.model_executor.layers.activation import GeluAndMul

    model = load.model()
    for layer in model.model.layers:
        layer.mlp.act_fn = GeluAndMul(approximate="none")
    return model


def embedding_multiplier_skipped(load: Load) -> Model:
    """The multiplier applies only where the model looks the tokens up itself."""
    from vllm.model_executor.models.granitemoehybrid import GraniteMoeHybridModel

    forward = GraniteMoeHybridModel.forward

    def scale_only_ids(
        stack: Any, input_ids: Any, positions: Any, intermediate_tensors: Any = None, inputs_embeds: Any = None
    ) -> Any:
        stack.embedding_multiplier = load.config.embedding_multiplier if inputs_embeds is None else 1.0
        return forward(stack, input_ids, positions, intermediate_tensors, inputs_embeds)

    GraniteMoeHybridModel.forward = scale_only_ids
    return load.model()
