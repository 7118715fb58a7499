"""Is this the same fault?"""

from dataclasses import dataclass

from llm_parity.checkpoints.layout import is_within
from llm_parity.pipeline.planning.scope import Scope
from llm_parity.records.bisection import TrialOutcome
from llm_parity.records.finding import UNJUDGED
from llm_parity.records.report import CaseResult

_NUMERIC = ("tokens", "logits", "layer-logits", "layers", "weights", "gibberish", "images", "pooling")
_ENGINE = ("load-failed", "crashed", "unsupported")


def _how_it_ended(result: CaseResult) -> str:
    return next((finding.ending for finding in result.errors if finding.ending), "")


@dataclass(frozen=True)
class Fault:
    kind: str
    """An engine's verdict, `numeric`, `text`, `api` or `checkpoint`."""
    mark: str
    """The engine's exception, the first faulty module, or the finding's code."""
    needs_internals: bool = False
    is_of_compiled: bool = False
    where: str | None = None
    """In the API, the request or the parameter."""

    @classmethod
    def of(cls, result: CaseResult) -> "Fault":
        if result.verdict in _ENGINE:
            return cls(result.verdict, _how_it_ended(result))
        numeric = [finding for finding in result.errors if finding.check in _NUMERIC]
        if not numeric:
            first = next((finding for finding in result.errors if finding.check == "text"), result.errors[0])
            return cls(first.check, first.code, where=first.where if first.check == "api" else None)
        replayed = any(
            finding.where == result.first_fault and finding.code != "rotary-error"
            for finding in numeric
            if finding.check in ("layers", "images", "pooling")
        )
        return cls(
            "numeric", result.first_fault or "", bool(result.first_fault) and not replayed, bool(result.engine.compiled)
        )

    @property
    def shows_in_replay(self) -> bool:
        return self.kind == "numeric" and bool(self.mark) and not self.needs_internals

    @property
    def scope(self) -> Scope:
        """Only the checks that can show it."""
        text, numeric = self.kind in ("text", "crashed"), self.kind == "numeric"
        api = self.kind in ("api", "crashed")
        return Scope(text=text, layers=numeric, weights=self.needs_internals, api=api, path=False, explain=False)

    def outcome(self, result: CaseResult) -> TrialOutcome:
        if self._is_in(result):
            return "hit"
        # An engine that does not get as far as the fault says nothing about it.
        stops_sooner = result.verdict == "load-failed" or (result.verdict == "crashed" and self.kind not in _ENGINE)
        if result.verdict in UNJUDGED or stops_sooner:
            return "skipped"
        # A fault that only a look inside can show is not shown to be gone where there was no such look.
        blind = self.kind == "numeric" and self.mark and result.checks.get("layers") == "not-run"
        if result.verdict == "pass":
            return "skipped" if blind else "clean"
        return "other"

    def _is_in(self, result: CaseResult) -> bool:
        if self.kind in _ENGINE:
            return result.verdict == self.kind and _how_it_ended(result) == self.mark
        if self.kind != "numeric":
            alike = [finding for finding in result.errors if (finding.check, finding.code) == (self.kind, self.mark)]
            return any(self.where in (None, finding.where) for finding in alike)
        if not any(finding.check in _NUMERIC for finding in result.errors):
            return False
        # A compiled engine shows a fault by its layer, or by one next to that.
        if self.mark and result.checks.get("layers") != "not-run" and not result.engine.compiled:
            return (
                is_within(result.first_fault or "", self.mark)
                if self.is_of_compiled
                else result.first_fault == self.mark
            )
        return True
