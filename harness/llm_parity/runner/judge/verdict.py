"""Applies every check to an observation, and gives the verdict."""

from dataclasses import replace

from llm_parity.checkpoints.inspection.codes import CODES
from llm_parity.checks import limits as fixed
from llm_parity.checks.gibberish import check_gibberish
from llm_parity.checks.layer_logits import check_layer_logits
from llm_parity.checks.layers import check_layers
from llm_parity.checks.limits import Limits
from llm_parity.checks.logits import check_logits
from llm_parity.checks.result import CheckResult, not_run
from llm_parity.checks.scenario import Run, check_scenario
from llm_parity.checks.text import check_text
from llm_parity.checks.tokens import check_tokens
from llm_parity.checks.weights import check_weights
from llm_parity.records.finding import Finding, Verdict, error, errors_in, warning
from llm_parity.records.trace import Remedies
from llm_parity.reference.models.reference import Reference
from llm_parity.runner.observe import Observation
from llm_parity.runner.planning.prepare import Prepared

_NOT_ASKED = "this run did not ask for it"


def run_checks(
    prepared: Prepared, seen: Observation, reference: Reference, compiled: bool | None, limits: Limits
) -> list[CheckResult]:
    measured = seen.measured
    no_rows = (
        seen.no_layers or measured.trace_problem or ("no rows were recorded" if measured.unreplayed else _NOT_ASKED)
    )
    outcomes = [
        _text(prepared, seen),
        check_scenario(prepared.case.scenario, Run(seen.workload, seen.trace, measured, compiled)),
        check_tokens(measured, limits, lambda token: prepared.tokenizer.decode([token])),
        check_logits(measured, limits),
        check_layer_logits(measured, limits) if measured.depths else not_run("layer-logits", no_rows),
        check_layers(measured, limits) if measured.blocks or measured.skipped_blocks else not_run("layers", no_rows),
        _weights(prepared, seen, limits),
        check_gibberish(measured),
    ]
    if prepared.intent.unmodelled:
        outcomes = [_gross_only(outcome, prepared.intent.unmodelled) for outcome in outcomes]
    failed = any(outcome.state == "failed" for outcome in outcomes)
    return [checkpoint_outcome([*prepared.inspection, *_reference_gaps(prepared, reference)], failed), *outcomes]


def checkpoint_outcome(findings: list[Finding], engine_failed: bool) -> CheckResult:
    """A risk that a real run has cleared is only a warning."""

    def weighed(finding: Finding) -> Finding:
        if finding.severity != "error" or engine_failed or CODES[finding.code].decisive:
            return finding
        return finding.but(severity="warning", message=f"{finding.message} It did no harm on this engine.")

    return CheckResult("checkpoint", [weighed(finding) for finding in findings])


def _reference_gaps(prepared: Prepared, reference: Reference) -> list[Finding]:
    """What transformers and PEFT made up or skipped in silence, where inspecting could not see it."""
    known, findings = {finding.code for finding in prepared.inspection}, []
    for variant in map(reference.variant, dict.fromkeys(request.adapter for request in prepared.workload.requests)):
        for name in variant.missing_tensors[:4]:
            text = f"{name} is in no weight file, so both sides make it up. Download or export the checkpoint again."
            findings.append(error("checkpoint", "tensor-missing", text, name))
        if variant.skipped_keys and "adapter-key-unmatched" not in known:
            text = (
                f"PEFT skips {len(variant.skipped_keys)} of the adapter's keys, such as {variant.skipped_keys[0]}, so "
                "they have no effect. Check their prefix, and target_modules in adapter_config.json."
            )
            findings.append(error("checkpoint", "adapter-key-unmatched", text, variant.skipped_keys[0]))
    return findings


def _text(prepared: Prepared, seen: Observation) -> CheckResult:
    if seen.reply is None:
        return not_run("text", _NOT_ASKED)
    tokenizer = prepared.tokenizer
    values = {"folder": tokenizer.owner.source, "stops": sorted(tokenizer.stop_tokens)}
    remedies = Remedies(**{name: text.format(**values) for name, text in vars(prepared.traits.remedies).items()})
    exchanges = list(zip(seen.workload.requests, seen.trace.completions, strict=True))
    return check_text(prepared.text_query, seen.reply, exchanges, tokenizer, remedies)


def _weights(prepared: Prepared, seen: Observation, limits: Limits) -> CheckResult:
    model, weights = prepared.intent.truth.model, seen.measured.weights
    if not prepared.intent.weights_comparable:
        return not_run("weights", "the reference has the adapter merged in, and the engine keeps it apart")
    if not weights or model.family is None:
        return not_run("weights", seen.no_layers or "the weights were not probed")
    probed = {model.family.file_name(weight.name) for weight in weights}
    missing = [name for name in prepared.served.expected if name not in prepared.served.tensors]
    return check_weights(weights, missing, [name for name in model.expected if name not in probed], limits)


def _gross_only(outcome: CheckResult, arithmetic: str) -> CheckResult:
    if outcome.check not in ("tokens", "logits"):
        return outcome
    if (kl := outcome.metrics.get("kl", 0)) > fixed.GROSS_KL:
        text = f"KL divergence is {kl:.2g}, more than {arithmetic} can explain (limit {fixed.GROSS_KL:g})."
        return replace(outcome, findings=[error("logits", "gross-divergence", text)])
    skipped = not_run(outcome.check, f"the harness has no noise floor for {arithmetic}, and found no gross fault")
    return replace(skipped, metrics={"kl": kl} if outcome.check == "logits" else {})


def verdict_of(outcomes: list[CheckResult], prepared: Prepared) -> tuple[Verdict, list[Finding]]:
    states = {outcome.check: outcome.state for outcome in outcomes}
    if states["gibberish"] == "failed":
        return "gibberish", []
    if "failed" in states.values():
        return "diverged", []
    # A search changes the workload, and so need not keep to the scenario's path.
    needed = {"tokens", *prepared.case.require, *(() if prepared.case.workload else ("scenario",))}
    if "all" in needed:  # All that there are in this mode: compiled code cannot be probed.
        needed |= states.keys() - ({"layers", "layer-logits"} if prepared.workload.compiled else set())
    skipped = [name for name, state in states.items() if name in needed and state == "not-run"]
    text = "This check is required and did not run, so there is no judgement."
    return ("inconclusive" if skipped else "pass"), [warning(name, "required", text) for name in skipped]


def faulty_modules(findings: list[Finding], prepared: Prepared) -> list[str]:
    """In the order that the data passes through them."""
    family = prepared.sources.original.family
    tensors = ("tensor-missing", "tensor-shape", "conversion-tensor")
    places = [
        finding.where
        for finding in errors_in(findings)
        if finding.where and (finding.check in ("layers", "weights") or finding.code in tensors)
    ]
    if family is None:
        return [place.removesuffix(".weight") for place in places]
    return sorted(dict.fromkeys(map(family.block_of, places)), key=family.order)
