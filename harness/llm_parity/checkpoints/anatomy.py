"""Reads a model's layout off the modules that transformers builds for it. No line here names an architecture."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llm_parity.checkpoints.config_source import CONFIG, ConfigSource
from llm_parity.checkpoints.context import context_in, rope_in
from llm_parity.checkpoints.conversions import Conversions
from llm_parity.checkpoints.layout import Layout, Mixture, Shapes, is_within
from llm_parity.checkpoints.skeleton import auto_class, load_config, quietly
from llm_parity.checkpoints.stages import is_norm, stages_of
from llm_parity.errors import InputError, describe
from llm_parity.records.measurements import Kind
from llm_parity.records.pooling import Task

_KINDS: dict[Kind, str] = {
    "mixer": r"Linear_?Att|Lightning|Delta|(MambaLayer|Mixer|Conv)$",
    "attention": r"Attention|MLA\b",
    "mlp": r"(?i)mlp|feed_?forward|ffn|moe|expert|router",
}
_FINAL_NORM = re.compile(r"final\w*|norm(_f)?|ln_f|ln_out")
_UNUSED_POOLER = r"^pooler\."
_OF_PRETRAINING = (r"^(lm_head|cls)\.", r"position_ids$", r"pooler\.dense\.")
_ROUTER = re.compile(r"(.*?\.(gate|router))\.")


def layout_of(checkpoint: ConfigSource, stored: Shapes) -> Layout | None:
    """Return None where transformers has no language model for it, or may not run the checkpoint's own."""
    has_own_code = "auto_map" in checkpoint.config and checkpoint.trusted
    if checkpoint.config["model_type"] not in CONFIG_MAPPING and not has_own_code:
        return None
    config = load_config(checkpoint, checkpoint.trusted)
    kind = auto_class(config, checkpoint.task)
    if type(config) not in kind._model_mapping and not has_own_code:
        return None
    try:
        with quietly(), torch.device("meta"):
            model = kind.from_config(config, trust_remote_code=checkpoint.trusted)
            return _described(model, stored, checkpoint.task)
    except ImportError:
        return None  # Loading the reference says which package it lacks.
    except Exception as error:
        problem = f"transformers cannot build the model of {checkpoint.folder / CONFIG} ({describe(error, 300)})"
        raise InputError(f"{problem}. Fix it, or export it again with save_pretrained.") from None


def _described(model: Any, stored: Shapes, task: Task) -> Layout:
    modules = dict(model.named_modules(remove_duplicate=False))
    names = {id(module): name for name, module in reversed(modules.items())}
    layers = _layers(modules, model.config.get_text_config())
    owners = [name for name, module in modules.items() if isinstance(module, PreTrainedModel) and name]
    decoder = max((name for name in owners if is_within(layers, name)), key=len, default=layers.rpartition(".")[0])
    embedding = names[id(model.get_input_embeddings())]
    head = names[id(model.get_output_embeddings())] if task == "generate" else ""
    blocks = {
        name: kind for index in range(len(modules[layers])) for name, kind in _blocks(modules, f"{layers}.{index}")
    }
    mixtures = dict(_mixtures(modules, layers))

    conversions = Conversions(model)
    saved = conversions.saved_shapes(stored)
    places = {name: at for at, name in enumerate(model.state_dict())}
    routes = dict(sorted(conversions.routes(saved).items(), key=lambda item: places[item[1].parameter]))
    by_route = {route: name for name, route in routes.items()}
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    optional = [*optional, *([_UNUSED_POOLER] if task == "embed" else [])]
    ignored = [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()), *([] if head else _OF_PRETRAINING)]
    needed = [
        name
        for name, route in routes.items()
        if route.parameter not in getattr(model, "all_tied_weights_keys", {})
        and not any(re.search(pattern, route.parameter) for pattern in optional)
    ]
    owner = {name: route.parameter.rpartition(".")[0] for name, route in routes.items()}
    banks, routers = ([getattr(mixture, part) for mixture in mixtures.values()] for part in ("experts", "router"))
    projections = [
        name
        for name in needed
        if len(saved[name]) == 2 and name.endswith(".weight") and is_within(owner[name], layers)
        if owner[name] in banks or _is_linear(modules[owner[name]])
        if not any(is_within(owner[name], router) for router in routers)
    ]
    is_multimodal = model.config.get_text_config() is not model.config
    text_config = model.config.get_text_config().to_dict()
    towers = tuple(_towers(model, "", [decoder, embedding, head])) if is_multimodal and head else ()
    staged = [name for name in towers if name in modules] if head else [names[id(model.base_model)]]
    return Layout(
        model_class=type(model).__name__,
        decoder=decoder,
        layers=layers,
        depth=len(modules[layers]),
        width=getattr(model.config.get_text_config(), "hidden_size", None) or modules[embedding].weight.shape[1],
        context=context_in(text_config),
        rope=rope_in(text_config),
        embedding=embedding,
        final_norm=_final_norm(modules, layers.rpartition(".")[0]),
        head=head,
        towers=towers,
        stages={stage: kind for name in staged for stage, kind in stages_of(modules[name], name)},
        blocks=blocks,
        blocks_with_qkv_taps=frozenset(
            name for name in blocks if any(map(calls_attention_kernel, modules[name].modules()))
        ),
        mixtures=mixtures,
        last_projections=frozenset(_last_projections(modules, blocks, model.config.get_text_config())),
        expected={name: saved[name] for name in needed},
        aliases={k: by_route[route] for k, route in conversions.routes(stored).items() if by_route.get(route, k) != k},
        parameters={name: route.parameter for name, route in routes.items()},
        converted=frozenset(name for name, route in routes.items() if route.pattern),
        projections=frozenset(projections),
        transposed=frozenset(name for name in projections if isinstance(modules[owner[name]], Conv1D)),
        ignored=tuple(sorted(ignored)),
    )


