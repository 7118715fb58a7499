"""All that is wrong in a case, by module and by request. An excuse is held against these, one by one."""

from collections.abc import Iterable

from llm_parity.records.base import Record, stored_only_if_set
from llm_parity.records.finding import Finding, listing

OUTPUT_CHECKS = ("layer-logits", "pooling", "logits", "tokens", "gibberish")
"""In the order in which an error passes through them."""
_OF_THEIR_OWN = ("token-not-greedy", "logprobs-missing")
"""Wrong logits do not cause these."""
NOT_COMPARED = "not-compared"


class Symptom(Record):
    """Findings are cut short for a reader, and symptoms are not."""

    check: str
    code: str
    where: str | None = stored_only_if_set(None)
    module: str | None = stored_only_if_set(None)
    """The block that `where` belongs to, if it is a part of the model."""
    requests: tuple[int, ...] = stored_only_if_set(())
    """Empty where it is not tied to any, as with a wrong weight."""
    message: str = stored_only_if_set("")
    """Empty for wrong numbers."""
    is_cause: bool = stored_only_if_set(False)

    @property
    def is_of_outputs(self) -> bool:
        return self.check in OUTPUT_CHECKS and self.code != NOT_COMPARED and not self.is_cause

    @property
    def title(self) -> str:
        where = f" at {self.where}" if self.where else ""
        plural = "s" if len(self.requests) > 1 else ""
        requests = f" in request{plural} {listing(self.requests, 8)}" if self.requests else ""
        return f"{self.check} not compared{requests}" if self.code == NOT_COMPARED else f"{self.code}{where}{requests}"

    def without(self, requests: Iterable[int]) -> "Symptom | None":
        """Return what is left of it in the other requests."""
        left = sorted(set(self.requests).difference(requests))
        return self.but(requests=tuple(left)) if left else None


def symptom_of(finding: Finding, requests: Iterable[int] = ()) -> Symptom:
    return Symptom(
        check=finding.check,
        code=finding.code,
        where=finding.where or finding.ending,
        requests=tuple(requests),
        message=finding.message,
        is_cause=finding.is_cause,
    )


def in_requests(check: str, code: str, requests: Iterable[int], where: str | None = None) -> Symptom:
    return Symptom(check=check, code=code, where=where, requests=tuple(sorted(set(requests))))


def not_caused_by(excused: list[Symptom], others: Iterable[Symptom]) -> list[Symptom]:
    """Return what is left of `others` once the wrong outputs that follow from `excused` are taken away."""
    left = []
    for symptom in others:
        causes = [cause for cause in excused if _may_follow(symptom, cause)]
        if not causes:
            left.append(symptom)
        elif symptom.requests and all(cause.requests for cause in causes):
            left += filter(None, [symptom.without(request for cause in causes for request in cause.requests)])
    return left


def _may_follow(symptom: Symptom, cause: Symptom) -> bool:
    if not symptom.is_of_outputs or symptom.code in _OF_THEIR_OWN or cause.code == NOT_COMPARED:
        return False
    if cause.is_of_outputs:
        is_later = OUTPUT_CHECKS.index(cause.check) < OUTPUT_CHECKS.index(symptom.check)
        return is_later and cause.code != "logprobs-missing"
    return cause.module is not None or (cause.is_cause and cause.check in OUTPUT_CHECKS)


def with_causes(symptoms: list[Symptom], causes: list[Symptom]) -> list[Symptom]:
    """Let each cause stand in place of the wrong numbers in its requests, all of which it was seen to explain."""
    explained = {request for cause in causes for request in cause.requests}
    is_ignored = any(cause.code == "adapter-ignored" and cause.requests for cause in causes)
    kept: list[Symptom] = []
    for symptom in symptoms:
        is_numeric = symptom.check in ("layers", *OUTPUT_CHECKS) and symptom.code not in _OF_THEIR_OWN
        if is_numeric and symptom.requests:
            kept += filter(None, [symptom.without(explained)])
        elif not (is_ignored and (symptom.where or "").endswith(".lora")):
            kept.append(symptom)
    return [*causes, *kept]
