"""Reads a result's findings, for assertions."""


def said(result, code, severity=None):
    """The messages of the findings with this code, joined."""
    chosen = [found for found in result.findings if found.code == code and severity in (None, found.severity)]
    assert chosen, f"no {severity or ''} finding {code} among {[(f.severity, f.code) for f in result.findings]}"
    return " ".join(found.message for found in chosen)
