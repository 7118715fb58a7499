"""Record, measure and judge, with the trainer's tensors as the FP32 reference and its own engine as the engine."""

import contextlib
import random
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from llm_parity.checkpoints.sources import Sources
from llm_parity.engines.protocol import EngineFailure
from llm_parity.engines.registry import attached_for, traits_of
from llm_parity.errors import InputError
from llm_parity.live import trainer
from llm_parity.pipeline import calibration
from llm_parity.pipeline.concluding import conclude
from llm_parity.pipeline.outcomes import capture_of
from llm_parity.pipeline.planning.cases import first_case
from llm_parity.pipeline.planning.material import material
from llm_parity.pipeline.planning.options import Location, Options
from llm_parity.pipeline.planning.prepare import PreparedCase
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.pipeline.planning.sources import context_of
from llm_parity.pipeline.record import recording
from llm_parity.pipeline.reference_holder import ReferenceHolder
from llm_parity.records.capture import Answers, Capture, Failure
from llm_parity.records.finding import did_not_run, info
from llm_parity.records.report import CaseResult
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.spec import streamed_layout
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.system import cache
from llm_parity.system.progress import notices_only
from llm_parity.workloads import scenarios
from llm_parity.workloads.default_prompts import DEFAULT_PROMPTS

_USUAL_PROMPTS, _USUAL_TOKENS = 4, 16


def check(
    model: Any,
    llm: Any,
    tokenizer: Any,
    prompts: Location | Iterable[str] | None,
    max_tokens: int | None,
    lora_request: Any,
    explain: bool,
) -> CaseResult:
    started, model = time.monotonic(), trainer.unwrapped(model)
    attached = attached_for(llm)
    attached.require_idle(llm)
    options = Options(prompts=prompts, max_tokens=_USUAL_TOKENS if max_tokens is None else max_tokens)
    with _random_state_kept(), torch.no_grad(), cache.scratch() as files, cache.scratch() as folder:
        prepared = _prepare(model, llm, tokenizer or attached.tokenizer_of(llm), options, lora_request, files)
        holder, on_gpu = ReferenceHolder(notices_only), attached.identity_of(llm).device == "cuda"
        on_cpu = prepared.case.but(reference_device="cpu")  # The GPU's memory is the trainer's and the engine's.
        references = holder.get(on_cpu, prepared.files, None, on_gpu)
        with ThreadPoolExecutor(1) as meanwhile:
            if not attached.is_in_this_process(llm):  # Building changes torch's default dtype for a moment.
                meanwhile.submit(references.fp32.variant, prepared.workload.requests[0].adapter)
            capture = _record(prepared, llm, lora_request, Scope(text=False, explain=explain), folder)
        references = holder.get(on_cpu, prepared.files, capture.kernels, on_gpu)
        result = conclude(capture, prepared.files, references, calibration.limits_of(capture.calibration), notices_only)
    return _without_files(_with_gap(result)).but(seconds=round(time.monotonic() - started, 1), command="", next_step="")


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _prepare(model: Any, llm: Any, tokenizer: Any, options: Options, lora_request: Any, folder: Path) -> PreparedCase:
    base, adapter = trainer.checkpoint_of(model, folder), trainer.adapter_of(model, folder / "adapter")
    if streamed_layout(base) is None:
        raise InputError(f"{base.source} cannot be run a layer at a time. Save it, and use `parity check`.")
    if lora_request and not adapter:
        raise InputError(
            "lora_request is given, and the model has no unmerged adapter to compare it with. Leave it out."
        )
    served = (adapter,) if adapter and lora_request else ()  # Else the engine should have it merged in.
    sources = Sources(base, served, False, None, None if served else adapter)
    attached = attached_for(llm)
    case = first_case(base.source, options).but(
        engine=attached.NAME,
        dtype=attached.dtype_of(llm),
        engine_args=attached.arguments_of(llm),
        engine_name=f"live-{attached.NAME}",
        scenario="plain",  # It runs within training, where each second counts.
    )
    case = case.but(prompts=case.prompts or DEFAULT_PROMPTS[:_USUAL_PROMPTS])
    text = ReferenceTokenizer(base, None, False, loaded=tokenizer)
    context = context_of(case, sources)
    workload = scenarios.plain(material(case, sources, text, bool(served), context))
    return PreparedCase(case, CaseFiles(sources, base, served, text, ()), workload, context)


def _record(prepared: PreparedCase, llm: Any, lora_request: Any, scope: Scope, folder: Path) -> Capture:
    engine = attached_for(llm).attach(llm, lora_request, prepared.deployment)
    outcome: Answers | Failure
    try:
        outcome = recording.record(prepared, engine, traits_of(prepared.case), scope, folder, notices_only)
    except EngineFailure as error:
        outcome = recording.failure_of(error)
    return capture_of(prepared.case, outcome).but(
        engine=engine.runner.identity,
        calibration=calibration.of_this_machine(),
        workload=prepared.workload,
        folder=folder,
    )


def _with_gap(result: CaseResult) -> CaseResult:
    gap, rounding = result.metrics.get("logprob_rms"), result.metrics.get("logprob_rounding")
    if not gap or rounding is None:
        return result
    text = (
        f"The engine's log-probabilities are {gap:.2g} nats from the model's exact ones (rms). Rounding to "
        f"{result.dtype} alone gives {rounding:.2g}, which is {min(1, rounding / gap):.0%} of that."
    )
    return result.but(findings=(*result.findings, info("logits", "logprob-gap", text)))


def _without_files(result: CaseResult) -> CaseResult:
    """Mark `checkpoint` as not run, since there were no files to inspect."""
    if result.checks["checkpoint"] != "passed":
        return result
    skipped = did_not_run("checkpoint", "a model in memory has no files to inspect")
    return result.but(checks=result.checks | {"checkpoint": "not-run"}, findings=(*result.findings, skipped))
