"""From --engine to an engine. A new one is a folder here and an entry in `_BY_NAME`."""

import importlib
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from packaging.version import Version

from llm_parity.checkpoints.find import absolute
from llm_parity.checkpoints.formats import FORMATS
from llm_parity.engines.config import EngineConfig
from llm_parity.engines.llama_cpp.engine import LlamaCppEngine, LlamaServerEngine
from llm_parity.engines.probed.engine import ProbedEngine
from llm_parity.engines.protocol import Engine, Traits
from llm_parity.engines.repro.protocol import ReproWriter
from llm_parity.engines.repro.server import ServerReproWriter, ServerStatements, standalone_command
from llm_parity.engines.serve import switches
from llm_parity.engines.serve.engine import ProbedServerEngine
from llm_parity.engines.serve.switches import Switch
from llm_parity.engines.servers.engine import LaunchedEngine, RunningEngine
from llm_parity.engines.servers.sglang import Sglang
from llm_parity.engines.servers.vllm_serve import VllmServe
from llm_parity.engines.sglang.engine import SglangEngine
from llm_parity.engines.sglang.repro.writer import SglangReproWriter, SglangServerStatements
from llm_parity.engines.sglang.server import SglangServerEngine
from llm_parity.engines.transformers.engine import TransformersEngine
from llm_parity.engines.vllm.engine import VllmEngine
from llm_parity.engines.vllm.repro.writer import VllmReproWriter
from llm_parity.engines.vllm.server import VllmServerEngine
from llm_parity.engines.vllm.switches import of_the_compiler
from llm_parity.errors import InputError, did_you_mean
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.system import secrets
from llm_parity.system.progress import Say

Kind = type[ProbedEngine] | type[RunningEngine]
_NAMED: tuple[Kind, ...] = (VllmEngine, SglangEngine, TransformersEngine, LlamaCppEngine)
_BY_NAME = {kind.traits.name: kind for kind in _NAMED}
_WITH_RELEASES = {kind.traits.name: kind for kind in (VllmEngine, SglangEngine)}
_SERVERS = (VllmServerEngine, SglangServerEngine)
_LLAMA_SERVER = re.compile(r"\s*(\S*/)?llama-server\s")
_WHEEL = "vllm@"


def _kind(case: Case) -> Kind:
    """Return the engine's class. It never raises, so that a stored case keeps its name whatever it holds."""
    spec = case.engine.lower()
    if case.launch:
        probed = (kind for kind in _SERVERS if case.launch_args and kind.program.is_in(case.launch))
        return next(probed, LlamaServerEngine if _LLAMA_SERVER.match(case.launch) else LaunchedEngine)
    if spec.startswith(("http://", "https://")):
        return RunningEngine
    return _BY_NAME.get(without_build(spec), VllmEngine)


def traits_of(case: Case) -> Traits:
    """Return what the case's engine can do. Engine options that cannot work are refused, before anything starts."""
    kind, spec = _kind(case), case.engine.lower()
    if issubclass(kind, ProbedEngine) and spec.partition("==")[0] != kind.traits.name and not wheel_in(spec):
        raise InputError(
            f"Unknown engine {secrets.scrub(case.engine)!r}.{did_you_mean(spec, _BY_NAME)} "
            "Choose vllm, vllm==VERSION, vllm@WHEEL, sglang, sglang==VERSION, transformers, llama.cpp, "
            "or a server's URL."
        )
    if case.engine_python and not shutil.which(os.path.expanduser(case.engine_python)):
        raise InputError(f"--engine-python {case.engine_python} is not a program. Name an environment's bin/python.")
    kind.validate(case)
    return unchecked_traits_of(case)


def unchecked_traits_of(case: Case) -> Traits:
    """Return the same for a case that has run, whatever this machine has."""
    traits = _kind(case).traits
    names_its_model = case.launch and "{model}" not in case.launch
    on_request = ("lora",) if "{adapter}" in (case.launch or "") else ()
    return replace(traits, formats=("as-is",), on_request=on_request) if names_its_model else traits


