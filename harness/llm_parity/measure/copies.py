"""Is a converted, merged or quantised model a true copy of its original?"""

from collections import defaultdict
from dataclasses import replace
from statistics import median

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.inspection.codes import abridged, found
from llm_parity.checkpoints.inspection.conversion import Distance, distances
from llm_parity.checkpoints.layout import Layout, in_any_layer
from llm_parity.checkpoints.skeleton import load_config
from llm_parity.checkpoints.weights import FileWeights, Weights
from llm_parity.checks.limits import CALIBRATED_BLOCK, CALIBRATED_USUAL, is_within
from llm_parity.errors import InputError, SetupError
from llm_parity.measure import merging
from llm_parity.measure.calibrated import block_scores
from llm_parity.measure.merging import Comparison
from llm_parity.measure.reference_plan import ReferencePlan
from llm_parity.records.finding import Finding, listing
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.models.merged import MergedWeights
from llm_parity.reference.models.reference import computing
from llm_parity.reference.spec import ReferenceSpec
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.workloads.passages import sample_texts

_NOT_ARITHMETIC = {"_name_or_path", "transformers_version", "dtype", "use_cache", "quantization_config", "auto_map"}
_TOKENS = 512
_STANDS_OUT = 2


def compare_in_case(files: CaseFiles, plan: ReferencePlan) -> Comparison:
    sources, copy, original = files.sources, files.engine_model, plan.original
    adapter = None if sources.adapters else sources.reference_adapter
    is_copy = adapter is not None or sources.original.fingerprint != sources.model.fingerprint
    is_in_memory = not copy.weight_files and not copy.gguf
    if not is_copy or is_in_memory or copy.unknown_quantisation or files.reference_has_adapter_merged:
        return Comparison()
    weights = FileWeights(copy) if copy.declared else plan.truth.engine_weights
    with computing():
        # GGUF is inspected apart.
        every = [] if copy.gguf or plan.bases_differ else list(distances(weights, original.weights, original.model))
        update = Comparison()
        if adapter and isinstance(original.weights, MergedWeights):
            base = original.weights.unmerged
            if _is_calibrated(copy, every, original):
                update = merging.in_outputs(copy, weights, original, base, _texts(original, files.tokenizer))
            else:
                update = merging.in_weights(copy, weights, original, base, adapter.source)
        if not every or update.findings:
            return update
        return replace(update, findings=_compare(copy, weights, every, original, files.tokenizer))


def against_original(path: str, base: str, revision: str | None, inspected: list[Finding]) -> list[Finding]:
    """For `parity inspect`. Adapters and GGUF files have been held against `base` already."""
    copy = find(path, revision, weights=False)
    if copy.gguf or copy.is_adapter or any(finding.code == "file-unreadable" for finding in inspected):
        return []
    if not copy.has_data or copy.unknown_quantisation:
        reason = "Its quantisation is not known" if copy.has_data else "Its weights were not downloaded"
        return [found("data-not-read", f"{reason}, so no tensor was compared with the original's.")]
    original = find(base)
    if original.gguf or original.is_adapter:
        raise InputError(f"--base {base} is no full model. Name the model that {path} was made from.")
    try:
        return _compare_files(copy, original)
    except SetupError as error:
        return [found("data-not-read", f"It was not compared with the original. {error}")]


def _compare_files(copy: Checkpoint, original: Checkpoint) -> list[Finding]:
    weights = FileWeights(original)
    spec = ReferenceSpec(original, weights, weights, "bfloat16", "")
    with computing():
        every = list(distances(FileWeights(copy), weights, original))
        return _compare(copy, FileWeights(copy), every, spec, ReferenceTokenizer(original, None, False))


def _compare(
    copy: Checkpoint, weights: Weights, every: list[Distance], original: ReferenceSpec, tokenizer: ReferenceTokenizer
) -> list[Finding]:
    if original.layout and _is_calibrated(copy, every, original):
        scores = block_scores(original, weights, _texts(original, tokenizer))
        findings = [*_untouched_by_calibration(every, original), *_by_block(scores, every, original.layout)]
    else:
        findings = [one.finding() for one in every if not one.is_explained]
    return [*abridged(findings), *_config_differences(copy, original)]


def _texts(original: ReferenceSpec, tokenizer: ReferenceTokenizer) -> list[list[int]]:
    return sample_texts([], tokenizer.encode, _TOKENS, original.model.context)


def _is_calibrated(copy: Checkpoint, every: list[Distance], original: ReferenceSpec) -> bool:
    """Whether to compare by block. Damage to a few tensors is named better by tensor."""
    if not copy.declared or original.layout is None:
        return False
    moved = {original.layout.layer_of(one.tensor) for one in every if one.is_moved} - {None}
    return 2 * len(moved) > original.layout.depth and not any(one.problem for one in every)


def _untouched_by_calibration(every: list[Distance], original: ReferenceSpec) -> list[Finding]:
    """Calibration explains a moved tensor only where the blocks' comparison runs it."""
    layout = original.layout
    return [one.finding() for one in every if layout and layout.is_in_tower(one.tensor) and not one.is_explained]


def _by_block(scores: dict[str, float], every: list[Distance], layout: Layout) -> list[Finding]:
    alike: dict[str, list[Distance]] = defaultdict(list)
    for one in every:
        alike[in_any_layer(one.tensor)].append(one)

    def stands_out(one: Distance) -> bool:
        """Calibration may have moved a tensor further than damage did, so the largest distance proves nothing."""
        usual = median([other.value for other in alike[in_any_layer(one.tensor)] if other is not one] or [0])
        return not is_within(one.value, _STANDS_OUT * max(usual, one.limit))

    def limit_of(block: str) -> float:
        """Calibration lowers the error of rounding. It does not explain a block that is worse in most layers."""
        same = [score for name, score in scores.items() if in_any_layer(name) == in_any_layer(block)]
        return CALIBRATED_BLOCK if len(same) < 2 or is_within(median(same), CALIBRATED_USUAL) else CALIBRATED_USUAL

    findings = []
    for block, score in scores.items():
        if not is_within(score, limit := limit_of(block)):
            layer = layout.layer_of(block)
            near = [one for one in every if layout.layer_of(one.tensor) == layer and not layout.is_in_tower(one.tensor)]
            others = {*layout.main_blocks, layout.embedding} - {block}
            odd = [one.tensor for one in near if layout.block_of(one.tensor) not in others and stands_out(one)]
            text = (
                f"{block} computes something else than the original's: its error is {score:.1f} times that of rounding "
                f"to nearest (limit {limit:g}). "
            )
            text += f"Unusually far off: {listing(odd)}. " if odd else ""
            findings.append(found("conversion-tensor", f"{text}Quantise it again.", odd[0] if len(odd) == 1 else block))
    text = (
        f"{sum(one.is_moved for one in every)} tensors are not simply the original's, rounded, as is usual after "
        f"calibration. So blocks were compared: the worst has {max(scores.values()):.1f} times the error of rounding."
    )
    return findings or [found("weights-moved", text)]


def _config_differences(model: Checkpoint, spec: ReferenceSpec) -> list[Finding]:
    copy, original = (load_config(one, spec.trust_remote_code).to_dict() for one in (model, spec.model))
    names = sorted(name for name in (copy.keys() & original.keys()) - _NOT_ARITHMETIC if copy[name] != original[name])
    if not names:
        return []
    shown = listing(f"{name} is {copy[name]!r}, not {original[name]!r}" for name in names)
    return [found("config-differs", f"The copy's config.json is not the original's: {shown}.", names[0])]
