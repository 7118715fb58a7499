"""Writes repro.py: the template, with one case's data in it."""

import inspect
import os
import pprint
import re
import sys
from pathlib import Path
from typing import Any

from llm_parity.bisect import repro_quantised
from llm_parity.bisect.fault import Fault
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.formats import FORMATS, lora, quantised
from llm_parity.checks.limits import Limits, for_sample
from llm_parity.engines.registry import traits_of
from llm_parity.engines.vllm import environments, settings
from llm_parity.errors import SetupError
from llm_parity.records.bisection import Blame
from llm_parity.records.case import Case
from llm_parity.runner.planning.files import rounds_cache, scheme_in_flight
from llm_parity.runner.planning.naming import command_for, without_secrets
from llm_parity.runner.planning.prepare import ReadyCase
from llm_parity.runner.record.asking import deployment_for, text_query_for
from llm_parity.system import hardware, processes, secrets

_TEMPLATE = Path(__file__).with_name("repro_template.py.txt")
_ONE_STEP = 1.5
"""The script replays a block in one step, where the softmax magnifies rounding. So its limit is wider."""
_REACHES_THE_ENGINE = re.compile(r"PYTHONPATH|LD_PRELOAD|VLLM_\w+")
_OF_ANY_SHELL = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|TMPDIR|LD_LIBRARY_PATH|CC|CXX|(LC|XDG|HF|CUDA|NVIDIA|SSL|PARITY)_\w+|"
    r"\w+_CA_BUNDLE|(?i:\w+_proxy)"
)
"""What any user's shell has, so that Python runs, finds the GPU and reaches the hub."""
_WITH_THE_HARNESS = '''"""Exits 1 while the fault is there. It needs llm-parity."""

import shlex
import subprocess

raise SystemExit(subprocess.call(shlex.split({command!r})))
'''


def script(ready: ReadyCase, fault: Fault, limits: Limits, blames: tuple[Blame, ...] = ()) -> str:
    model = ready.files.engine_model
    # The template has no client for a server, and no model of what an engine quantises to FP8 by itself.
    unmodelled = fault.kind == "numeric" and _engine_quantises(ready.case, model)
    driven = any(one.arrives_at or one.aborted or one.in_place for one in ready.workload.requests)
    if (
        not traits_of(ready.case).scriptable
        or unmodelled
        or driven
        or ready.workload.cache_tokens
        or ready.workload.reloaded
    ):
        return _WITH_THE_HARNESS.format(command=command_for(without_secrets(ready.case)))
    data = _data(ready, fault, limits, blames)
    recipes = f"RANK, ALPHA = {lora.RANK}, {lora.ALPHA}\n\n\n{inspect.getsource(lora.seeded_pair)}"
    if model.declared and model.layout:
        is_derived = ready.case.format in quantised.KINDS
        data["quantised"] = repro_quantised.data(model, is_derived)
        recipes += f"\n\n{repro_quantised.source(is_derived)}"
    before, _, after = _TEMPLATE.read_text().replace("# RECIPES\n", recipes).partition("CASE = {}")
    # Data goes in by repr alone, so nothing from a checkpoint or a prompt can become code.
    return f"{before}CASE = {pprint.pformat(data, width=116, compact=True, sort_dicts=False)}{after}"


def _engine_quantises(case: Case, model: Checkpoint) -> bool:
    return bool(scheme_in_flight(case, model) or rounds_cache(case) or (model.declared and model.declared.cache))


def _data(ready: ReadyCase, fault: Fault, limits: Limits, blames: tuple[Blame, ...]) -> dict[str, Any]:
    case, sources, workload, deployment = ready.case, ready.files.sources, ready.workload, deployment_for(ready)
    arguments = settings.arguments(deployment)
    own = settings.environment(deployment.compiled, case.ranks, bool(hardware.gpus()))
    inherited = {name: value for name, value in os.environ.items() if _REACHES_THE_ENGINE.fullmatch(name)}
    environment = secrets.redact_variables(inherited | own | case.engine_env)
    withheld = [name for name, value in environment.items() if secrets.REDACTED in value]
    tokenizer = ready.files.tokenizer
    query = text_query_for(ready)
    fewest_rows = min(len(request.token_ids) + request.max_tokens - 1 for request in workload.requests)

    def public(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in secrets.redact(values).items() if secrets.REDACTED not in str(value)}

    data: dict[str, Any] = {
        "model": sources.model.source,
        "revision": sources.model.revision if sources.model.is_on_hub else None,
        "format": case.format if FORMATS[case.format].write else "as-is",
        "quantised": None,
        "adapters": [
            *(adapter.source for adapter in sources.adapters),
            *range(len(sources.adapters), len(ready.files.engine_adapters)),
        ],
        "reference": sources.reference_model and sources.reference_model.source,
        "reference_adapter": sources.reference_adapter and sources.reference_adapter.source,
        "reference_format": case.reference_format,
        "engine": public(
            {k: v for k, v in arguments.items() if k not in ("model", "revision", "worker_extension_cls")}
        ),
        "environment": {name: value for name, value in environment.items() if name not in withheld},
        "to_be_set": [name for name in withheld if not secrets.is_secret(name)],
        **workload.model_dump(include={"requests", "warm_cache", "one_adapter_name"}, mode="json"),
        "kind": fault.kind,
        "block": _block(ready, fault, blames) if case.ranks == 1 and not deployment.compiled else None,
        "limits": {
            "logprob": round(limits.logprob_for(sum(r.max_tokens for r in workload.requests)), 1),
            "position": limits.position,
            "block": round(for_sample(limits.block * _ONE_STEP, limits.row, fewest_rows), 1),
            "row": limits.row,
            "weight": limits.weight,
        },
    }
    if fault.kind == "text":
        data["text"] = {"tokenizer": tokenizer.owner.source, "texts": query.texts, "chats": query.chats}
        data["text"]["stop_tokens"] = sorted(tokenizer.stop_tokens)
    return data


def _block(ready: ReadyCase, fault: Fault, blames: tuple[Blame, ...]) -> list[str] | None:
    """Its names in transformers and in the engine. The script cannot follow a choice of experts, or a mixer's state."""
    layout, name = ready.files.sources.original.layout, fault.mark
    if fault.kind != "numeric" or not name or not layout or layout.blocks.get(name) not in ("norm", "attention", "mlp"):
        return None
    if any(name in (mixture.holder, mixture.router, mixture.experts) for mixture in layout.mixtures.values()):
        return None
    return [name, next((blame.engine_module for blame in blames if blame.module == name), None) or name]


def confirm(path: Path, case: Case) -> bool | None:
    """Whether the script shows the fault as a recipient runs it: from its own folder, in a clean shell.

    None where it could not be run.
    """
    python = environments.existing_python(case) if traits_of(case).scriptable else sys.executable
    if python is None:
        return None
    shell = {name: value for name, value in os.environ.items() if _OF_ANY_SHELL.fullmatch(name)}
    shell["PATH"] = os.pathsep.join([shell.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    stored = secrets.redact_variables(case.engine_env)
    shell |= {name: value for name, value in case.engine_env.items() if stored[name] != value}  # It asks for these.
    try:
        code, _ = processes.run([python, path.name], case.timeout, env=shell, cwd=path.parent)
    except SetupError:
        return None
    return {0: False, 1: True}.get(code)
