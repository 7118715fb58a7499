"""Writes repro.py: the template, with one case's data in it."""

import inspect
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import jinja2

from llm_parity.bisect import repro_quantised
from llm_parity.bisect.fault import Fault
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.formats import FORMATS, lora, quantised
from llm_parity.checks.limits import Limits, for_sample
from llm_parity.engines.registry import config_of, traits_of
from llm_parity.engines.vllm import environments, settings
from llm_parity.errors import SetupError, choose
from llm_parity.pipeline.planning.naming import command_for, without_secrets
from llm_parity.pipeline.planning.prepare import PreparedCase
from llm_parity.pipeline.record.text_query import text_query_for
from llm_parity.records.bisection import Blame
from llm_parity.records.case import DTYPES, Case
from llm_parity.records.workload import Request
from llm_parity.system import cache, hardware, processes, secrets

_TEMPLATE = Path(__file__).with_name("repro.py.jinja")
_TRAFFIC = Path(__file__).parents[1] / "worker" / "parity_worker" / "vllm" / "traffic.py"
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


def script(prepared: PreparedCase, fault: Fault, limits: Limits, blames: tuple[Blame, ...] = ()) -> str:
    # The template has no client for a server, and no model of what an engine quantises to FP8 by itself.
    unmodelled = fault.kind == "numeric" and _engine_quantises(prepared.case, prepared.files.engine_model)
    if not traits_of(prepared.case).scriptable or unmodelled or fault.kind == "checkpoint":
        return _WITH_THE_HARNESS.format(command=command_for(without_secrets(prepared.case)))
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    # Data goes in by repr alone, so nothing from a checkpoint or a prompt can become code.
    environment.filters["py"] = repr
    values = (
        _environment(prepared)
        | _checkpoints(prepared)
        | _requests(prepared)
        | _judging(prepared, fault, limits, blames)
    )
    return environment.from_string(_TEMPLATE.read_text()).render(values)


def _engine_quantises(case: Case, model: Checkpoint) -> bool:
    config = config_of(case)
    return bool(config.inflight_scheme(model) or config.quantised_kv_dtype or (model.declared and model.declared.cache))


def arguments_of(prepared: PreparedCase) -> dict[str, Any]:
    """What the engine is started with, less our own probes and any secret."""
    given = (
        settings.arguments(prepared.deployment) if traits_of(prepared.case).scriptable else prepared.case.engine_args
    )
    public = {key: value for key, value in secrets.redact(given).items() if secrets.REDACTED not in str(value)}
    return {key: value for key, value in public.items() if key not in ("model", "revision", "worker_extension_cls")}


def _environment(prepared: PreparedCase) -> dict[str, Any]:
    case = prepared.case
    own = settings.environment(prepared.deployment.compiled, config_of(case).ranks, bool(hardware.gpus()))
    inherited = {name: value for name, value in os.environ.items() if _REACHES_THE_ENGINE.fullmatch(name)}
    environment = secrets.redact_variables(inherited | own | case.engine_env)
    withheld = [name for name, value in environment.items() if secrets.REDACTED in value]
    return {
        "environment": {name: value for name, value in environment.items() if name not in withheld},
        "to_be_set": [name for name in withheld if not secrets.is_secret(name)],
        "arguments": arguments_of(prepared),
    }


def _checkpoints(prepared: PreparedCase) -> dict[str, Any]:
    case, sources, model, arguments = (
        prepared.case,
        prepared.files.sources,
        prepared.files.engine_model,
        arguments_of(prepared),
    )
    derived, is_rounded = case.format if FORMATS[case.format].write else None, case.format in quantised.KINDS
    seeds = range(len(sources.adapters), max(prepared.workload.adapters, default=-1) + 1)
    inflight = "bnb-nf4" if arguments.get("quantization") == "bitsandbytes" else None
    reference_bnb = case.reference_format if "bnb" in (case.reference_format or "") else inflight
    is_declared = bool(model.declared and model.layout)
    return {
        "model": sources.model.source,
        "revision": sources.model.revision if sources.model.is_on_hub else None,
        "dtype": choose("dtype", case.dtype or "bfloat16", DTYPES),
        "auto": "AutoModelForImageTextToText" if arguments.get("language_model_only") else "AutoModelForCausalLM",
        "trust": case.trust_remote_code,
        "derived": derived,
        "bnb": bool(model.bnb_bits or reference_bnb or sources.original.bnb_bits),
        "reference_bnb": reference_bnb,
        "judged_on_served": bool(model.bnb_bits or is_declared),
        "quantised": repro_quantised.data(model, is_rounded) if is_declared else None,
        "quantised_source": repro_quantised.source(is_rounded) if is_declared else "",
        "adapters": [*(adapter.source for adapter in sources.adapters), *seeds],
        "seeded_source": f"RANK, ALPHA = {lora.RANK}, {lora.ALPHA}\n\n\n{inspect.getsource(lora.seeded_pair)}"
        if seeds
        else "",
        "reference": sources.reference_model and sources.reference_model.source,
        "reference_adapter": sources.reference_adapter and sources.reference_adapter.source,
    }


