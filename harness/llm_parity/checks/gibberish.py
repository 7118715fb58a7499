"""Gibberish: text that the FP32 reference finds wildly unlikely, or numbers that are not finite.

The judge is the model itself, so other scripts, code, and loops that transformers also falls into are not gibberish.
"""

from statistics import fmean, median_high

from llm_parity.checks.limits import GIBBERISH_NATS, is_within
from llm_parity.checks.result import CheckResult, not_run
from llm_parity.checks.tokens import by_request
from llm_parity.records.finding import error
from llm_parity.records.measurements import NOT_FINITE, Measurements, Position
from llm_parity.records.symptoms import in_requests


def surprise(positions: list[Position]) -> float:
    """Return how unlikely the tokens are.

    Over new tokens only: once nonsense repeats, the FP32 reference learns to predict it.
    """
    first_uses: dict[int, Position] = {}
    for position in positions:
        first_uses.setdefault(position.token, position)
    return fmean(-p.draw.deviation if p.draw else p.margin for p in first_uses.values())


def check_gibberish(measured: Measurements, dtype: str | None = None) -> CheckResult:
    if not measured.positions:
        return not_run("gibberish", "the engine generated no token that could be compared")
    if broken := [position for position in measured.positions if not position.finite]:
        text = f"The engine's logits are not finite at {len(broken)} of {len(measured.positions)} positions."
        overflows = any(position.fp32_finite and not position.same_dtype_finite for position in broken)
        if overflows:
            where = next((f" in {block.name}" for block in measured.blocks if (block.error >= NOT_FINITE).any()), "")
            wider = "bfloat16 or float32" if dtype == "float16" else "float32"
            text = f"The model overflows {dtype}{where}, in transformers too: serve it in {wider}. {text}"
        finding = error("gibberish", "not-finite", text).but(is_cause=overflows)
        return CheckResult(
            "gibberish", [finding], symptoms=[in_requests("gibberish", "not-finite", by_request(broken))]
        )
    surprises = {request: surprise(group) for request, group in by_request(measured.positions).items()}
    typical, findings, symptoms = median_high(surprises.values()), [], []
    if not is_within(typical, GIBBERISH_NATS):
        text = (
            f"The engine's text is noise: the reference finds a typical new token {typical:.1f} nats less likely than "
            f"its own (limit {GIBBERISH_NATS:g})."
        )
        findings.append(error("gibberish", "unlikely-text", text))
        noisy = (request for request, nats in surprises.items() if not is_within(nats, GIBBERISH_NATS))
        symptoms.append(in_requests("gibberish", "unlikely-text", noisy))
    return CheckResult("gibberish", findings, {"surprise": typical}, symptoms=symptoms)
