"""How far a converted, merged or quantised model is from its original."""

from dataclasses import dataclass, replace

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.conversion import Distance, distances
from llm_parity.checkpoints.layout import Layout
from llm_parity.checkpoints.skeleton import load_config
from llm_parity.checkpoints.weights import FileWeights, Weights
from llm_parity.measure.adapter_effect import Share
from llm_parity.measure.calibrated import block_scores
from llm_parity.measure.merging import UpdateInWeights, update_in_outputs, update_in_weights
from llm_parity.measure.reference_plan import ReferencePlan
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.models.merged import MergedWeights
from llm_parity.reference.models.reference import computing
from llm_parity.reference.spec import ReferenceSpec
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.workloads.passages import sample_texts

_NOT_ARITHMETIC = {"_name_or_path", "transformers_version", "dtype", "use_cache", "quantization_config", "auto_map"}
_TOKENS = 512


@dataclass(frozen=True)
class CopyMeasurements:
    copy: Checkpoint
    layout: Layout | None
    distances: list[Distance]
    block_scores: dict[str, float] | None
    """For a calibrated copy: each block's error, as a multiple of that of rounding to nearest."""
    config_differences: dict[str, tuple[object, object]]
    """The copy's value and the original's."""
    update: UpdateInWeights | Share | None = None
    """Where an adapter should be merged into it."""


def measure_copy_in_case(files: CaseFiles, plan: ReferencePlan) -> CopyMeasurements | None:
    """Return None unless the engine's model is a copy of what the reference has."""
    sources, copy, original = files.sources, files.engine_model, plan.original
    adapter = None if sources.adapters else sources.reference_adapter
    is_copy = adapter is not None or sources.original.fingerprint != sources.model.fingerprint
    is_in_memory = not copy.weight_files and not copy.gguf
    if not is_copy or is_in_memory or copy.unknown_quantisation or files.reference_has_adapter_merged:
        return None
    weights = FileWeights(copy) if copy.declared else plan.fp32.engine_weights
    with computing():
        if copy.gguf or plan.bases_differ:  # GGUF is inspected apart.
            measured = CopyMeasurements(copy, original.layout, [], None, {})
        else:
            measured = _measure(copy, weights, original, files.tokenizer)
        if not adapter or not isinstance(original.weights, MergedWeights):
            return measured
        base = original.weights.unmerged
        if measured.block_scores is not None:
            texts = _texts(original, files.tokenizer)
            return replace(measured, update=update_in_outputs(weights, original, base, texts))
        return replace(measured, update=update_in_weights(weights, original, base, adapter.source))


def measure_copy(copy: Checkpoint, original: Checkpoint) -> CopyMeasurements:
    spec = ReferenceSpec(original, FileWeights(original), FileWeights(original), "bfloat16", "")
    with computing():
        return _measure(copy, FileWeights(copy), spec, ReferenceTokenizer(original, None, False))


def _measure(
    copy: Checkpoint, weights: Weights, original: ReferenceSpec, tokenizer: ReferenceTokenizer
) -> CopyMeasurements:
    by_tensor = list(distances(weights, original.weights, original.model))
    scores = None
    if _is_calibrated(copy, by_tensor, original.layout):
        scores = block_scores(original, weights, _texts(original, tokenizer))
    differences = _config_differences(copy, original) if by_tensor else {}
    return CopyMeasurements(copy, original.layout, by_tensor, scores, differences)


def _texts(original: ReferenceSpec, tokenizer: ReferenceTokenizer) -> list[list[int]]:
    return sample_texts([], tokenizer.encode, _TOKENS, original.model.context)


def _is_calibrated(copy: Checkpoint, by_tensor: list[Distance], layout: Layout | None) -> bool:
    """Return whether to compare by block. Damage to a few tensors is named better by tensor."""
    if not copy.declared or layout is None:
        return False
    moved = {layout.layer_of(distance.tensor) for distance in by_tensor if distance.is_moved} - {None}
    return 2 * len(moved) > layout.depth and not any(distance.problem for distance in by_tensor)


def _config_differences(model: Checkpoint, spec: ReferenceSpec) -> dict[str, tuple[object, object]]:
    of_copy, of_original = (load_config(side, spec.trust_remote_code) for side in (model, spec.model))
    if spec.is_merged:  # An adapter may add tokens to its base, and make the head differ from the embedding.
        text_of_copy, text_of_original = of_copy.get_text_config(), of_original.get_text_config()
        text_of_original.vocab_size = spec.vocab_size
        for merged, base in ((of_copy, of_original), (text_of_copy, text_of_original)):
            if not getattr(merged, "tie_word_embeddings", True):
                base.tie_word_embeddings = False
    copy, original = of_copy.to_dict(), of_original.to_dict()
    shared = sorted((copy.keys() & original.keys()) - _NOT_ARITHMETIC)
    return {name: (copy[name], original[name]) for name in shared if copy[name] != original[name]}
