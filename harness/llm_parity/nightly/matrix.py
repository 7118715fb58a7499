"""Reads a matrix file, and lists its cases."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import product
from math import prod
from os.path import expanduser
from pathlib import Path
from typing import Any

from llm_parity.checkpoints.formats import CHOICES, FORMATS, GROUPS
from llm_parity.engines.registry import config_of, without_build
from llm_parity.errors import InputError, UnsuitedError, choose
from llm_parity.pipeline.planning import naming, preflight
from llm_parity.pipeline.planning.cases import distinct, dtype_name, first_case, plan
from llm_parity.pipeline.planning.options import Options, engine_arguments, engine_environment
from llm_parity.records.case import Case
from llm_parity.records.report import LeftOut
from llm_parity.records.settings_file import TEXTS, Kinds, SettingsFile, as_list
from llm_parity.workloads.scenarios import SCENARIOS

_VERSION = 1
MOST_CASES = 20_000
_IN_ALL = sum(scenario.in_all for scenario in SCENARIOS.values())
_SHARED: Kinds = {
    "prompts": str,
    "max_tokens": int,
    "timeout": (int, float),
    "require": TEXTS,
    "no_install": bool,
    "reference_device": str,
}
_TOP: Kinds = {
    **dict.fromkeys(("name", "known_faults", "history", "fail_on"), str),
    **dict.fromkeys(("formats", "dtypes", "scenarios"), TEXTS),
    **dict.fromkeys(("models", "engines"), (list, str)),
    "tensor_parallel": list,
    "exclude": list,
    "bisect_budget": (int, float),
    **_SHARED,
}
_MODEL: Kinds = {
    **dict.fromkeys(("model", "name", "revision", "base", "reference", "reference_format", "prompts"), str),
    "adapter": TEXTS,
    "trust_remote_code": bool,
}
_ENGINE: Kinds = {
    **dict.fromkeys(("engine", "name", "engine_python", "served_model", "launch", "git", "build"), str),
    **dict.fromkeys(("engine_arg", "engine_env"), (dict, list)),
}
_EXCLUDE: Kinds = dict.fromkeys(("model", "format", "engine", "dtype", "scenario"), TEXTS)
_PATHS = ("model", "base", "reference", "adapter", "prompts", "engine_python", "git")


@dataclass(frozen=True)
class Checkout:
    """Where an engine's commits are, for bisecting."""

    repo: Path
    build: str | None


@dataclass
class Matrix:
    name: str
    known_faults: Path | None
    history: Path | None
    fail_on: str
    bisect_budget: float
    cases: list[Case] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    cluster_gpus: int | None = None
    """Where the cases run on a cluster: the most GPUs that one of its nodes has."""
    checkouts: dict[str, Checkout] = field(default_factory=dict)
    """By case id."""
    used_exclusions: set[int] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)
    """What is probably a mistake. It is no reason to lose the night's run."""


def load(path: Path, overrides: dict[str, Any], cluster_gpus: int | None = None) -> Matrix:
    """`overrides` are options from the command line. Nothing large is downloaded."""
    file = SettingsFile(path, _VERSION, _TOP)
    top = file.top
    matrix = Matrix(
        name=top.get("name", path.stem),
        known_faults=path.parent / expanduser(top["known_faults"]) if "known_faults" in top else None,
        history=path.parent / expanduser(top["history"]) if "history" in top else None,
        fail_on=_named(file, "fail_on", "any", lambda name: choose("fail_on", name, ("any", "changes")))[0],
        bisect_budget=top.get("bisect_budget", 900),
        cluster_gpus=cluster_gpus,
    )
    if not top.get("models"):
        file.refuse("", "", 'name at least one model, as in models = ["HuggingFaceTB/SmolLM2-135M"].')
    sizes = top.get("tensor_parallel", [1])
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        file.refuse("tensor_parallel", "", "tensor_parallel must list whole numbers above zero.")
    engines = _entries(file, "engines", "engine", _ENGINE) or [{}]
    scenarios = _named(file, "scenarios", "plain", lambda name: choose("scenario", name, [*SCENARIOS, "all"]))
    axes: list[list[Any]] = [
        _entries(file, "models", "model", _MODEL),
        _named(file, "formats", "as-is", lambda name: choose("format", name, CHOICES)),
        engines,
        sizes,
        _named(file, "dtypes", "auto", lambda name: dtype_name(name) or "auto"),
        scenarios if "scenarios" in top else [None],  # The default depends on the hardware.
    ]
    combinations = product(*axes)
    exclusions = [rule for _, rule in file.tables("exclude", _EXCLUDE)]
    if not all(exclusions):
        file.refuse("", "", "an [[exclude]] table with no keys would exclude every case.")
    shared = _located({key: top[key] for key in _SHARED if key in top}, path.parent)
    formats, paths = _counted(axes[1], len(FORMATS) - len(GROUPS["quantised"])), _counted(axes[5], _IN_ALL)
    if (count := prod((len(axes[0]), formats, len(engines), len(sizes), len(axes[4]), paths))) > MOST_CASES:
        file.refuse("", "", f"it has {count:,} combinations, and the limit is {MOST_CASES:,}. Split it up.")
    for model, kind, engine, ranks, dtype, scenario in combinations:
        options = shared | {"format": kind, "dtype": dtype, "scenario": scenario}
        _add(matrix, model, engine, len(engines) > 1, ranks, options, overrides, exclusions)
    idle = [number for number in range(len(exclusions)) if number not in matrix.used_exclusions]
    matrix.doubts = [
        f"{path}: [[exclude]] number {at + 1} matches no case, so it excludes nothing: {exclusions[at]}." for at in idle
    ]
    matrix.cases = distinct(matrix.cases)
    matrix.left_out = list(dict.fromkeys(matrix.left_out))
    if not matrix.cases:
        reason = matrix.left_out[0].reason if matrix.left_out else "Check the exclusions."
        file.refuse("", "", f"no case is left. {reason}")
    return matrix


