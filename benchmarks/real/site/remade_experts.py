"""Faults of DeepSeek V3's experts, whose router has sigmoid scores, a bias and groups."""

from typing import Any

import torch
from remade_loading import Load, Model, force_arguments
from vllm.model_executor.layers.fused_moe.router import cpu_router

Routing = tuple[torch.Tensor, torch.Tensor]


def routed_scale_twice(load: Load) -> Model:
    """The router applies the factor that the layer applies too."""
    force_arguments(cpu_router, "_grouped_topk", routed_scaling_factor=load.config.routed_scaling_factor)
    return load.model()


def router_bias_in_weights(load: Load) -> Model:
    """The chosen experts are weighted by their biased scores."""
    choose = cpu_router._grouped_topk

    def route(**given: Any) -> Routing:
        biased = given["gating_output"].float().sigmoid() + given["e_score_correction_bias"]
        return _weighted(biased, choose(**given)[1].long())

    cpu_router._grouped_topk = route
    return load.model()


def groups_ranked_by_best(load: Load) -> Model:
    """A group counts for its best expert alone, and the experts of the other groups score zero."""

    def route(**given: Any) -> Routing:
        scores = given["gating_output"].float().sigmoid()
        groups = (scores + given["e_score_correction_bias"]).unflatten(1, (given["num_expert_group"], -1))
        best = groups.amax(2)
        kept = torch.zeros_like(best).scatter(1, best.topk(given["topk_group"]).indices, 1.0)
        return _weighted(scores, (groups * kept[..., None]).flatten(1).topk(given["topk"]).indices)

    cpu_router._grouped_topk = route
    return load.model()


def shared_expert_after_routed(load: Load) -> Model:
    """The shared expert runs last, on what the routed ones would have written over its input."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    def apply(runner: Any, hidden_states: torch.Tensor, router_logits: torch.Tensor, **_: Any) -> Routing:
        weights, chosen = runner.router.select_experts(hidden_states=hidden_states, router_logits=router_logits)
        routed = runner.routed_experts.forward_modular(
            x=hidden_states, topk_weights=weights, topk_ids=chosen, shared_experts=None, shared_experts_input=None
        )
        return runner.shared_experts._layer(routed), routed

    MoERunner._apply_quant_method = apply
    return load.model()


def _weighted(scores: torch.Tensor, chosen: torch.Tensor) -> Routing:
    """Weights that sum to one, and the experts, as the kernel takes them."""
    weights = scores.gather(1, chosen)
    return weights / weights.sum(1, keepdim=True), chosen.int()
