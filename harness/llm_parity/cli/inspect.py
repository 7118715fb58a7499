"""`parity inspect`."""

from typing import Annotated

import typer

from llm_parity.cli import options as o


def inspect(
    path: Annotated[str, typer.Argument(help="A checkpoint or adapter: a folder or a hub id.", metavar="PATH")],
    base: Annotated[str | None, typer.Option(help="An adapter's base, or a copy's original.", metavar="MODEL")] = None,
    revision: o.Revision = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Say what will go wrong in serving, from the files alone. Exits 1 where a finding is an error."""
    import json

    from llm_parity.checkpoints import inspection
    from llm_parity.pipeline.inspect_text import text_findings
    from llm_parity.records.finding import errors_in
    from llm_parity.report import terminal

    findings = inspection.inspect(path, base, revision)
    findings += text_findings(path, base, revision, findings)
    if base:
        from llm_parity.pipeline.inspect_copy import copy_findings

        findings += copy_findings(path, base, revision, findings)
    errors = errors_in(findings)
    if as_json:
        print(json.dumps({"findings": [finding.model_dump() for finding in findings]}, indent=1))
    else:
        terminal.show_findings(findings)
        warnings = sum(finding.severity == "warning" for finding in findings)
        terminal.show(f"Errors: {len(errors)}. Warnings: {warnings}.", "bold")
    raise typer.Exit(1 if errors else 0)
