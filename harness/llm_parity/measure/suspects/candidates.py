"""The suspects that a model's config gives: each field that may change a block's output, read otherwise."""

import functools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from transformers.activations import ACT2CLS

from llm_parity.checkpoints.context import is_window
from llm_parity.records.suspects import Suspect
from llm_parity.reference.models.changed import REMOVED

Path = tuple[str, ...]
_ROPE = "rope_parameters"
# Sizes show in the weights, and the rest is for training or for `generate`. Leaving them out only saves time.
_NO_ARITHMETIC = re.compile(
    r"^(_|output_|return_|tie_|is_.*decoder|n_(embd|layer|head|positions|inner)$)|drop|init|loss|jitter|label|"
    r"(_ids?|_index|bias|size|dim|heads|layers|rank|experts|use_cache|dtype|_tp|version|_type)$|^max_position"
)
_NO_WINDOW = 2**30
_EXACT_GELU, _TANH_GELU = "gelu", "gelu_pytorch_tanh"
_ACTIVATIONS = (_EXACT_GELU, _TANH_GELU, "quick_gelu", "silu", "relu", "relu2")


@dataclass(frozen=True)
class Misreading:
    suspect: Suspect
    path: Path
    value: Any
    needs_length: bool = False
    """It changes nothing in a short sequence."""
    only_kind: str | None = None
    """The kind of step that it speaks of, where transformers uses the field for more."""


def fields_of(config: Any) -> dict[Path, Any]:
    """Return the fields that may change the arithmetic. RoPE's lie in a dictionary, or in one for each layer type."""
    declared = _defaults(config.__class__) or vars(config)
    fields: dict[Path, Any] = {
        (key,): value
        for key, value in vars(config).items()
        if key in declared and key != _ROPE and (is_window(key) or not _NO_ARITHMETIC.search(key))
    }
    for path, settings in _rope_settings(config).items():
        fields = {place: value for place, value in fields.items() if place[0] not in settings}  # Older spellings.
        fields |= {(*path, key): value for key, value in settings.items() if key != "type"}
    return fields


def routine(config: Any, longest: int) -> Iterator[Misreading]:
    """Yield the misreadings that rounding may hide: a field switched off, or at its class's default."""
    defaults = _defaults(config.__class__)
    for path, stated in fields_of(config).items():
        key = path[-1]
        if is_window(key):
            if type(stated) is int and 1 < stated < longest:
                yield _ignoring(path, stated, _NO_WINDOW, needs_length=True)
                yield from (acting_on(path, stated, stated + step, needs_length=True) for step in (-1, 1))
        elif path[0] == _ROPE:
            yield from _of_rope(config, path, stated)
        elif isinstance(stated, bool):
            yield acting_on(path, stated, not stated)
        elif isinstance(stated, str) and stated in ACT2CLS and "gelu" in stated:
            yield acting_on(path, stated, _TANH_GELU if stated == _EXACT_GELU else _EXACT_GELU)
        elif is_number(stated):
            yield _ignoring(path, stated, None)
            if is_number(defaults.get(key)) and defaults[key] != stated:
                yield acting_on(path, stated, defaults[key])