def _add(
    matrix: Matrix,
    model: dict[str, Any],
    engine: dict[str, Any],
    several_engines: bool,
    ranks: int,
    options: dict[str, Any],
    overrides: dict[str, Any],
    exclusions: list[dict[str, Any]],
) -> None:
    options = {k: v for k, v in (options | model | engine | overrides).items() if k in Options.__dataclass_fields__}
    for name, parse in (("engine_arg", engine_arguments), ("engine_env", engine_environment)):
        options[name] = parse(engine.get(name, ())) | parse(overrides.get(name, ()))
    options["engine_arg"] |= {"tensor_parallel_size": ranks} if ranks > 1 else {}
    spec = engine.get("engine", "")
    label = engine.get("name") or (
        spec if several_engines and spec.startswith("==", len(without_build(spec))) else None
    )
    on_gpu = None if matrix.cluster_gpus is None else matrix.cluster_gpus > 0
    try:
        cases = plan(model["model"], Options(**options), model.get("name"), on_gpu=on_gpu)
    except UnsuitedError as error:
        asked = _as_asked(model, options).but(engine_name=label)
        if not _is_excluded(matrix, exclusions, asked):
            matrix.left_out.append(LeftOut(case=naming.case_id(asked), reason=str(error)))
        return
    for case in (case.but(engine_name=label) for case in cases):
        if _is_excluded(matrix, exclusions, case):
            continue
        if reason := _beyond_the_hardware(case, matrix.cluster_gpus):
            matrix.left_out.append(LeftOut(case=naming.case_id(case), reason=reason))
            continue
        matrix.cases.append(case)
        if "git" in engine:
            matrix.checkouts[naming.case_id(case)] = Checkout(Path(engine["git"]), engine.get("build"))


def _counted(names: list[Any], in_all: int) -> int:
    return sum(in_all if name == "all" else len(GROUPS.get(name, [name])) for name in names)


def _is_excluded(matrix: Matrix, exclusions: list[dict[str, Any]], case: Case) -> bool:
    matching = {number for number, rule in enumerate(exclusions) if _excludes(rule, case)}
    matrix.used_exclusions |= matching
    return bool(matching)


def _as_asked(model: dict[str, Any], options: dict[str, Any]) -> Case:
    """A combination that could not be planned, so that it can be named."""
    axes = {"format": options["format"], "dtype": options["dtype"], "scenario": options["scenario"] or "plain"}
    return first_case(model["model"], Options(**options)).but(name=model.get("name"), **axes)


def _beyond_the_hardware(case: Case, cluster_gpus: int | None) -> str | None:
    if cluster_gpus is None:
        return preflight.beyond_this_machine(case)
    if 0 < cluster_gpus < config_of(case).gpu_count:
        return f"It needs {config_of(case).gpu_count} GPUs, and no node of the cluster has more than {cluster_gpus}."
    return None


def _named(file: SettingsFile, key: str, default: str, valid: Any) -> list[Any]:
    names = []
    for name in as_list(file.top.get(key, default)):
        try:
            names.append(valid(name))
        except InputError as error:
            file.refuse(name, key, str(error))
    return names


def _entries(file: SettingsFile, key: str, main: str, kinds: Kinds) -> list[dict[str, Any]]:
    """Each is a name, or a table."""
    file.top[key] = [{main: item} if isinstance(item, str) else item for item in as_list(file.top.get(key, []))]
    tables = file.tables(key, kinds, required=("model",) if main == "model" else ())
    return [_located(table, file.path.parent) for _, table in tables]


def _located(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Paths start from the matrix's own folder."""

    def located(value: str) -> str:
        path = folder / expanduser(value)
        return str(path.absolute()) if value and path.exists() else value

    paths = {key: table[key] for key in _PATHS if key in table}
    return table | {key: located(v) if isinstance(v, str) else list(map(located, v)) for key, v in paths.items()}


def _excludes(rule: dict[str, Any], case: Case) -> bool:
    values = {
        "model": (case.model, naming.model_name(case)),
        "engine": (case.engine, naming.case_id(case).split("/")[-3]),
        "format": (case.format, *(name for name, members in GROUPS.items() if case.format in members)),
        "scenario": (case.scenario,),
        "dtype": (
            case.dtype or "",
            {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}.get(case.dtype or "", ""),
        ),
    }
    return all(
        any(fnmatchcase(value.lower(), pattern.lower()) for pattern in as_list(patterns) for value in values[key])
        for key, patterns in rule.items()
    )
