"""Every finding that inspecting can give. The codes are stable."""

from dataclasses import dataclass

from llm_parity.records.finding import Finding, Severity


@dataclass(frozen=True)
class Code:
    severity: Severity
    decisive: bool = False
    """The served model is wrong whatever the engine does. Other errors are risks, which a real run can clear."""


CODES = {
    "file-unreadable": Code("error", decisive=True),
    "config-encoding": Code("error"),
    "config-architecture": Code("error"),
    "layout-unknown": Code("info"),
    "data-not-read": Code("info"),
    "tensor-missing": Code("error", decisive=True),
    "tensor-unexpected": Code("error"),
    "tensor-duplicated": Code("error"),
    "tensor-shape": Code("error", decisive=True),
    "tensor-not-finite": Code("error", decisive=True),
    "tied-head-differs": Code("error"),
    "index-mismatch": Code("error"),
    "index-missing": Code("error"),
    "two-weight-sets": Code("error"),
    "spare-weight-set": Code("warning"),
    "stray-bin": Code("warning"),
    "pickled-weights": Code("info"),
    "bnb-state": Code("error", decisive=True),
    "quantisation-mismatch": Code("error"),
    "quantisation-state": Code("error", decisive=True),
    "tokenizer-missing": Code("warning"),
    "tokenizer-too-large": Code("error"),
    "special-token-range": Code("warning"),
    "eos-mismatch": Code("warning"),
    "rope-policy": Code("warning"),
    "adapter-folder": Code("info"),
    "base-not-found": Code("error", decisive=True),
    "adapter-not-lora": Code("error"),
    "adapter-feature": Code("warning"),
    "adapter-rank": Code("warning"),
    "adapter-key-unmatched": Code("error", decisive=True),
    "adapter-pair-incomplete": Code("error", decisive=True),
    "adapter-shape": Code("error", decisive=True),
    "adapter-zero": Code("error", decisive=True),
    "adapter-extra-equal": Code("warning"),
    "adapter-extra-changed": Code("error"),
    "adapter-extra-unchecked": Code("warning"),
    "adapter-vocabulary-larger": Code("error", decisive=True),
    "adapter-tokens-unsaved": Code("error", decisive=True),
    "conversion-tensor": Code("error", decisive=True),
    "weights-moved": Code("info"),
    "config-differs": Code("warning"),
    "conversion-metadata": Code("error", decisive=True),
    "conversion-tokenizer": Code("error", decisive=True),
}
_MOST_OF_A_KIND = 8


def found(code: str, message: str, where: str | None = None) -> Finding:
    return Finding(check="checkpoint", severity=CODES[code].severity, code=code, where=where, message=message)


def abridged(findings: list[Finding]) -> list[Finding]:
    """The first few of a run of like findings. The last one kept counts the rest."""
    kept, rest = findings[:_MOST_OF_A_KIND], len(findings) - _MOST_OF_A_KIND
    if rest > 0:
        kept[-1] = kept[-1].but(message=f"{kept[-1].message} The same holds for {rest} more.")
    return kept
