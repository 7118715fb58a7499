"""The known-faults file. A failure is expected only where it fails just as recorded."""

import glob
import math
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Self

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import Field, field_validator, model_validator

from llm_parity.errors import did_you_mean
from llm_parity.records.case import DEFAULT_ENGINE
from llm_parity.records.codes import EVERY_CODE
from llm_parity.records.finding import FAILURES, Finding, listing, warning
from llm_parity.records.report import CaseResult
from llm_parity.records.settings_file import Table, Texts, mistake, one_of, read
from llm_parity.records.symptoms import Symptom, not_caused_by

_VERSION = 1
_REQUESTS = re.compile(r"\*|\d+(-\d*)?(,\d+(-\d*)?)*")
NOW_PASSES, KNOWN_BUG = "known-fault-passes", "known-bug"


class KnownFault(Table):
    report: str = ""
    summary: str = ""
    engine: str = DEFAULT_ENGINE
    versions: str
    fixed_in: str = ""
    device: Annotated[str, one_of("device", ("cpu", "cuda", "xpu", "tpu"))] | None = None
    cases: Texts
    verdict: Annotated[str, one_of("verdict", (*FAILURES, "unsupported"))]
    code: str | None = None
    first_fault: str | None = None
    message: str | None = None
    modules: Texts | None = None
    requests: str | None = None

    @field_validator("device", mode="before")
    @classmethod
    def _any_device_if_empty(cls, device: object) -> object:
        return device or None

    @field_validator("versions")
    @classmethod
    def _require_range(cls, versions: str) -> str:
        try:
            SpecifierSet("" if versions == "*" else versions)
        except InvalidSpecifier:
            raise mistake("versions must be a range such as '>=0.27.1,<0.33', or '*'.", versions) from None
        return versions

    @field_validator("requests")
    @classmethod
    def _require_numbers(cls, requests: str) -> str:
        if not _REQUESTS.fullmatch(requests := requests.replace(" ", "")):
            raise mistake("requests must be numbers and ranges, such as '0,4-7' or '4-', or '*'.", "requests")
        return requests

    @model_validator(mode="after")
    def _require_description(self) -> Self:
        if not self.title:
            raise mistake("give its report. Where there is none, say what it is with summary.")
        if not self.model_fields_set & {"code", "first_fault", "message"}:
            raise mistake("say how it fails, with code, first_fault or message.")
        return self

    @property
    def title(self) -> str:
        return self.report or self.summary

    def concerns(self, result: CaseResult) -> bool:
        named = any(fnmatchcase(result.id.lower(), pattern.lower()) for pattern in self.cases)
        return named and self.engine.lower() == result.engine.name and self.device in (None, result.engine.device)

    def has_version(self, result: CaseResult) -> bool:
        if self.versions == "*":
            return True
        return SpecifierSet(self.versions).contains(result.engine.version, prereleases=True)

    def shows_in(self, result: CaseResult) -> bool:
        modules = [result.first_fault, *(symptom.module for symptom in result.symptoms)]
        has_place = self.first_fault is None or any(fnmatchcase(name or "", self.first_fault) for name in modules)
        return result.verdict == self.verdict and has_place and any(map(self._names, result.errors))

    def _names(self, error: Finding | Symptom) -> bool:
        return self.code in (None, error.code) and (self.message or "") in error.message

    def explained(self, result: CaseResult) -> list[Symptom]:
        """Return the symptoms, or the parts of them, that are this very fault."""
        errors = list(filter(self._names, result.errors))
        if self.code or self.message:
            # Words that a wrong block's error shares with a later one do not make the later one the fault.
            errors = [error for error in errors if error.check == errors[0].check]
        worded = [
            s for s in result.symptoms if s.message and self._names(s) and (self.code or self.message or s.is_cause)
        ]
        symptoms = [*worded, *self._in_modules(result, errors), *self._in_outputs(result, errors)]
        return [part for symptom in symptoms if (part := self._in_own_requests(symptom))]

    def _in_modules(self, result: CaseResult, errors: list[Finding]) -> list[Symptom]:
        located = [symptom for symptom in result.symptoms if symptom.module]
        places = {error.where for error in errors}
        first = next((symptom.module for symptom in located if symptom.where in places), None)
        patterns = self.modules or filter(None, [self.first_fault or (first and glob.escape(first))])
        named = {s.module for pattern in patterns for s in located if fnmatchcase(s.module or "", pattern)}
        # A wrong tensor makes its block wrong, whatever code that gets.
        kinds = {(error.check, error.code) for error in errors}
        is_of_tensors = any(check in ("weights", "checkpoint") for check, _ in kinds)
        return [
            symptom
            for symptom in located
            if symptom.module in named
            and (
                (symptom.check, symptom.code) in kinds
                or (is_of_tensors and (symptom.check == "layers" or symptom.where in places))
            )
        ]

    def _in_outputs(self, result: CaseResult, errors: list[Finding]) -> list[Symptom]:
        """Return the symptoms in the outputs that it explains.

        Unless it names its requests, a fault that no module shows is taken to lie in one batch.
        """
        if not (self.code or self.message) or errors[0].is_cause or result.workload is None:
            return []
        symptoms = [
            symptom for symptom in result.symptoms if symptom.is_of_outputs and symptom.check == errors[0].check
        ]
        if self.requests or not any(symptom.requests for symptom in symptoms):
            return symptoms
        requests = result.workload.requests
        batch = min(requests[number].schedule.batch for symptom in symptoms for number in symptom.requests)
        others = [number for number, request in enumerate(requests) if request.schedule.batch != batch]
        return [part for symptom in symptoms if (part := symptom.without(others) if symptom.requests else symptom)]

    def _in_own_requests(self, symptom: Symptom) -> Symptom | None:
        if self.requests in (None, "*") or not symptom.requests:
            return symptom
        ends = [span.partition("-") for span in (self.requests or "").split(",")]
        spans = [range(int(first), int(last or (2**31 if dash else first)) + 1) for first, dash, last in ends]
        return symptom.without(number for number in symptom.requests if not any(number in span for span in spans))


