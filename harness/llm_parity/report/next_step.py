"""The `parity repair` command for some findings, as it can be run from here."""

import itertools
import shlex
from collections.abc import Iterable
from pathlib import Path

from llm_parity.checkpoints.find import short_name
from llm_parity.records.finding import Finding, by_importance
from llm_parity.system.files import safe_name


def repair_command(arguments: tuple[str, ...]) -> str:
    """Return the command. Its folder is a new one, and lies outside the checkpoint."""
    source = Path(arguments[0]).resolve()
    parent = source.parent if Path.cwd().is_relative_to(source) else Path()
    name = f"{safe_name(short_name(arguments[0])).lstrip('-')}-fixed"
    folders = (parent / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
    return shlex.join(
        ["parity", "repair", *arguments, "--out", str(next(folder for folder in folders if not folder.exists()))]
    )


def repair_for(findings: Iterable[Finding], trust_remote_code: bool = False) -> str | None:
    """Return None where the first cause among them is beyond repair."""
    of_files = [
        finding for finding in by_importance(findings) if finding.check == "checkpoint" and finding.severity != "info"
    ]
    causes = [finding for finding in of_files if finding.is_cause]
    mend = causes[0].mend if causes else next((finding.mend for finding in of_files if finding.mend), ())
    return repair_command((*mend, "--trust-remote-code") if trust_remote_code else mend) if mend else None
