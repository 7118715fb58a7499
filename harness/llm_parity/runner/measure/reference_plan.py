"""Decides what the truth is for a case: which weights, which adapters, and what they are compared with."""

from dataclasses import dataclass, replace

from llm_parity.checkpoints import adapter_keys, formats
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.gguf_weights import GgufWeights
from llm_parity.checkpoints.weights import FileWeights, InflightWeights, Weights
from llm_parity.records.case import Case
from llm_parity.reference.models.merged import MergedWeights
from llm_parity.reference.spec import ReferenceSpec
from llm_parity.runner.planning.sources import Sources
from llm_parity.system import cache, hardware
from llm_parity.system.progress import Say

_EXACT_CACHES = ("auto", "bfloat16", "float16", "f16", "f32")


@dataclass(frozen=True)
class ReferencePlan:
    truth: ReferenceSpec
    adapters: tuple[Checkpoint | None, ...]
    """In place of each of the engine's."""
    original: Weights
    """The weights before any quantising that the engine's copy went through."""
    unquantised: ReferenceSpec | None
    """What the cost of quantising is measured against."""
    unmodelled: str | None
    """Arithmetic of the engine's that the twin cannot copy."""
    bases_differ: bool
    weights_comparable: bool


def quantises_inflight(case: Case, served: Checkpoint) -> bool:
    asked = formats.FORMATS[case.format].inflight or case.engine_args.get("quantization") == "bitsandbytes"
    return asked and not served.gguf and not served.quantisation


def _unmodelled(case: Case, served: Checkpoint) -> str | None:
    if not served.gguf and served.quantisation and not served.bnb_bits:
        return f"{served.quantisation.get('quant_method', 'this')} quantisation"
    if case.engine_args.get("quantization") not in (None, "bitsandbytes"):
        return f"{case.engine_args['quantization']} quantisation"
    caches = (case.engine_args.get(name, "auto") for name in ("kv_cache_dtype", "cache_type_k", "cache_type_v"))
    return next((f"a KV cache in {kind}" for kind in caches if kind not in _EXACT_CACHES), None)


def decide(
    case: Case, sources: Sources, served: Checkpoint, adapters: tuple[Checkpoint, ...], say: Say
) -> ReferencePlan:
    model, inflight = sources.original, quantises_inflight(case, served)
    held: Weights = InflightWeights(served, case.ranks, bool(hardware.gpus())) if inflight else FileWeights(served)
    if served.gguf:
        held = GgufWeights(served, model)
    quantised = inflight or (any(map(held.quantisation, model.expected)) if served.gguf else bool(served.bnb_bits))

    weights: Weights = FileWeights(model)
    wanted = formats.FORMATS[case.reference_format or "as-is"]
    if wanted.quantises and not model.quantisation:
        source = formats.derive(case.reference_format or "", model, say)
        weights = InflightWeights(model, 1) if wanted.inflight else FileWeights(source)
    merging = sources.reference_adapter if not sources.adapters else None
    parts: list[object] = [
        model.fingerprint,
        case.reference_format,
        merging and merging.fingerprint,
        case.trust_remote_code,
    ]
    truth = ReferenceSpec(model, weights, held, case.dtype or "bfloat16", "", trust_remote_code=case.trust_remote_code)
    if merging:
        size = adapter_keys.vocabulary_size(merging, model)
        truth = replace(truth, weights=MergedWeights(truth, merging), vocab_size=size)
    original = replace(truth, key=cache.digest("original", *parts, case.dtype))

    if quantised and not case.reference_format:
        # The engine is judged on the weights that it was given. What quantising them cost is a figure apart.
        truth = replace(truth, weights=held, model=model if served.gguf else served)
    elif sources.reference_model or case.reference_format:
        truth = replace(truth, stored_dtype=None if served.gguf else _storage(served))
    lossless = not quantised and not truth.stored_dtype
    parts += [None if lossless else served.fingerprint, inflight and case.ranks, case.dtype]

    theirs: tuple[Checkpoint | None, ...] = adapters
    is_merged_original = bool(sources.named_an_adapter and sources.reference_model and not sources.reference_adapter)
    if sources.adapters and (sources.reference_adapter or is_merged_original):
        theirs = (sources.reference_adapter, *adapters[1:])
    costed = quantised and not case.reference_format and not model.quantisation
    return ReferencePlan(
        truth=replace(truth, key=cache.digest(*parts)),
        adapters=theirs,
        original=original.weights,
        unquantised=original if costed else None,
        unmodelled=_unmodelled(case, served),
        bases_differ=bool(case.reference_format) and (wanted.quantises or bool(model.quantisation)) != quantised,
        weights_comparable=not is_merged_original,
    )


def _storage(served: Checkpoint) -> str | None:
    matrices = (info.dtype for info in served.tensors.values() if len(info.shape) == 2)
    return next((dtype for dtype in matrices if dtype in ("bfloat16", "float16")), "float32")
