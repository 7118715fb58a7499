"""Has the engine write repro.py for a case, and runs that script as its recipient would."""

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from llm_parity.bisect.api_repro import writer as api_writer
from llm_parity.bisect.fault import Fault
from llm_parity.checks.limits import Limits, for_sample
from llm_parity.engines.registry import repro_writer, traits_of
from llm_parity.engines.repro.protocol import NumericFault, ReproCase, TextFault
from llm_parity.errors import SetupError
from llm_parity.pipeline.planning.naming import command_for, without_secrets
from llm_parity.pipeline.planning.prepare import PreparedCase
from llm_parity.pipeline.record.text_query import text_query_for
from llm_parity.records.bisection import Blame
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.system import cache, processes, secrets

_ONE_STEP = 1.5
"""The script replays a block in one step, where the softmax magnifies rounding. So its limit is wider."""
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


def script(
    prepared: PreparedCase, engine: EngineIdentity, fault: Fault, limits: Limits, blames: tuple[Blame, ...] = ()
) -> str:
    """Return a script that stands alone, or else one that calls `parity check`."""
    case, writer, text = prepared.case, repro_writer(prepared.case, engine), None
    if fault.kind == "api":
        text = api_writer.script(prepared, engine, fault)
    elif writer and fault.kind != "checkpoint" and _can_stand_alone(prepared):
        shown: NumericFault | TextFault | None = None
        if fault.kind == "numeric":
            shown = _numeric_fault(prepared, fault, limits, blames)
        elif fault.kind == "text" and not prepared.workload.pooling:
            shown = _text_fault(prepared)
        text = writer.script(ReproCase(case, prepared.files.sources, prepared.deployment, prepared.workload, shown))
    return text or _WITH_THE_HARNESS.format(command=command_for(without_secrets(case)))


def _can_stand_alone(prepared: PreparedCase) -> bool:
    """Images and pooling are written for an engine's Python class, and for the checkpoint's own files."""
    workload, case = prepared.workload, prepared.case
    if workload.pooling or workload.with_images:
        return not (traits_of(case).is_server or workload.adapters or case.reference or case.format != "as-is")
    return not workload.api


def arguments_of(prepared: PreparedCase, engine: EngineIdentity) -> dict[str, Any]:
    """Return what the engine is started with, without our own probes and any secret."""
    writer = repro_writer(prepared.case, engine)
    return writer.arguments(prepared.deployment) if writer else secrets.without_withheld(prepared.case.engine_args)


def _text_fault(prepared: PreparedCase) -> TextFault:
    tokenizer = prepared.files.tokenizer
    query = text_query_for(prepared.case.text_prompts, tokenizer, prepared.context, with_tools=True)
    chats = [chat | {"messages": tokenizer.for_template(chat["messages"])} for chat in query.whole_chats]
    return TextFault(tokenizer.owner.source, query.texts, chats, sorted(tokenizer.stop_tokens))


def _numeric_fault(prepared: PreparedCase, fault: Fault, limits: Limits, blames: tuple[Blame, ...]) -> NumericFault:
    requests = prepared.workload.requests
    row_counts = [len(request.token_ids) + request.max_tokens - 1 for request in requests]
    block = None
    if not traits_of(prepared.case).is_server and _can_be_replayed(prepared, fault.mark):
        engine_name = next((blame.engine_module for blame in blames if blame.module == fault.mark), None)
        block = fault.mark, engine_name or fault.mark
    return NumericFault(
        logprob_limits=[round(limits.logprob_for(request.max_tokens), 1) for request in requests],
        position_limit=limits.position,
        block=block,
        block_limits=[round(for_sample(limits.block * _ONE_STEP, limits.row, count), 1) for count in row_counts],
        row_limit=limits.row,
        weight_limit=limits.weight,
    )


def _can_be_replayed(prepared: PreparedCase, block: str) -> bool:
    """Return whether repro.py can replay this block.

    The script follows no choice of experts, no mixer's state, and no row computed twice or by another rank.
    """
    layout = prepared.files.sources.original.layout
    if prepared.config.ranks > 1 or prepared.deployment.compiled or prepared.workload.cache_tokens:
        return False
    if not layout or layout.blocks.get(block) not in ("norm", "attention", "mlp"):
        return False
    return all(block not in (moe.moe_block, moe.router, moe.experts) for moe in layout.mixtures.values())


def confirm(path: Path, case: Case, engine: EngineIdentity) -> bool | None:
    """Return whether the script shows the fault in a folder of its own, in a clean shell. None if it cannot run."""
    writer = repro_writer(case, engine)
    python = writer.python(case) if writer else sys.executable
    if python is None:
        return None
    shell = {name: value for name, value in os.environ.items() if _OF_ANY_SHELL.fullmatch(name)}
    shell["PATH"] = os.pathsep.join([shell.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    stored = secrets.redact_variables(case.engine_env)
    shell |= {name: value for name, value in case.engine_env.items() if stored[name] != value}  # It asks for these.
    try:
        with cache.scratch() as folder:  # Python imports from a script's folder, and a run folder may hold any module.
            shutil.copyfile(path, folder / path.name)
            code, _ = processes.run([python, path.name], case.timeout, env=shell, cwd=folder)
    except SetupError:
        return None
    return {0: False, 1: True}.get(code)
