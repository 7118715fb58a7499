"""Decides what the FP32 reference is for a case: which weights, which adapters, and what they are compared with."""

from dataclasses import dataclass, replace

from llm_parity.checkpoints import adapter_keys, formats
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.gguf_weights import GgufWeights
from llm_parity.checkpoints.kernel_weights import KernelWeights, caches_of
from llm_parity.checkpoints.weights import FileWeights, InflightWeights, Weights
from llm_parity.engines.registry import config_of
from llm_parity.records.case import Case
from llm_parity.records.coverage import Kernel
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.models.merged import MergedWeights
from llm_parity.reference.spec import ReferenceSpec
from llm_parity.system import cache
from llm_parity.system.progress import Say


@dataclass(frozen=True)
class ReferencePlan:
    fp32: ReferenceSpec
    adapters: tuple[Checkpoint | None, ...]
    """In place of each of the engine's."""
    original: ReferenceSpec
    """With the weights before any quantising that the engine's copy went through."""
    unquantised: ReferenceSpec | None
    """What the cost of quantising is measured against."""
    bases_differ: bool


def decide(
    case: Case, files: CaseFiles, engine_on_gpu: bool, say: Say, kernels: tuple[Kernel, ...] | None = None
) -> ReferencePlan:
    sources, engine_model, config = files.sources, files.engine_model, config_of(case)
    model, inflight = sources.original, config.quantises_with_bnb(engine_model)
    engine_weights: Weights = (
        InflightWeights(engine_model, config.ranks, engine_on_gpu) if inflight else FileWeights(engine_model)
    )
    if engine_model.gguf:
        engine_weights = GgufWeights(engine_model, model)
        quantised = any(map(engine_weights.quantisation, model.expected))
    elif config.has_quantised_kernels(engine_model) and not inflight and not engine_model.unknown_quantisation:
        engine_weights, quantised = (
            KernelWeights(engine_model, kernels or (), config.inflight_scheme(engine_model)),
            True,
        )
    else:
        quantised = inflight or bool(engine_model.bnb_bits)

    weights: Weights = FileWeights(model)
    wanted = formats.FORMATS[case.reference_format or "as-is"]
    if wanted.quantises and not model.quantisation:
        source = formats.derive(case.reference_format or "", model, say)
        weights = InflightWeights(model, 1) if wanted.inflight else FileWeights(source)
    merging = sources.reference_adapter if not sources.adapters else None
    trust, dtype = case.trust_remote_code, case.dtype or "bfloat16"
    parts: list[object] = [model.fingerprint, case.reference_format, merging and merging.fingerprint, trust, dtype]
    parts.append(eager := config.eager_attention and dtype != "float32")
    fp32 = ReferenceSpec(model, weights, engine_weights, dtype, "", trust_remote_code=trust, eager_attention=eager)
    if merging:
        size = adapter_keys.vocabulary_size(merging, model)
        fp32 = replace(fp32, weights=MergedWeights(fp32, merging), vocab_size=size, is_merged=True)
    original = replace(fp32, key=cache.digest("original", *parts))
    if config.has_quantised_kernels(engine_model):
        fp32 = replace(fp32, caches=caches_of(engine_model, kernels))

    if quantised and (not case.reference_format or (merging and wanted.quantises)):
        # The engine is judged on the weights that it was given, and on the original's config. What quantising the
        # weights cost is a figure apart.
        fp32 = replace(fp32, weights=engine_weights)
    elif sources.reference_model or case.reference_format:
        fp32 = replace(fp32, stored_dtype=None if engine_model.gguf else _storage(engine_model))
    lossless = not quantised and not fp32.stored_dtype
    parts += [None if lossless else engine_model.fingerprint, inflight and (config.ranks, engine_on_gpu)]
    parts += [kernels, config.inflight_scheme(engine_model)]

    costed = quantised and not case.reference_format and not model.quantisation
    return ReferencePlan(
        fp32=replace(fp32, key=cache.digest(*parts)),
        adapters=files.reference_adapters,
        original=original,
        unquantised=original if costed else None,
        bases_differ=bool(case.reference_format) and (wanted.quantises or bool(model.quantisation)) != quantised,
    )


def _storage(model: Checkpoint) -> str | None:
    matrices = (info.dtype for info in model.tensors.values() if len(info.shape) == 2)
    return next((dtype for dtype in matrices if dtype in ("bfloat16", "float16")), "float32")
