"""Reads a step's rows after it has ended, from the KV cache and the runner. No Python need run inside the step."""

from collections.abc import Callable
from typing import Any

import torch

from ..errors import NotApplicableError
from ..probes.host import FinishedStep, ReadRows

_PARTS = {"Attention": ("cached-keys", "cached-values"), "MLAAttention": ("cached-latent", "cached-shared-keys")}
_FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2")
_page_layouts: dict[tuple[object, ...], list[torch.Tensor]] = {}


def reader(block: Any, part: str, dtype: torch.dtype) -> ReadRows:
    """Return what reads one of the two things that an attention block caches."""
    layers = [(inner, parts) for inner in block.modules() if (parts := _parts_of(inner))]
    if len(layers) != 1 or part not in layers[0][1]:
        raise NotApplicableError("it has no KV cache of that kind")
    layer, which = layers[0][0], layers[0][1].index(part)
    if getattr(layer, "kv_sharing_target_layer_name", None):
        raise NotApplicableError("it reads another layer's cache")
    if not hasattr(layer.impl, "do_kv_cache_update") or not isinstance(layer.kv_cache, torch.Tensor):
        raise NotApplicableError("its attention backend does not show how it writes the cache")
    decode, places = _decoder(layer, which, dtype), _page_layout(layer, dtype)[which]

    def read(step: FinishedStep, rows: list[int]) -> torch.Tensor:
        slots = step.slots[layer.layer_name][rows].long()
        page, in_page = slots // len(places), places[slots % len(places)]
        # By index, since a copy of each row's page would take a hundred times the rows' size.
        within = torch.unravel_index(in_page, layer.kv_cache.shape[1:])
        return decode(_as_integers(layer.kv_cache)[(page[:, None, None], *within)].view(layer.kv_cache.dtype))

    return read


def _parts_of(module: Any) -> tuple[str, str] | None:
    classes = (kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("vllm."))
    return next((_PARTS[name] for name in classes if name in _PARTS), None)


def _is_latent(layer: Any) -> bool:
    return _parts_of(layer) == _PARTS["MLAAttention"]


def _as_integers(values: torch.Tensor) -> torch.Tensor:
    """Few operators take FP8."""
    return values.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[values.element_size()])


def _decoder(layer: Any, which: int, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    if layer.kv_cache_dtype in ("auto", str(dtype).removeprefix("torch.")):
        return lambda stored: stored
    if layer.kv_cache_dtype not in _FP8 or _is_latent(layer):
        raise NotApplicableError(f"a KV cache in {layer.kv_cache_dtype} is not read for this kind of attention")
    from vllm.platforms import current_platform

    fp8 = torch.float8_e5m2 if layer.kv_cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype()
    scale = (layer._v_scale if which else layer._k_scale).reshape(-1, 1)
    return lambda stored: stored.view(fp8).float() * scale


def _page_layout(layer: Any, dtype: torch.dtype) -> list[torch.Tensor]:
    """Return where each element lies in a page, as [token, head, element], for each of the two things cached."""
    cache = layer.kv_cache
    if _is_latent(layer):
        heads, sizes = 1, [layer.kv_lora_rank, layer.qk_rope_head_dim]
    else:
        heads, sizes = layer.num_kv_heads, [layer.head_size, getattr(layer, "head_size_v", layer.head_size)]
    key = (type(layer.impl), getattr(layer, "isa", None), cache.shape[1:], cache.stride(), cache.dtype, heads, *sizes)
    if key not in _page_layouts:
        _page_layouts[key] = _layout_from_writer(layer, dtype, heads, sizes)
    return _page_layouts[key]


def _layout_from_writer(layer: Any, dtype: torch.dtype, heads: int, sizes: list[int]) -> list[torch.Tensor]:
    """Send each element's number through the engine's own writer, into a spare page. So no backend needs code here.

    It goes a bit at a time: zero and not zero stay apart in any dtype, and under any scale.
    """
    cache = layer.kv_cache
    count = cache[0].numel()
    if cache.ndim < 3 or len(cache) <= 2 or count % (heads * sum(sizes)):
        raise NotApplicableError("the pages of its KV cache hold more than keys and values")
    numbers = torch.arange(count, device=cache.device).view(-1, heads, sum(sizes))
    page = torch.empty_strided((1, *cache.shape[1:]), cache.stride(), dtype=cache.dtype, device=cache.device)
    slots, found = torch.arange(len(numbers), device=cache.device), torch.zeros_like(numbers).flatten()
    for bit in range(count.bit_length()):
        first, second = (part.to(dtype).contiguous() for part in ((numbers >> bit) & 1).split(sizes, -1))
        _as_integers(page).zero_()
        if _is_latent(layer):
            layer.impl.do_kv_cache_update(first[:, 0], second, page, slots, layer.kv_cache_dtype, layer._k_scale)
        else:
            layer.impl.do_kv_cache_update(layer, first, second, page, slots)
        found += (_as_integers(page).flatten() != 0).long() << bit
    if not found.sort().values.equal(numbers.flatten()):
        raise NotApplicableError("its attention backend changes keys and values as it caches them")
    return list(found.argsort().view(numbers.shape).split(sizes, -1))