def config_of(case: Case) -> EngineConfig:
    """Return the settings that the case's engine runs with: its flags, and what the format and the workload add."""
    config = _kind(case).read_config((case.launch and case.launch_args) or case.engine_args)
    if FORMATS.get(case.format, FORMATS["as-is"]).inflight:
        config = replace(config, bnb_inflight=True)
    needs_compiling = case.workload.compiled if case.workload else case.scenario == "compiled"
    return replace(config, compiled=True) if needs_compiling else config


def arguments_for_ranks(ranks: int, spec: str | None) -> dict[str, Any]:
    """Return the --engine-arg values that ask this --engine for tensor parallelism."""
    return {_BY_NAME.get(without_build(spec or ""), VllmEngine).traits.ranks_argument: ranks} if ranks > 1 else {}


def engine_name(case: Case) -> str:
    """Return the engine's name in a case's id. It has no version, so that the id lasts from one night to the next."""
    if case.engine_name:
        return case.engine_name
    kind = _kind(case)
    return f"server-{urlsplit(case.engine).netloc}" if kind is RunningEngine else kind.traits.name


def wheel_in(spec: str) -> str | None:
    """Return the path or URL of the wheel that an --engine value names."""
    return spec[len(_WHEEL) :] if spec.lower().startswith(_WHEEL) else None


def with_absolute_path(spec: str) -> str:
    wheel = wheel_in(spec)
    return spec if wheel is None else f"{_WHEEL}{absolute(wheel)}"


def without_build(spec: str) -> str:
    """Return an --engine value without its version or wheel."""
    return next((name for name in _WITH_RELEASES if spec.lower().startswith((f"{name}==", f"{name}@"))), spec)


def releases_of(case: Case) -> list[Version]:
    """Return the releases of the case's engine that can be installed here, oldest first."""
    if not _kind(case).traits.has_releases:
        raise InputError("--versions searches the releases of --engine vllm or sglang. For this case, use --git.")
    return _WITH_RELEASES[_kind(case).traits.name].releases()


def at_release(case: Case, version: str) -> Case:
    return case.but(engine=f"{_kind(case).traits.name}=={version}", engine_python=None)


def repro_writer(case: Case, engine: EngineIdentity) -> ReproWriter | None:
    """Return None for an engine that no script drives without the harness."""
    if _kind(case) is VllmEngine:
        return VllmReproWriter()
    if _kind(case) is SglangEngine:
        return SglangReproWriter(case)
    statements = {VllmServe.name: ServerStatements, Sglang.name: SglangServerStatements}.get(engine.name)
    return statements and ServerReproWriter(engine, statements)


def server_command(case: Case, engine: EngineIdentity) -> list[str]:
    """Return the words that start the case's server without the harness. There are none for one that is running."""
    if issubclass(_kind(case), ProbedServerEngine):
        return standalone_command(case)
    return shlex.split(str(engine.settings.get("command", "")))


def in_eager_mode(case: Case) -> Case:
    """Return a compiled case without its compiler."""
    return switches.in_eager_mode(case, _kind(case).traits.eager_arguments)


def switches_of_command(case: Case) -> list[tuple[str, Switch]]:
    if not issubclass(kind := _kind(case), ProbedServerEngine):
        return []
    is_compiled = bool(kind.read_config(case.launch_args or {}).compiled)
    return list(switches.of_a_command(case, kind.traits.eager_arguments, is_compiled))


def switches_of_compiler(engine: EngineIdentity) -> list[tuple[str, Switch]]:
    return list(of_the_compiler(engine))


def attached_for(llm: object) -> ModuleType:
    """Return the module that reaches an engine which runs in this process."""
    packages = [kind.__module__.partition(".")[0] for kind in type(llm).__mro__]
    name = SglangEngine.traits.name if SglangEngine.traits.name in packages else VllmEngine.traits.name
    return importlib.import_module(f"{__package__}.{name}.attached")


def create(case: Case, scratch: Path, say: Say) -> Engine:
    return _kind(case)(case, scratch, say)
