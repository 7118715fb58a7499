"""Is a converted, merged or quantised model a true copy of its original?"""

from collections import defaultdict
from statistics import median

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.inspection.codes import abridged, found
from llm_parity.checkpoints.inspection.conversion import Distance, distances
from llm_parity.checkpoints.layout import Layout, in_any_layer
from llm_parity.checkpoints.skeleton import load_config
from llm_parity.checkpoints.weights import FileWeights, Weights
from llm_parity.checks.limits import CALIBRATED_BLOCK, is_within
from llm_parity.errors import InputError, SetupError
from llm_parity.records.finding import Finding, listing
from llm_parity.reference.comparing.calibrated import block_scores
from llm_parity.reference.models.reference import computing
from llm_parity.reference.spec import ReferenceSpec
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.runner.measure.reference_plan import ReferencePlan
from llm_parity.runner.planning.files import CaseFiles
from llm_parity.workloads.passages import sample_texts

_NOT_ARITHMETIC = {"_name_or_path", "transformers_version", "dtype", "use_cache", "quantization_config", "auto_map"}
_TOKENS = 512
_STANDS_OUT = 2


def compare_in_case(files: CaseFiles, plan: ReferencePlan) -> list[Finding]:
    sources, copy = files.sources, files.engine_model
    merged = sources.reference_adapter is not None and not sources.adapters
    is_copy = merged or sources.original.fingerprint != sources.model.fingerprint
    is_copy = is_copy and bool(copy.weight_files)  # GGUF is inspected apart, and a model in memory is no copy.
    if not is_copy or copy.unknown_quantisation or files.reference_has_adapter_merged or plan.bases_differ:
        return []
    weights = FileWeights(copy) if copy.declared else plan.truth.engine_weights
    if merged and sources.reference_adapter and _is_only_the_base(weights, plan.original):
        text = (
            f"Nothing was merged: {copy.source} has the weights of the base, {sources.original.source}, and none of "
            "the adapter's changes. Merge the adapter again."
        )
        again = (sources.reference_adapter.source, "--merge", "--base", sources.original.source)
        return [found("nothing-merged", text).but(mend=again)]
    return _compare(copy, weights, plan.original, files.tokenizer)


def _is_only_the_base(copy: Weights, merged: ReferenceSpec) -> bool:
    """The copy is the base as far as its type shows, and the adapter would have changed what it shows."""
    base = FileWeights(merged.model)
    with computing():
        if any(one.is_moved or not one.is_explained for one in distances(copy, base, merged.model)):
            return False
        for name in merged.model.expected:
            own, before, after = copy.get(name), base.get(name), merged.weights.get(name)
            if own is None or before is None or after is None or own.shape != after.shape:
                return own is not None and after is not None and own.shape != after.shape
            if not before.float().equal(after.float()) and not after.to(own.dtype).equal(before.to(own.dtype)):
                return bool((own.float() - before).norm() < (own.float() - after).norm())
    return False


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
    return _compare(copy, FileWeights(copy), spec, ReferenceTokenizer(original, None, False))


def _compare(
    copy: Checkpoint, weights: Weights, original: ReferenceSpec, tokenizer: ReferenceTokenizer
) -> list[Finding]:
    with computing():
        every, layout = list(distances(weights, original.weights, original.model)), original.layout
        if layout and copy.declared and _is_calibrated(every, layout):
            texts = sample_texts([], tokenizer.encode, _TOKENS, original.model.context)
            findings = _by_block(block_scores(original, weights, texts), every, layout)
        else:
            findings = [one.finding() for one in every if not one.is_explained]
    return [*abridged(findings), *_config_differences(copy, original)]


def _is_calibrated(every: list[Distance], layout: Layout) -> bool:
    """Calibration moves weights in every layer. Damage to a few tensors does not."""
    moved = {layout.layer_of(one.tensor) for one in every if one.is_moved} - {None}
    return 2 * len(moved) > layout.depth and not any(one.problem for one in every)


def _by_block(scores: dict[str, float], every: list[Distance], layout: Layout) -> list[Finding]:
    alike: dict[str, list[Distance]] = defaultdict(list)
    for one in every:
        alike[in_any_layer(one.tensor)].append(one)

    def stands_out(one: Distance) -> bool:
        """Calibration may have moved a tensor further than damage did, so the largest distance proves nothing."""
        usual = median([other.value for other in alike[in_any_layer(one.tensor)] if other is not one] or [0])
        return not is_within(one.value, _STANDS_OUT * max(usual, one.limit))

    findings = []
    for block, score in scores.items():
        if not is_within(score, CALIBRATED_BLOCK):
            layer = layout.layer_of(block)
            near = [one for one in every if layout.layer_of(one.tensor) == layer and not layout.is_in_tower(one.tensor)]
            others = {*layout.main_blocks, layout.embedding} - {block}
            odd = [one.tensor for one in near if layout.block_of(one.tensor) not in others and stands_out(one)]
            text = (
                f"{block} computes something else than the original's: its error is {score:.1f} times that of rounding "
                f"to nearest (limit {CALIBRATED_BLOCK:g}). "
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
