"""The known-faults file. A failure is expected only where it fails just as recorded."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from llm_parity.errors import InputError, choose, did_you_mean
from llm_parity.records.codes import EVERY_CODE
from llm_parity.records.finding import FAILURES, warning
from llm_parity.records.report import CaseResult
from llm_parity.records.settings_file import TEXTS, Kinds, SettingsFile, as_list

_VERSION = 1
_KEYS: Kinds = {
    **dict.fromkeys(("report", "summary", "engine", "versions", "device", "verdict", "first_fault", "message"), str),
    "cases": TEXTS,
    "code": str,
}
NOW_PASSES = "known-fault-passes"


@dataclass(frozen=True)
class KnownFault:
    versions: str
    cases: list[str]
    verdict: str
    report: str = ""
    summary: str = ""
    engine: str = "vllm"
    device: str | None = None
    code: str | None = None
    first_fault: str | None = None
    message: str | None = None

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

    def explains(self, result: CaseResult) -> bool:
        same_place = self.first_fault is None or fnmatchcase(result.first_fault or "", self.first_fault)
        errors = [f for f in result.errors if self.code in (None, f.code) and (self.message or "") in f.message]
        # A numeric fault does not excuse wrong weights or wrong text, unless the record is about those.
        apart = {found.check for found in result.errors} & {"weights", "text", "checkpoint"}
        return (
            result.verdict == self.verdict
            and same_place
            and bool(errors)
            and (self.verdict != "diverged" or apart <= {found.check for found in errors})
        )


def load(path: Path) -> list[KnownFault]:
    file, faults = SettingsFile(path, _VERSION, {"fault": list}), []
    for place, table in file.tables("fault", _KEYS, required=("versions", "cases", "verdict")):
        try:
            verdict = choose("verdict", table["verdict"], (*FAILURES, "unsupported"))
            device = table.get("device") and choose("device", table["device"], ("cpu", "cuda", "xpu", "tpu"))
            SpecifierSet("" if table["versions"] == "*" else table["versions"])
        except InputError as error:
            file.refuse("", place, str(error))
        except InvalidSpecifier:
            file.refuse(table["versions"], place, "versions must be a range such as '>=0.27.1,<0.33', or '*'.")
        if not table.get("report") and not table.get("summary"):
            file.refuse("", place, "give its report. Where there is none, say what it is with summary.")
        if not table.keys() & {"code", "first_fault", "message"}:
            file.refuse("", place, "say how it fails, with code, first_fault or message.")
        faults.append(KnownFault(**{**table, "verdict": verdict, "device": device, "cases": as_list(table["cases"])}))
    return faults


def doubts(faults: list[KnownFault]) -> list[str]:
    """A file of an earlier release must still open, so these are warnings."""
    unknown = [fault for fault in faults if fault.code and fault.code not in EVERY_CODE]
    return [
        f"The known fault {fault.title!r} can never match: no finding has the code {fault.code!r}."
        + did_you_mean(fault.code or "", EVERY_CODE)
        for fault in unknown
    ]


def apply(faults: list[KnownFault], result: CaseResult) -> CaseResult:
    listed = [fault for fault in faults if fault.concerns(result) and fault.has_version(result)]
    if match := next((fault for fault in listed if fault.explains(result)), None):
        return result.but(known_fault=match.title)
    if not listed:
        return result
    title = listed[0].title
    if result.verdict == "pass":
        note = warning("known-faults", NOW_PASSES, f"The known fault {title!r} no longer shows. Narrow its versions.")
    else:
        note = warning("known-faults", "known-fault-differs", f"This is another failure than the known {title!r}.")
    return result.but(findings=(*result.findings, note))