class _File(Table):
    version: int = _VERSION
    fault: list[KnownFault] = Field(default_factory=list)


def load(path: Path) -> list[KnownFault]:
    return read(path, _File, _VERSION).fault


def doubts(faults: list[KnownFault]) -> list[str]:
    """Return warnings on entries that can never match. A file of an earlier release must still open."""
    unknown = [fault for fault in faults if fault.code and fault.code not in EVERY_CODE]
    return [
        f"The known fault {fault.title!r} can never match: no finding has the code {fault.code!r}."
        + did_you_mean(fault.code or "", EVERY_CODE)
        for fault in unknown
    ]


def apply(faults: list[KnownFault], result: CaseResult) -> CaseResult:
    listed = [fault for fault in faults if fault.concerns(result) and fault.has_version(result)]
    if not listed:
        return result
    shown = [fault for fault in listed if fault.shows_in(result)]
    left = _unexplained(result, [symptom for fault in shown for symptom in fault.explained(result)])
    if shown and result.symptoms and not left:
        return result.but(known_fault=shown[0].title)
    title = (shown or listed)[0].title
    if result.verdict == "pass":
        note = warning("known-faults", NOW_PASSES, f"The known fault {title!r} no longer shows. Narrow its versions.")
    elif shown:
        text = (
            f"The known fault {title!r} does not explain: {listing(symptom.title for symptom in left)}. "
            "If that is the same fault, add it to the entry's modules or requests."
        )
        note = warning("known-faults", "known-fault-differs", text)
    else:
        note = warning("known-faults", "known-fault-differs", f"This is another failure than the known {title!r}.")
    return result.but(findings=(*result.findings, note))


def _unexplained(result: CaseResult, explained: list[Symptom]) -> list[Symptom]:
    left = []
    for symptom in result.symptoms:
        parts = [part for part in explained if part.but(requests=symptom.requests) == symptom]
        rest = symptom.without(number for part in parts for number in part.requests) if parts else symptom
        left += [rest] if rest else []
    # A new bug first: the known one leaves symptoms too, in the requests that the two share.
    return sorted(not_caused_by(explained, left), key=lambda s: (s.is_of_outputs, -len(s.requests) or -math.inf))
