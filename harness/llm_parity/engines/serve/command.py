"""A command that starts an engine's server. The engine's own parser reads it, in the command's own environment."""

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import yaml

from llm_parity.engines.servers.command import starts_container, value_of, words_of
from llm_parity.engines.servers.process import QUIET
from llm_parity.errors import InputError, SetupError
from llm_parity.records.case import Case
from llm_parity.system import cache, processes, secrets
from llm_parity.worker.parity_worker import wire
from llm_parity.worker.parity_worker.messages import Raised, ServeArguments

_SCRIPT = Path(__file__).parents[2] / "worker" / "parity_serve_arguments.py"
_ELSEWHERE = ("ssh", "kubectl", "singularity", "apptainer", "srun")
_FOR_THE_PARSER = {"{port}": "0", "{dtype}": "auto"}
_known: dict[str, ServeArguments] = {}
"""Reading takes an import of the engine."""


@dataclass(frozen=True)
class Program:
    """An engine's server, which starts as `NAME serve` or as `python -m MODULE`."""

    title: str
    module: str
    model_flag: str

    @property
    def name(self) -> str:
        return self.title.lower()

    def is_in(self, command: str) -> bool:
        return bool(re.search(rf"\b{self.name}['\"]?\s+(\\\s+)?serve\b|{re.escape(self.module)}", command))


VLLM = Program("vLLM", "vllm.entrypoints.openai.api_server", "--model")
SGLANG = Program("SGLang", "sglang.launch_server", "--model-path")


@dataclass(frozen=True)
class ServeCommand:
    engine: Program
    python: list[str]
    """The words that start its interpreter."""
    program: list[str]
    """Those up to `serve`, or to the module's name."""
    words: list[str]
    """The rest."""

    @property
    def is_subcommand(self) -> bool:
        return self.program[-1] == "serve"

    def as_module(self) -> "ServeCommand":
        """Return the same server's command for a build whose program `vllm` does not start."""
        has_model = self.words and not self.words[0].startswith("-")
        words = [self.engine.model_flag, *self.words] if has_model else self.words
        return replace(self, program=[*self.python, "-m", self.engine.module], words=words)


def recognised(case: Case) -> ServeCommand | None:
    """Return None unless the command starts vLLM's or SGLang's server on this machine, outside of a container."""
    words = [os.path.expanduser(os.path.expandvars(word)) for word in words_of(case.launch or "")]
    if starts_container(words) or Path(words[0]).name in _ELSEWHERE:
        return None
    for (at, (word, following)), engine in product(enumerate(pairwise(words)), (VLLM, SGLANG)):
        if (word, following) == ("-m", engine.module):
            return ServeCommand(engine, words[:at], words[: at + 2], words[at + 2 :])
        if (Path(word).name, following) == (engine.name, "serve"):
            wrappers = words[:at]
            program, python = (word, "python") if "run" in wrappers else _located(word, case)  # As in `uv run`.
            return ServeCommand(engine, [*wrappers, python], [*wrappers, program, following], words[at + 2 :])
    return None


def _located(program: str, case: Case) -> tuple[str, str]:
    """Return the program and its interpreter. The one beside the harness counts where PATH has none."""
    folders = [case.engine_env.get("PATH", os.environ.get("PATH", os.defpath)), os.path.dirname(sys.executable)]
    named = os.path.join(case.launch_folder or "", program) if os.sep in program else program
    if (found := shutil.which(named, path=os.pathsep.join(folders))) is None:
        raise InputError(f"--launch starts {program}, which was not found. Activate its environment, or give its path.")
    with open(found, "rb") as script:
        first_line = re.fullmatch(rb"#!(/\S*python[\d.]*)\s*", script.readline(4096))
    return found, os.fsdecode(first_line[1]) if first_line else str(Path(found).resolve().with_name("python"))


def read(case: Case, command: ServeCommand) -> ServeArguments:
    """Raise InputError where the engine refuses the command, and SetupError where it cannot be asked."""
    key = _key(case, command)
    if key not in _known:
        _known[key] = _ask_engine(case, command)
        secrets.redact(_known[key].arguments)
    return _known[key]


