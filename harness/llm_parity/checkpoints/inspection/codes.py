"""Every finding that inspecting can give. The codes are stable."""

from collections.abc import Iterable
from dataclasses import dataclass

from llm_parity.records.finding import Finding, Severity


@dataclass(frozen=True)
class Code:
    severity: Severity
    decisive: bool = False
    """The served model is wrong whatever the engine does. Other errors are risks, which a real run can clear."""
    repairable: bool = False
    unloadable: bool = False
    """A side that fails to load it is not to blame."""


CODES = {
    "file-unreadable": Code("error", decisive=True),
    "config-encoding": Code("error", repairable=True),
    "config-architecture": Code("error"),
    "layout-unknown": Code("info"),
    "data-not-read": Code("info"),
    "keys-renamed": Code("error", decisive=True, repairable=True, unloadable=True),
    "peft-state": Code("error", decisive=True, repairable=True, unloadable=True),
    "shards-not-gathered": Code("error", decisive=True, unloadable=True),
    "nothing-merged": Code("error", decisive=True),
    "update-lost": Code("error", decisive=True),
    "tensor-missing": Code("error", decisive=True),
    "tensor-unexpected": Code("error"),
    "tensor-duplicated": Code("error"),
    "tensor-shape": Code("error", decisive=True),
    "tensor-not-finite": Code("error", decisive=True),
    "tied-head-differs": Code("error", repairable=True),
    "index-mismatch": Code("error", repairable=True),
    "index-missing": Code("error", repairable=True),
    "two-weight-sets": Code("error", repairable=True),
    "spare-weight-set": Code("warning", repairable=True),
    "stray-bin": Code("warning", repairable=True),
    "pickled-weights": Code("info"),
    "bnb-state": Code("error", decisive=True),
    "quantisation-mismatch": Code("error"),
    "quantisation-state": Code("error", decisive=True, unloadable=True),
    "tokenizer-missing": Code("warning"),
    "processor-missing": Code("error", unloadable=True),
    "text-only": Code("info"),
    "tokenizer-too-large": Code("error", decisive=True),
    "tokenizer-too-small": Code("warning"),
    "tokenizer-misread": Code("error", decisive=True, repairable=True),
    "tokenizer-adds-eos": Code("error", decisive=True, repairable=True),
    "tokenizer-splits-special": Code("error", decisive=True, repairable=True),
    "tokenizer-truncates": Code("warning", repairable=True),
    "tokenizer-round-trip": Code("warning"),
    "turn-end-not-a-stop": Code("warning", repairable=True),
    "special-token-range": Code("warning"),
    "eos-mismatch": Code("warning"),
    "rope-policy": Code("warning"),
    "rope-spelling": Code("warning"),
    "files-disagree": Code("warning"),
    "adapter-folder": Code("info"),
    "base-not-found": Code("error", decisive=True),
    "adapter-not-lora": Code("error"),
    "adapter-feature": Code("warning", repairable=True),
    "adapter-rank": Code("warning"),
    "adapter-key-unmatched": Code("error", decisive=True, repairable=True, unloadable=True),
    "adapter-pair-incomplete": Code("error", decisive=True),
    "adapter-shape": Code("error", decisive=True),
    "adapter-zero": Code("error", decisive=True),
    "adapter-extra-equal": Code("warning", repairable=True),
    "adapter-extra-changed": Code("error", repairable=True),
    "adapter-extra-unchecked": Code("warning"),
    "adapter-vocabulary-larger": Code("error", decisive=True, repairable=True),
    "adapter-tokens-unsaved": Code("error", decisive=True),
    "conversion-tensor": Code("error", decisive=True),
    "weights-moved": Code("info"),
    "config-differs": Code("warning"),
    "conversion-metadata": Code("error", decisive=True),
    "conversion-tokenizer": Code("error", decisive=True),
}
_MOST_OF_A_KIND = 8
_ITS_OWN = "PATH"


def file_finding(code: str, message: str, where: str | None = None) -> Finding:
    kind = CODES[code]
    finding = Finding(check="checkpoint", severity=kind.severity, code=code, where=where, message=message)
    return finding.but(is_cause=kind.decisive, mend=(_ITS_OWN,) if kind.repairable else ())


def stale_config(code: str) -> Finding:
    text = "config.json has a quantization_config, and no tensor is quantised. The weights are whole: remove that key."
    return file_finding(code, text, "config.json").but(is_cause=True, mend=(_ITS_OWN,))


def repairable_at(findings: Iterable[Finding], source: str, *options: str) -> list[Finding]:
    """Say which checkpoint `parity repair` is to be given for them."""
    return [
        finding.but(mend=(source, *finding.mend[1:], *options)) if finding.mend else finding for finding in findings
    ]


def abridged(findings: list[Finding]) -> list[Finding]:
    """Return the first few of a run of like findings. The last one kept counts the rest."""
    kept, rest = findings[:_MOST_OF_A_KIND], len(findings) - _MOST_OF_A_KIND
    if rest > 0:
        kept[-1] = kept[-1].but(message=f"{kept[-1].message} The same holds for {rest} more.")
    return kept
