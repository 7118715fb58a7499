"""From a `parity` marker to one test for each case. Collecting downloads no weights and starts no engine."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import pytest

from llm_parity.checkpoints.find import find, short_name
from llm_parity.checkpoints.formats import ungrouped
from llm_parity.engines.registry import arguments_for_ranks, traits_of
from llm_parity.errors import InputError, did_you_mean
from llm_parity.pipeline.planning.options import Options, engine_arguments, engine_environment, locations, names
from llm_parity.records.case import DEFAULT_ENGINE, DEFAULT_SCENARIO, Case
from llm_parity.system import hardware
from llm_parity.workloads.scenarios import SCENARIOS

_FROM_COMMAND_LINE = ("engine", "engine_python", "served_model", "launch", "no_install", "require")


@dataclass(frozen=True)
class Asked:
    model: str
    options: dict[str, Any]
    stand_in_for: str | None = None
    optional: bool = False
    """It came from `all`, or the model is not the suite's own, so it is skipped if it does not suit."""


def with_command_line(config: pytest.Config, options: dict[str, Any]) -> dict[str, Any]:
    for name in options.keys() - Options.__dataclass_fields__.keys():
        raise InputError(f"There is no option {name!r}.{did_you_mean(name, Options.__dataclass_fields__)}")
    merged = options | {name: value for name in _FROM_COMMAND_LINE if (value := config.getoption(f"parity_{name}"))}
    for name, parse in (("engine_arg", engine_arguments), ("engine_env", engine_environment)):
        merged[name] = parse(options.get(name, ())) | parse(config.getoption(f"parity_{name}") or ())
    return merged


def parametrise(metafunc: pytest.Metafunc) -> None:
    markers = list(metafunc.definition.iter_markers("parity"))
    settings = {key: value for marker in reversed(markers) for key, value in marker.kwargs.items()}
    models = next((marker.args[0] for marker in markers if marker.args), None) or settings.pop("model", None)
    try:
        if models is None:
            raise InputError("The parity marker needs a model, as in pytest.mark.parity('org/model').")
        tests = {name: asked for model in locations(models) for name, asked in _cases(metafunc.config, model, settings)}
    except InputError as error:
        raise pytest.Collector.CollectError(f"llm-parity: {error}") from None
    metafunc.parametrize("parity", list(tests.values()), ids=list(tests), indirect=True)


def _cases(config: pytest.Config, model: str, settings: dict[str, Any]) -> list[tuple[str, Asked]]:
    options, stand_in_for = dict(settings), None
    stand_in, other = options.pop("stand_in", None), config.getoption("parity_model")
    if stand_in and not other and not hardware.gpus():
        if config.getoption("parity_no_stand_in"):
            raise InputError(
                f"{model} needs a GPU, there is none, and --parity-no-stand-in forbids a stand-in. "
                "Run on a GPU, or name a model with --parity-model."
            )
        options |= stand_in if isinstance(stand_in, dict) else {"model": stand_in}
        model, stand_in_for = options.pop("model"), model
    model = other or model
    if stand_in and not stand_in_for:
        find(model, options.get("revision"), weights=False)  # Without access, stop now and not once for each test.
    sizes = options.pop("tensor_parallel", 1)
    options = with_command_line(config, options)
    formats, scenarios = names(options.get("format", "as-is")), names(options.get("scenario") or DEFAULT_SCENARIO)
    optional = bool(other) or "all" in (*formats, *scenarios)
    formats = ungrouped(formats)
    if "all" in formats:
        engine = Case(model=model, engine=options.get("engine", DEFAULT_ENGINE), launch=options.get("launch"))
        formats = list(traits_of(engine).formats)
    if "all" in scenarios:
        scenarios = list(SCENARIOS)
    label = short_name(model) + (f"-stand-in-for-{short_name(stand_in_for)}" if stand_in_for else "")
    axes = product(
        formats, names(options.get("dtype") or "auto"), scenarios, [sizes] if isinstance(sizes, int) else sizes
    )
    cases = []
    for format_name, dtype, scenario, ranks in axes:
        arguments = options["engine_arg"] | arguments_for_ranks(ranks, options.get("engine"))
        chosen = options | {"format": format_name, "dtype": dtype, "scenario": scenario, "engine_arg": arguments}
        parts = [label, format_name, "" if dtype == "auto" else dtype, scenario, f"tp{ranks}" if ranks > 1 else ""]
        cases.append(("-".join(filter(None, parts)), Asked(model, chosen, stand_in_for, optional)))
    return cases
