"""Pooling: the engine's vectors or scores, against the reference's and against other ways of making them."""

from collections import defaultdict
from itertools import combinations

import numpy as np
import torch

from llm_parity.checks.limits import Limits, is_within
from llm_parity.checks.result import CheckResult, times
from llm_parity.measure.pooling import PooledText, PoolingMeasurements, Runs
from llm_parity.records.finding import Finding, error, info, listing, warning
from llm_parity.records.measurements import NOT_FINITE
from llm_parity.records.pooling import POOLING, Task
from llm_parity.records.symptoms import symptom_of
from llm_parity.records.workload import Workload
from llm_parity.reference.pooling import NORMALISES, Claims

Outputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""The engine's, the FP32 reference's and the same-dtype reference's."""


def check_pooling(
    measured: PoolingMeasurements, workload: Workload, task: Task, is_server: bool, limits: Limits
) -> CheckResult:
    texts, notes = measured.texts, []
    own = _Scores(measured, [text.fed or text.free for text in texts], (), limits)
    claims = _followed(measured, limits) if own.wrong else ()
    if claims and not measured.is_pooling_stated:
        text = f"The checkpoint does not say how to pool, so the engine was taken at its word: it {_joined(claims)}."
        notes.append(warning(POOLING, "differs-by-design", text))
    elif claims == (NORMALISES,) and is_server:
        text = f"The server {NORMALISES}. OpenAI's API gives unit vectors, which changes dot products and no cosine."
        notes.append(warning(POOLING, "differs-by-design", text))
    accepted = claims if notes else ()
    own = _Scores(measured, [text.fed or text.free for text in texts], accepted, limits)
    whole = _Scores(measured, [text.free for text in texts], accepted, limits)
    faults: list[tuple[Finding, list[int]]] = []
    if claims and not accepted:
        text = f"The engine {_joined(claims)}. Computed that way, the reference gives the engine's output."
        faults.append((error(POOLING, "pooling-misread", text, POOLING).but(is_cause=True), own.wrong))
    elif own.wrong and _are_the_padded(own.wrong, texts, workload):
        text = (
            "The engine's output depends on the longer texts in the batch, as where pooling takes in the padding: "
            f"requests {listing(own.wrong)} are wrong, and each text is right alone or as the longest."
        )
        where = POOLING if all(text.fed for text in texts) else None
        faults.append((error(POOLING, "pooling-padding", text, where).but(is_cause=bool(where)), own.wrong))
    elif wrong := [at for at in own.wrong if texts[at].fed]:
        text = f"On the engine's own hidden states, its output's error is {own.summary}."
        faults.append((error(POOLING, "pooling-error", text, POOLING), wrong))
    elif whole.wrong:
        faults.append((error(POOLING, "pooling-error", f"The outputs' error is {whole.summary}."), whole.wrong))
    figures, metrics = _figures(whole.outputs, texts, task)
    findings = [*(finding for finding, _ in faults), *notes, info(POOLING, "pooling-figures", figures)]
    symptoms = [symptom_of(finding, requests).but(module=finding.where) for finding, requests in faults]
    return CheckResult(POOLING, findings, metrics | {"pooling_score": whole.mean}, symptoms=symptoms)


def _joined(claims: Claims) -> str:
    return "; and it ".join(claims)