def gross(config: Any, first_wrong_position: int) -> Iterator[Misreading]:
    """Yield the misreadings that are worth a replay only once a block has failed."""
    for path, stated in fields_of(config).items():
        if is_window(path[-1]):
            # The first rows past a window may hardly depend on it.
            sizes = {first_wrong_position // step * step for step in (1, 16, 128)} | {first_wrong_position - 1}
            yield from (acting_on(path, stated, size) for size in sorted(sizes) if size > 1 and size != stated)
        elif isinstance(stated, str) and stated in ACT2CLS:
            yield from (acting_on(path, stated, other) for other in _ACTIVATIONS if other != stated)
        elif is_count(stated):
            yield from (acting_on(path, stated, other) for other in {1, stated - 1, stated + 1} - {0, stated})
        elif is_number(stated):
            yield from (acting_on(path, stated, other) for other in {0.0, 1.0} - {stated})
    yield from _of_layer_types(config)


def _of_rope(config: Any, path: Path, stated: Any) -> Iterator[Misreading]:
    key, settings = path[-1], _rope_settings(config)[path[:-1]]
    if key == "rope_theta":
        if is_number(default := getattr(config, "default_theta", None)) and default != stated:
            yield acting_on(path, stated, default)
    elif key == "rope_type":
        if stated != "default":
            claim = f"ignores `rope_scaling`: it acts as if {_named(path)} were not {_shown(stated)}"
            yield Misreading(Suspect("config-misread", key, claim), path, "default")
    elif key == "short_factor" and "long_factor" in settings:
        claim = (
            "uses `long_factor` at every position, where transformers uses `short_factor` until a sequence is longer "
            "than `original_max_position_embeddings`. Engines pick by their context (vLLM's `max_model_len`, "
            "llama.cpp's -c): with one no greater than that length, the two agree"
        )
        yield Misreading(Suspect("config-misread", key, claim), path, settings["long_factor"])
    elif not isinstance(stated, list):
        yield _ignoring(path, stated, REMOVED)


def _of_layer_types(config: Any) -> Iterator[Misreading]:
    """Yield the ways to treat one type of layer as another."""
    kinds = list(getattr(config, "layer_types", None) or ())
    for kind in {kind for kind in kinds if "sliding" in kind or "chunked" in kind} if "full_attention" in kinds else ():
        claim = f"ignores `layer_types`: its `full_attention` layers attend as `{kind}` layers do"
        changed = [kind if other == "full_attention" else other for other in kinds]
        yield Misreading(Suspect("config-misread", "layer_types", claim), ("layer_types",), changed, True, "attention")
    by_type = {path[1]: settings for path, settings in _rope_settings(config).items() if len(path) > 1}
    for own, other in permutations(by_type, 2):
        own_base = {"rope_theta": by_type[own].get("rope_theta")}
        for what, settings in (("`rope_parameters`", by_type[other]), ("`rope_scaling`", by_type[other] | own_base)):
            if settings != by_type[own]:
                claim = f"gives its `{own}` layers the {what} of `{other}` layers"
                yield Misreading(Suspect("config-misread", _ROPE, claim), (_ROPE, own), settings)


def acting_on(path: Path, stated: Any, value: Any, needs_length: bool = False) -> Misreading:
    # A kernel that truncates moves a fitted value by a part in a few hundred.
    about = "about " if type(value) is float and value != float(f"{value:.2g}") else ""
    claim = f"acts on {_named(path)} {about}{_shown(value)}, where the config has {_shown(stated)}"
    return Misreading(Suspect("config-misread", path[-1], claim), path, value, needs_length)


def _ignoring(path: Path, stated: Any, value: Any, needs_length: bool = False) -> Misreading:
    claim = f"ignores {_named(path)}, which is {_shown(stated)} in the config"
    return Misreading(Suspect("config-misread", path[-1], claim), path, value, needs_length)


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_count(value: Any) -> bool:
    """Return whether it is a small whole number, for which only its neighbours are worth trying."""
    return type(value) is int and value < 16


def _named(path: Path) -> str:
    return f"`{path[-1]}`" + (f" of `{path[1]}` layers" if len(path) > 2 else "")


def _shown(value: Any) -> str:
    if not is_number(value):
        return json.dumps(value)
    return f"{value:,.0f}" if value == round(value) else f"{value:,.6g}"


def _rope_settings(config: Any) -> dict[Path, dict[str, Any]]:
    settings = getattr(config, _ROPE, None) or {}
    by_type: dict[Path, Any] = {(_ROPE, kind): inner for kind, inner in settings.items() if isinstance(inner, dict)}
    return by_type or {(_ROPE,): settings}


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    try:
        return vars(kind())
    except (TypeError, ValueError):  # Some classes have no defaults.
        return {}
