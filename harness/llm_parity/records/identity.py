"""When two results are of the same case, and when a result is stale. Merging, resuming and the history all ask here."""

from dataclasses import dataclass

from llm_parity.records.case import Case
from llm_parity.records.report import CaseResult, EngineIdentity, Provenance
from llm_parity.records.workload import Workload
from llm_parity.system import cache, secrets


@dataclass(frozen=True)
class CaseKey:
    """Each part but the id is a digest, and empty where it is not known.

    The engine's code and the checkpoint's content are left out: those are what is tested from one run to the next.
    """

    id: str
    settings: str
    requests: str
    sources: str
    files: str

    def difference_from(self, other: "CaseKey") -> str | None:
        """Return None for the same case.

        A checkpoint is the same where it lies in the same place, or has the same files.
        """

        def differs(part: str) -> bool:
            mine, theirs = getattr(self, part), getattr(other, part)
            return bool(mine and theirs and mine != theirs)

        if self.id != other.id:
            return "another id"
        if differs("sources") and not (self.files and self.files == other.files):
            return "another checkpoint"
        if differs("settings"):
            return "other settings"
        return "other requests" if differs("requests") else None


def settings_digest(case: Case) -> str:
    """Digest the settings of a case that still has the values which a report withholds."""
    return cache.digest(
        secrets.redact(case.engine_args),
        secrets.comparable_variables(case.engine_env),
        case.launch and secrets.redact_command(case.launch),
        case.served_model,
        case.reference_format,
    )


def _requests_digest(workload: Workload) -> str:
    """Digest the requests.

    Later turns are left out: they hold the engine's replies, which may change from one run to the next.
    """
    return cache.digest(workload.but(requests=tuple(r for r in workload.requests if not r.schedule.turn)).model_dump())


def key_of(result: CaseResult) -> CaseKey:
    case = result.case
    file_hashes = [checkpoint.files for checkpoint in result.checkpoints if checkpoint.role != "derived"]
    return CaseKey(
        result.id,
        result.settings,
        _requests_digest(result.workload) if result.workload else "",
        cache.digest(case.model, case.revision, case.adapters, case.base, case.reference),
        cache.digest(file_hashes) if file_hashes else "",
    )


def files_that_differ(then: dict[str, str], now: dict[str, str]) -> list[str]:
    return sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name))


def why_stale(result: CaseResult, checkpoints: tuple[Provenance, ...], engine: EngineIdentity) -> str | None:
    """Return None where the same files would run on the same code."""
    recorded = [
        (checkpoint.role, checkpoint.files) for checkpoint in result.checkpoints if checkpoint.role != "derived"
    ]
    if recorded != [(checkpoint.role, checkpoint.files) for checkpoint in checkpoints]:
        return "its checkpoint has changed"
    if engine.code is None:
        return "its engine does not show whether it has changed"
    return (
        None if (engine.code, engine.commit) == (result.engine.code, result.engine.commit) else "its engine has changed"
    )
