"""Is a converted, merged or quantised model a true copy of its original?"""

from collections import defaultdict
from statistics import median

from llm_parity.checkpoints.inspection.codes import abridged, file_finding
from llm_parity.checkpoints.inspection.conversion import Distance
from llm_parity.checkpoints.layout import Layout, in_any_layer
from llm_parity.checks.limits import CALIBRATED_BLOCK, CALIBRATED_USUAL, STANDS_OUT, is_within
from llm_parity.checks.merges import check_merge
from llm_parity.measure.copies import CopyMeasurements
from llm_parity.records.coverage import Gap
from llm_parity.records.finding import Finding, listing


def check_copy(measured: CopyMeasurements) -> tuple[list[Finding], list[Gap]]:
    merge = check_merge(measured.copy, measured.update) if measured.update else None
    if isinstance(merge, Finding):  # It explains why the tensors differ.
        return [merge], []
    layout = measured.layout
    unexplained = [distance for distance in measured.distances if not distance.is_explained]
    if layout and measured.block_scores is not None:
        # Calibration explains a moved tensor only where the blocks' comparison runs it.
        findings = [distance.finding() for distance in unexplained if layout.is_in_tower(distance.tensor)]
        findings += _by_block(measured.block_scores, measured.distances, layout)
    else:
        findings = [distance.finding() for distance in unexplained]
    return [*abridged(findings), *_config_differs(measured.config_differences)], [merge] if merge else []


def _by_block(scores: dict[str, float], distances: list[Distance], layout: Layout) -> list[Finding]:
    alike: dict[str, list[Distance]] = defaultdict(list)
    for distance in distances:
        alike[in_any_layer(distance.tensor)].append(distance)

    def stands_out(distance: Distance) -> bool:
        """Return whether it is far off for its kind.

        Calibration may have moved a tensor further than damage did, so the largest distance proves nothing.
        """
        usual = median([other.value for other in alike[in_any_layer(distance.tensor)] if other is not distance] or [0])
        return not is_within(distance.value, STANDS_OUT * max(usual, distance.limit))

    def suspects_in(block: str) -> list[str]:
        other_blocks = {*layout.main_blocks, layout.embedding} - {block}
        return [
            distance.tensor
            for distance in distances
            if layout.layer_of(distance.tensor) == layout.layer_of(block) and not layout.is_in_tower(distance.tensor)
            if layout.block_of(distance.tensor) not in other_blocks and stands_out(distance)
        ]

    def limit_of(block: str) -> float:
        """Return the block's limit.

        Calibration lowers the error of rounding. It does not explain a block that is worse in most layers.
        """
        same = [score for name, score in scores.items() if in_any_layer(name) == in_any_layer(block)]
        return CALIBRATED_BLOCK if len(same) < 2 or is_within(median(same), CALIBRATED_USUAL) else CALIBRATED_USUAL

    findings = []
    for block, score in scores.items():
        if not is_within(score, limit := limit_of(block)):
            text = (
                f"{block} computes something else than the original's: its error is {score:.1f} times that of rounding "
                f"to nearest (limit {limit:g}). "
            )
            if suspects := suspects_in(block):
                text += f"Unusually far off: {listing(suspects)}. "
            where = suspects[0] if len(suspects) == 1 else block
            findings.append(file_finding("conversion-tensor", f"{text}Quantise it again.", where))
    moved = sum(distance.is_moved for distance in distances)
    text = (
        f"{moved} tensors are not simply the original's, rounded, as is usual after "
        f"calibration. So blocks were compared: the worst has {max(scores.values()):.1f} times the error of rounding."
    )
    return findings or [file_finding("weights-moved", text)]


def _config_differs(differences: dict[str, tuple[object, object]]) -> list[Finding]:
    if not differences:
        return []
    shown = listing(f"{name} is {copy!r}, not {original!r}" for name, (copy, original) in differences.items())
    return [
        file_finding(
            "config-differs", f"The copy's config.json is not the original's: {shown}.", next(iter(differences))
        )
    ]