class _Scores:
    """Each text's error as a multiple of the floor. One score is a single draw, so no floor is below the usual one."""

    def __init__(self, measured: PoolingMeasurements, runs: list[Runs], claims: Claims, limits: Limits) -> None:
        self.outputs: list[Outputs] = []
        for text, (fp32, rounded) in zip(measured.texts, runs, strict=True):
            engine = torch.tensor(text.engine.values, dtype=torch.float64)
            sides = (fp32.otherwise[claims], rounded.otherwise[claims]) if claims else (fp32.output, rounded.output)
            self.outputs.append((engine, *sides))
        errors = np.array([_distance(engine, fp32) for engine, fp32, _ in self.outputs])
        floors = np.array([measured.spread * float((rounded - fp32).norm()) for _, fp32, rounded in self.outputs])
        least = measured.numbers.unit * np.array([float(fp32.norm()) for _, fp32, _ in self.outputs])
        usual = float(np.sqrt(np.mean(floors**2)))
        self.each = np.nan_to_num(errors / np.maximum(np.maximum(floors, least), max(usual, 1e-30)), nan=NOT_FINITE)
        self.mean, self._limit = float(self.each.mean()), limits.logprob_for(len(errors))
        most = limits.for_groups(len(errors)).position
        self.wrong = [at for at, score in enumerate(self.each) if not is_within(score, most)]
        self.summary = f"up to {times(float(self.each.max()), most)}, in requests {listing(self.wrong)}"
        if not self.wrong and not is_within(self.mean, self._limit):
            self.wrong, self.summary = list(range(len(errors))), times(self.mean, self._limit)


def _distance(engine: torch.Tensor, fp32: torch.Tensor) -> float:
    return (
        float((engine - fp32).norm().nan_to_num(NOT_FINITE, NOT_FINITE)) if engine.shape == fp32.shape else NOT_FINITE
    )


def _followed(measured: PoolingMeasurements, limits: Limits) -> Claims:
    """Return the fewest claims under which every output is right."""
    runs = [text.fed or text.free for text in measured.texts]
    shared = [
        claims for claims in runs[0][0].otherwise if all(claims in run.otherwise for pair in runs for run in pair)
    ]
    fitting = (claims for claims in shared if not _Scores(measured, runs, claims, limits).wrong)
    return min(fitting, key=len, default=())


def _are_the_padded(wrong: list[int], texts: list[PooledText], workload: Workload) -> bool:
    lengths = [len(text.free[0].token_ids) for text in texts]
    shorter = {at for batch in workload.batches() for at in batch if lengths[at] < max(lengths[i] for i in batch)}
    return set(wrong) <= shorter and 2 * len(wrong) > len(shorter)


def _figures(outputs: list[Outputs], texts: list[PooledText], task: Task) -> tuple[str, dict[str, float]]:
    if any(engine.shape != fp32.shape for engine, fp32, _ in outputs):
        return f"The engine gives {len(outputs[0][0])} values, and the reference {len(outputs[0][1])}.", {}
    engine, fp32, rounded = (torch.stack(side) for side in zip(*outputs, strict=True))
    if task == "embed":
        own, floor = (float(1 - torch.cosine_similarity(side, fp32, dim=1).min()) for side in (engine, rounded))
        figures, metrics = f"The lowest cosine to the reference is 1 − {own:.1e}", {"cosine_distance": own}
        figures += f"; rounding alone gives 1 − {floor:.1e}."
    else:
        own, floor = (float((side - fp32).abs().max()) for side in (engine, rounded))
        figures, metrics = f"Scores differ by up to {own:.2g}; rounding alone gives {floor:.2g}.", {"score_error": own}
    orders = [_orders(side, texts, task) for side in (engine, fp32, rounded)]
    changed, by_rounding = (int((orders[at] != orders[1]).sum()) for at in (0, 2))
    what = "texts get another label" if task == "classify" else "pairs of texts change places in a ranking"
    figures += f" {changed} of {len(orders[1])} {what}; by rounding alone, {by_rounding}."
    return figures, metrics | {"rank_changes": changed}


def _orders(values: torch.Tensor, texts: list[PooledText], task: Task) -> np.ndarray:
    """Return each text's label, or for each pair of texts which ranks higher. An embedder's query is its first text."""
    if task == "classify":
        return values.argmax(1).numpy()
    scores = torch.cosine_similarity(values, values[:1], dim=1) if task == "embed" else values[:, 0]
    by_query: dict[str | None, dict[str, float]] = defaultdict(dict)
    for text, score in zip(texts, scores.tolist(), strict=True):
        if not text.request.is_too_long:
            by_query[text.request.query].setdefault(text.request.text, score)
    return np.array([first > second for own in by_query.values() for first, second in combinations(own.values(), 2)])