def _key(case: Case, command: ServeCommand) -> str:
    return cache.digest(
        command.program, command.words, case.engine_env, case.launch_folder, _config_file(case, command)
    )


def _config_file(case: Case, command: ServeCommand) -> str | None:
    """Return its text, and have its secrets scrubbed from whatever the engine says of it."""
    if "--config" not in command.words or (name := value_of(command.words, "--config")) is None:
        return None
    try:
        text = Path(case.launch_folder or "", name).read_text("utf-8-sig")
        settings = yaml.safe_load(text)
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InputError(f"--launch names the config {name}, which cannot be read: {reason}.") from None
    except yaml.YAMLError as error:  # Its message quotes the line, which may hold a key.
        line = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"The config {name} is not valid YAML{line}. Fix it.") from None
    if not isinstance(settings, dict):
        raise InputError(f"The config {name} must have a flag and its value on each line, as in `dtype: bfloat16`.")
    secrets.redact(settings)
    return text


def _ask_engine(case: Case, command: ServeCommand) -> ServeArguments:
    words = [_FOR_THE_PARSER.get(word, word) for word in command.words]
    words = [re.sub(r"=({\w+})$", lambda match: f"={_FOR_THE_PARSER.get(match[1], match[1])}", word) for word in words]
    secrets.redact_command(shlex.join(words))
    asked = json.dumps({"words": words, "is_subcommand": command.is_subcommand})
    environment = {**os.environ, **QUIET, **case.engine_env}
    code, output = processes.run(
        [*command.python, str(_SCRIPT), command.engine.name],
        case.timeout,
        asked,
        env=environment,
        cwd=case.launch_folder,
    )
    _, mark, line = output.rpartition(wire.LINE_MARK.decode())
    reply = wire.decode(line.partition("\n")[0]) if mark else None
    if isinstance(reply, Raised) and reply.whose == "arguments":
        raise InputError(f"{command.engine.title} refuses the command of --launch: {secrets.scrub(reply.error)[:600]}")
    if reply is None or isinstance(reply, Raised):
        problem = reply.error if reply else f"it {processes.describe_exit(code)}: {output.strip()[-300:]}"
        problem = secrets.scrub_engine_output(problem)
        raise SetupError(
            f"{command.python[-1]} cannot run {command.engine.title}'s parser ({problem}). "
            "Does the command start by itself?"
        )
    return reply.value


def with_flags(case: Case, changes: dict[str, Any]) -> Case:
    """Return the case with these arguments set, and without those that are None. The config file's become flags."""
    command = recognised(case)
    assert command is not None
    before = read(case, command)
    # A key would go from the config file onto the command line, which every user of the machine can see.
    token = before.arguments.get("hf_token")
    changes = {name: None for name in before.flags if secrets.is_secret(name)} | {"host": None, "port": None} | changes
    arguments = {name: value for name, value in (before.arguments | changes).items() if value is not None}
    flags = {name: words for name, words in before.flags.items() if name not in changes}
    flags |= {name: _words_for(name, value) for name, value in changes.items() if value is not None}
    if "{dtype}" in (case.launch or "") and "dtype" not in changes:
        flags["dtype"] = ["--dtype", "{dtype}"]
    model = [arguments["model"]] if command.is_subcommand else [command.engine.model_flag, arguments["model"]]
    changed = replace(command, words=[*model, *(word for words in flags.values() for word in words)])
    case = case.but(
        launch=shlex.join([*changed.program, *changed.words]),
        launch_args=secrets.redact(arguments),
        engine_env=case.engine_env | ({"HF_TOKEN": token} if isinstance(token, str) else {}),
    )
    _known[_key(case, changed)] = replace(before, arguments=arguments, flags=flags)
    return case


def _words_for(name: str, value: Any) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    return [flag] if value is True else [flag, value if isinstance(value, str) else json.dumps(value)]
