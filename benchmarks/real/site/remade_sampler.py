"""Faults of sampling."""

from dataclasses import replace
from typing import Any

import torch
from remade_loading import Load, Model


def sampling_settings_misaligned(load: Load) -> Model:
    """Logits are ordered with the greedy requests first, and their settings stay in the order of the batch."""
    from vllm.v1.sample.sampler import Sampler

    sample = Sampler.sample

    def misaligned(sampler: Any, logits: torch.Tensor, settings: Any, *args: Any, **options: Any) -> Any:
        if not settings.all_greedy:
            sampled = settings.temperature > 0
            places = sampled.int().argsort(stable=True).argsort()
            # A greedy request's logits were divided by one.
            temperature = settings.temperature.where(sampled, 1.0)[places].where(sampled, settings.temperature)
            top_p = None if settings.top_p is None else settings.top_p[places]
            settings = replace(settings, temperature=temperature, top_p=top_p)
        return sample(sampler, logits, settings, *args, **options)

    Sampler.sample = misaligned
    return load.model()