def _requests(prepared: PreparedCase) -> dict[str, Any]:
    workload, requests = prepared.workload, prepared.workload.requests

    def sampling(request: Request) -> dict[str, Any]:
        chosen = {
            "max_tokens": request.max_tokens,
            "temperature": request.sampling.temperature,
            "ignore_eos": not request.task.stop_at_eos,
        }
        draws = {"top_p": request.sampling.top_p, "seed": request.sampling.seed} if request.sampling.temperature else {}
        more = {"stop": list(request.task.stop), "prompt_logprobs": int(request.task.prompt_logprobs)}
        return chosen | draws | {name: value for name, value in more.items() if value}

    def shown(request: Request) -> dict[str, Any]:
        rest = request.schedule.model_dump(exclude={"turn"}, exclude_defaults=True)
        rest |= {} if request.adapter is None else {"adapter": request.adapter}
        return {"prompt": list(request.token_ids), "sampling": sampling(request), **rest}

    has_traffic = workload.cache_tokens or any(
        request.schedule.arrives_at or request.schedule.aborted for request in requests
    )
    return {
        "requests": list(map(shown, requests)),
        "workload": workload,
        "batches": len(workload.batches()) > 1,
        "samples": any(request.sampling.temperature for request in requests),
        "in_place": any(request.schedule.in_place for request in requests),
        "traffic_source": _TRAFFIC.read_text().partition("annotations\n")[2].strip() if has_traffic else "",
    }


def _judging(prepared: PreparedCase, fault: Fault, limits: Limits, blames: tuple[Blame, ...]) -> dict[str, Any]:
    requests, query, tokenizer = (
        prepared.workload.requests,
        text_query_for(prepared.case.prompts, prepared.files.tokenizer, prepared.deployment.max_length),
        prepared.files.tokenizer,
    )
    rows = [len(request.token_ids) + request.max_tokens - 1 for request in requests]
    # It follows no row that is computed twice, or by another rank.
    is_plain = config_of(prepared.case).ranks == 1 and not (
        prepared.deployment.compiled or prepared.workload.cache_tokens
    )
    return {
        "kind": fault.kind,
        "block": _block(prepared, fault, blames) if is_plain else None,
        "logprob_limits": [round(limits.logprob_for(request.max_tokens), 1) for request in requests],
        "block_limits": [round(for_sample(limits.block * _ONE_STEP, limits.row, count), 1) for count in rows],
        "limits": limits,
        "tokenizer": tokenizer.owner.source,
        "texts": query.texts,
        "chats": [chat | {"messages": tokenizer.for_template(chat["messages"])} for chat in query.whole_chats],
        "stop_tokens": sorted(tokenizer.stop_tokens),
    }


def _block(prepared: PreparedCase, fault: Fault, blames: tuple[Blame, ...]) -> list[str] | None:
    """Its names in transformers and in the engine. The script cannot follow a choice of experts, or a mixer's state."""
    layout, name = prepared.files.sources.original.layout, fault.mark
    if fault.kind != "numeric" or not name or not layout or layout.blocks.get(name) not in ("norm", "attention", "mlp"):
        return None
    if any(name in (mixture.moe_block, mixture.router, mixture.experts) for mixture in layout.mixtures.values()):
        return None
    return [name, next((blame.engine_module for blame in blames if blame.module == name), None) or name]


def confirm(path: Path, case: Case) -> bool | None:
    """Whether the script shows the fault as a recipient runs it: in a folder of its own, in a clean shell.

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
        with cache.scratch() as folder:  # Python imports from a script's folder, and a run folder may hold any module.
            shutil.copyfile(path, folder / path.name)
            code, _ = processes.run([python, path.name], case.timeout, env=shell, cwd=folder)
    except SetupError:
        return None
    return {0: False, 1: True}.get(code)
