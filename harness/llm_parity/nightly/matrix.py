"""Reads a matrix file, and lists its cases."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import product
from os.path import expanduser
from pathlib import Path
from typing import Any

from llm_parity.checkpoints.formats import FORMATS, GROUPS
from llm_parity.engines.registry import arguments_for_ranks, config_of, without_build
from llm_parity.errors import UnsuitedError
from llm_parity.nightly.matrix_file import VERSION, MatrixFile, SharedOptions
from llm_parity.pipeline.planning import naming, preflight
from llm_parity.pipeline.planning.cases import distinct, first_case, plan
from llm_parity.pipeline.planning.options import Options, engine_arguments, engine_environment, names
from llm_parity.records.case import AVAILABLE, DEFAULT_SCENARIO, Case
from llm_parity.records.report import LeftOut
from llm_parity.records.settings_file import read, refuse
from llm_parity.workloads.scenarios import SCENARIOS

MOST_CASES = 20_000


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
    folder: Path = Path()
    release: bool = False
    cases: list[Case] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    cluster_gpus: int | None = None
    """Where the cases run on a cluster: the most GPUs that one of its nodes has."""
    checkouts: dict[str, Checkout] = field(default_factory=dict)
    """By case id."""
    used_exclusions: set[int] = field(default_factory=set)
    doubts: list[str] = field(default_factory=list)
    """What is probably a mistake. It is no reason to lose the night's run."""


def load(path: Path, overrides: dict[str, Any], cluster_gpus: int | None = None, release: bool = False) -> Matrix:
    """Read a matrix. `overrides` are options from the command line. Nothing large is downloaded."""
    file, folder = read(path, MatrixFile, VERSION), path.parent
    matrix = Matrix(
        name=path.stem if file.name is None else file.name,
        known_faults=None if file.known_faults is None else folder / expanduser(file.known_faults),
        history=None if file.history is None else folder / expanduser(file.history),
        fail_on=file.fail_on,
        bisect_budget=file.bisect_budget,
        cluster_gpus=cluster_gpus,
        folder=folder,
        release=release,
    )
    all_launch = "launch" in overrides or (file.engines and all(engine.launch for engine in file.engines))
    if not all_launch and not (file.models and all(model.model or model.launch for model in file.models)):
        refuse(path, 'name at least one model, as in models = ["HuggingFaceTB/SmolLM2-135M"], and one in each table.')
    exclusions = [rule.given() for rule in file.exclude]
    if not all(exclusions):
        refuse(path, "an [[exclude]] table with no keys would exclude every case.")
    models = [model.located_in(folder) for model in file.models] or [{}]
    engines = [engine.located_in(folder) for engine in file.engines] or [{}]
    scenarios: list[Any] = file.scenarios or [None]
    count = len(models) * len(engines) * len(file.tensor_parallel) * len(file.dtypes)
    count *= _counted(file.formats, len(FORMATS)) * _counted(scenarios, len(SCENARIOS))
    if count > MOST_CASES:
        refuse(path, f"it has {count:,} combinations, and the limit is {MOST_CASES:,}. Split it up.")
    shared = {key: value for key, value in file.located_in(folder).items() if key in SharedOptions.model_fields}
    combinations = product(models, file.formats, engines, file.tensor_parallel, file.dtypes, scenarios)
    for model, file_format, engine, ranks, dtype, scenario in combinations:
        options = shared | {"format": file_format, "dtype": dtype, "scenario": scenario}
        _add(matrix, model, engine, len(engines) > 1, ranks, options, overrides, exclusions)
    idle = [number for number in range(len(exclusions)) if number not in matrix.used_exclusions]
    matrix.doubts = [
        f"{path}: [[exclude]] number {at + 1} matches no case, so it excludes nothing: {exclusions[at]}." for at in idle
    ]
    matrix.cases = distinct(matrix.cases)
    matrix.left_out = list(dict.fromkeys(matrix.left_out))
    if not matrix.cases:
        reason = matrix.left_out[0].reason if matrix.left_out else "Check the exclusions."
        refuse(path, f"no case is left. {reason}")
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
    options = {k: v for k, v in (options | engine | model | overrides).items() if k in Options.__dataclass_fields__}
    if matrix.release:
        options["require"] = [*names(options.get("require", ())), AVAILABLE]
    for name, parse in (("engine_arg", engine_arguments), ("engine_env", engine_environment)):
        options[name] = parse(engine.get(name, ())) | parse(model.get(name, ())) | parse(overrides.get(name, ()))
    options["engine_arg"] |= arguments_for_ranks(ranks, options.get("engine"))
    spec = engine.get("engine", "")
    label = engine.get("name") or (
        spec if several_engines and spec.startswith("==", len(without_build(spec))) else None
    )
    on_gpu = None if matrix.cluster_gpus is None else matrix.cluster_gpus > 0
    try:
        cases = plan(model.get("model"), Options(**options), model.get("name"), on_gpu=on_gpu, folder=matrix.folder)
    except UnsuitedError as error:
        asked = _as_asked(model, options, matrix.folder).but(engine_name=label)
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


def _counted(chosen: list[Any], in_all: int) -> int:
    return sum(in_all if name == "all" else len(GROUPS.get(name, [name])) for name in chosen)


def _is_excluded(matrix: Matrix, exclusions: list[dict[str, Any]], case: Case) -> bool:
    matching = {number for number, rule in enumerate(exclusions) if _excludes(rule, case)}
    matrix.used_exclusions |= matching
    return bool(matching)


def _as_asked(model: dict[str, Any], options: dict[str, Any], folder: Path) -> Case:
    """Return a combination that could not be planned, so that it can be named."""
    axes = {"format": options["format"], "dtype": options["dtype"], "scenario": options["scenario"] or DEFAULT_SCENARIO}
    return first_case(model.get("model"), Options(**options), folder).but(name=model.get("name"), **axes)


def _beyond_the_hardware(case: Case, cluster_gpus: int | None) -> str | None:
    if cluster_gpus is None:
        return preflight.beyond_this_machine(case)
    if 0 < cluster_gpus < config_of(case).gpu_count:
        return f"It needs {config_of(case).gpu_count} GPUs, and no node of the cluster has more than {cluster_gpus}."
    return None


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
        any(fnmatchcase(value.lower(), pattern.lower()) for pattern in patterns for value in values[key])
        for key, patterns in rule.items()
    )
