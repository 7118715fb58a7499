"""From options to pairs of cases, which differ only in their engine."""

import shlex
from dataclasses import dataclass, replace

from llm_parity.engines.registry import engine_name, without_build
from llm_parity.errors import InputError
from llm_parity.pipeline.planning import options as given
from llm_parity.pipeline.planning.cases import first_case, plan
from llm_parity.pipeline.planning.naming import command_for, setting_words, without_secrets
from llm_parity.pipeline.planning.options import Options
from llm_parity.records.case import Case


@dataclass(frozen=True)
class OtherEngine:
    """What the second engine has otherwise than the first."""

    engine: str | None = None
    python: str | None = None
    arguments: given.Settings = ()
    environment: given.Settings = ()


@dataclass(frozen=True)
class Pair:
    first: Case
    second: Case
    bitwise: bool

    @property
    def command(self) -> str:
        first, second = without_secrets(self.first), without_secrets(self.second)
        words = ["parity", "compare", *shlex.split(command_for(first))[2:]]
        if (second.engine, second.launch) != (first.engine, first.launch):
            words += ["--other-engine", second.engine]
        if second.engine_python and second.engine_python != first.engine_python:
            words += ["--other-engine-python", second.engine_python]
        words += setting_words("--other-engine-arg", second.engine_args)
        words += setting_words("--other-engine-env", second.engine_env)
        return shlex.join([*words, "--bitwise"] if self.bitwise else words)


def plan_pairs(model: given.Location, options: Options, other: OtherEngine, bitwise: bool) -> list[Pair]:
    firsts, seconds = plan(model, options), plan(model, _options_of(model, options, other))
    if [case.scenario for case in firsts] != [case.scenario for case in seconds]:
        raise InputError("The two engines do not take the same cases. Name each --format and --scenario to compare.")
    return [
        Pair(first, second.but(engine_name=f"other-{engine_name(second)}"), bitwise)
        for first, second in zip(firsts, seconds, strict=True)
    ]


def _options_of(model: given.Location, options: Options, other: OtherEngine) -> Options:
    """Return the second engine's options.

    The second keeps the first's arguments and variables, unless it is another kind of engine.
    """
    second = options
    if other.engine:
        second = replace(second, engine=other.engine, engine_python=None, launch=None)
    if other.python:
        named = second.engine if other.engine else without_build(second.engine)
        second = replace(second, engine=named, engine_python=other.python)
    arguments = given.engine_arguments(other.arguments, "--other-engine-arg")
    environment = given.engine_environment(other.environment, "--other-engine-env")
    if engine_name(first_case(model, second)) == engine_name(first_case(model, options)):
        arguments = given.engine_arguments(options.engine_arg) | arguments
        environment = given.engine_environment(options.engine_env) | environment
    return replace(second, engine_arg=arguments, engine_env=environment)