def calls_attention_kernel(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, (nn.Linear, Conv1D))


def _layers(modules: dict[str, nn.Module], text_config: Any) -> str:
    """Return the largest list of modules in the language model, which is the part that has the text's config."""
    text = [
        name for name, module in modules.items() if isinstance(module, PreTrainedModel) and module.config is text_config
    ]
    lists = [
        name for name, module in modules.items() if isinstance(module, nn.ModuleList) and not re.search(r"\.\d", name)
    ]
    inside = [name for name in lists if any(not part or is_within(name, part) for part in text)]
    return max(inside or lists, key=lambda name: len(list(modules[name].modules())))


def _blocks(modules: dict[str, nn.Module], parent: str) -> Iterator[tuple[str, Kind]]:
    for leaf, child in modules[parent].named_children():
        name, inner = f"{parent}.{leaf}", [type(part).__name__ for part in child.children()]
        holds_blocks = any(re.search("Attention|Mixer", class_name) for class_name in inner) and any(
            "Norm" in class_name for class_name in inner
        )
        if isinstance(child, nn.ModuleList) or holds_blocks:
            yield from _blocks(modules, name)
        elif is_norm(child):
            yield name, "norm"
        elif _is_linear(child) and leaf != "router":
            yield name, "projection"
        elif type(child).forward is not nn.Module.forward and any(values.ndim > 1 for values in child.parameters()):
            yield name, next((kind for kind, sign in _KINDS.items() if re.search(sign, type(child).__name__)), "mixer")


def _mixtures(modules: dict[str, nn.Module], layers: str) -> Iterator[tuple[int, Mixture]]:
    for index, layer in enumerate(modules[layers]):
        bank = next(
            (name for name, _ in layer.named_modules(prefix=f"{layers}.{index}") if name.endswith(".experts")), None
        )
        for name, values in layer.named_parameters(prefix=f"{layers}.{index}") if bank else ():
            if bank and values.ndim == 2 and (router := _ROUTER.match(name)) and not is_within(name, bank):
                takes_choice = len(inspect.signature(modules[bank].forward).parameters) == 3
                yield (
                    index,
                    Mixture(router=router[1], scores=name, experts=bank, count=len(values), takes_choice=takes_choice),
                )
                break


def _final_norm(modules: dict[str, nn.Module], parent: str) -> str | None:
    norms = [leaf for leaf, child in modules[parent].named_children() if is_norm(child)]
    leaf = next(reversed([*filter(_FINAL_NORM.fullmatch, norms)] or norms), None)
    return f"{parent}.{leaf}".lstrip(".") if leaf else None


def _towers(module: nn.Module, path: str, for_text: list[str]) -> Iterator[str]:
    yield from (f"{path}{leaf}" for leaf, _ in module.named_parameters(recurse=False))
    for leaf, child in module.named_children():
        name = f"{path}{leaf}"
        if not any(is_within(part, name) for part in for_text):
            yield from [name] if child.state_dict() else []
        elif name not in for_text:
            yield from _towers(child, f"{name}.", for_text)


def _last_projections(modules: dict[str, nn.Module], blocks: dict[str, Kind], config: Any) -> Iterator[str]:
    """Yield each block's output projections, by the plan for tensor parallelism, by name, or else its last one."""
    plan = getattr(config, "base_model_tp_plan", None) or {}
    leaves = {"o_proj", *(pattern.rpartition(".")[2] for pattern, style in plan.items() if "rowwise" in style)}
    for block in (name for name, kind in blocks.items() if kind != "projection"):
        linears = [name for name, module in modules[block].named_modules(prefix=block) if _is_linear(module)]
        yield from [name for name in linears if name.rpartition(".")[2] in leaves] or linears[-1:]
