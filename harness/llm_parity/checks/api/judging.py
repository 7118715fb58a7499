"""Judges every request to the API, and says how much was tried."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from llm_parity.checks.api import parameters, sampling, streaming, structured
from llm_parity.checks.api.outcome import Outcome, Tried, Untried, manner
from llm_parity.checks.api.tools import RoundTrip
from llm_parity.checks.result import CheckResult, not_run
from llm_parity.measure.sampler.requests import OFF
from llm_parity.records.api import FEATURES, ApiAnswers, ApiRequest, Replies
from llm_parity.records.coverage import Gap
from llm_parity.records.finding import Finding, error, errors_in, info, listing, warning
from llm_parity.records.sampling import SamplerMeasurement
from llm_parity.records.symptoms import symptom_of
from llm_parity.reference.tokenizer import ReferenceTokenizer

_NAMES = {
    "tools": "Tool calls and reasoning",
    "streaming": "Streaming",
    "structured": "Structured outputs",
    "sampling": "Sampling parameters",
    "replay": "Parts of your requests",
}
_COUNTED_AS_PARAMETERS = ("n", "seed")
_MOST_SHOWN = 8
_FAILS = "the server fails on it"


@dataclass(frozen=True)
class ApiJudgement:
    result: CheckResult
    gaps: list[Gap] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)


def judge_api(
    requests: tuple[ApiRequest, ...],
    api: ApiAnswers | None,
    samplers: dict[int, SamplerMeasurement],
    tokenizer: ReferenceTokenizer,
    scenario: str,
) -> ApiJudgement:
    """`samplers` is empty where the logits are wrong, or have no noise floor."""
    if api is None or len(api.replies) != len(requests):
        reason = "no request went to a server's OpenAI routes" if api is None else "some requests have no reply"
        return ApiJudgement(not_run("api", reason), [Gap(check="api", reason=reason)])
    findings: list[Finding] = []
    tried: dict[str, Counter[str]] = defaultdict(Counter)
    untried: dict[tuple[str, str], list[str]] = defaultdict(list)
    # A request that sets a parameter alone tells best how it acts, so those come first.
    for number, request in sorted(enumerate(requests), key=lambda pair: _mixes_parameters(pair[1])):
        for outcome in _outcomes(request, api.replies[number], samplers.get(number), api, tokenizer):
            if isinstance(outcome, Tried):
                tried[request.feature][outcome.what] += 1
            elif isinstance(outcome, Untried):
                untried[request.feature, outcome.reason].append(request.label)
            elif not (_mixes_parameters(request) and _is_explained(outcome, samplers.get(number), findings)):
                findings.append(outcome)
    if any(request.feature == "sampling" for request in requests):
        findings += sampling.published_defaults(api, tokenizer)
    not_covered = [
        f"{_NAMES[feature]} ({listing(dict.fromkeys(labels), 3)}): {reason.rstrip('.')}."
        for (feature, reason), labels in untried.items()
    ]
    shown = {name for measured in samplers.values() for name in measured.shown}
    shown |= {what for counts in tried.values() for what in counts if what in _COUNTED_AS_PARAMETERS}
    shown |= {finding.where for finding in findings if finding.where}
    asked = [name for name in (*OFF, *_COUNTED_AS_PARAMETERS) if any(_sets(request, name) for request in requests)]
    if scenario == "sampling" and (idle := [name for name in asked if name not in shown]):
        not_covered.append(f"The parameters {listing(idle, len(idle))}, which were not seen to change any reply.")
    if scenario not in FEATURES:
        not_covered.append(f"Most of the API's requests. Use --scenario {','.join(FEATURES)}.")
    gaps = _gaps(requests, api, tried, untried, scenario)
    return ApiJudgement(_result(findings, tried), gaps, [_NAMES[f].lower() for f in FEATURES if tried[f]], not_covered)


def _sets(request: ApiRequest, name: str) -> bool:
    return request.feature == "sampling" and name in request.body and request.body[name] != OFF.get(name)


def _mixes_parameters(request: ApiRequest) -> bool:
    return sum(_sets(request, name) for name in OFF if name != "temperature") > 1


def _is_explained(finding: Finding, measured: SamplerMeasurement | None, earlier: list[Finding]) -> bool:
    """Several parameters may account for a request's tokens. If one is known to be wrong, the others are not blamed."""
    suspects = measured.acts_as if measured else {}
    wrong = {one.where for one in errors_in(earlier) if one.code == finding.code}
    return finding.where in suspects and not wrong.isdisjoint(suspects)


def _outcomes(
    request: ApiRequest,
    answer: Replies,
    measured: SamplerMeasurement | None,
    api: ApiAnswers,
    tokenizer: ReferenceTokenizer,
) -> Iterator[Outcome]:
    if reason := request.left_out or next(filter(None, (reply.refusal for reply in answer.replies)), None):
        yield Untried(reason)
        return
    if failed := next((reply for reply in answer.replies if not reply.choices), None):
        text = f"The server takes the request for {request.label}{manner(failed)}, and then fails: {failed.error}"
        # A server that is not ours may only be overloaded, or lack the feature.
        yield (error if failed.forced else warning)(
            "api", "api-error", f"{text.rstrip('.')}. Its log has more.", request.label
        )
        yield Untried(_FAILS)
        return
    if not (replies := answer.replies):
        yield Untried("no reply was recorded")
        return
    yield from parameters.judge(request, replies)
    yield from structured.judge(request, replies, tokenizer)
    if request.feature == "tools" or request.body.get("tools"):
        yield from RoundTrip(request, answer, tokenizer, api.parsers).judge(replies)
    if not (request.feature == "tools" and replies[0].forced):
        outcomes = streaming.judge(request, replies, tokenizer)
        yield from (one for one in outcomes if request.feature != "tools" or not isinstance(one, Tried))
    if request.feature in ("sampling", "replay"):
        yield from sampling.several_choices(request, replies)
        yield from sampling.seeds(request, replies)
        unmeasured = SamplerMeasurement(why_not="the logits are wrong, or have no noise floor")
        yield from sampling.distribution(request, answer, measured or unmeasured, api, tokenizer)


def _gaps(
    requests: tuple[ApiRequest, ...],
    api: ApiAnswers,
    tried: dict[str, Counter[str]],
    untried: dict[tuple[str, str], list[str]],
    scenario: str,
) -> list[Gap]:
    """A scenario must try its feature, and each of the user's requests must be answered."""
    gaps = [
        Gap(check="api", reason=f"for {request.label}, {reply.refusal}", way_out="Fix or remove that request.")
        for request, answer in zip(requests, api.replies, strict=True)
        for reply in answer.replies
        if request.feature == "replay" and reply.refusal
    ]
    gaps += [
        Gap(check="api", reason=f"the server fails on {labels[0]}", way_out="Its log has more.")
        for feature in (scenario, "replay")
        if (labels := untried.get((feature, _FAILS)))
    ]
    is_asked = any(request.feature == scenario for request in requests)
    if is_asked and not tried[scenario].keys() - {"next turns"}:
        reasons = Counter({reason: len(labels) for (feature, reason), labels in untried.items() if feature == scenario})
        reason = reasons.most_common(1)[0][0] if reasons else "no reply was finished"
        way_out = "With a command of vLLM or SGLang in --launch, tokens can be forced." * (not api.parsers)
        gaps.append(Gap(check="api", reason=reason.rstrip("."), way_out=way_out))
    return gaps


def _result(findings: list[Finding], tried: dict[str, Counter[str]]) -> CheckResult:
    firsts: dict[tuple[str, str, str | None], Finding] = {}
    for finding in findings:
        firsts.setdefault((finding.code, finding.severity, finding.where), finding)
    errors, counts = errors_in(firsts.values()), sum(tried.values(), Counter[str]())
    if not errors and not counts:
        return not_run("api", "the server answered nothing that could be judged")
    counted = [f"{what}: {count}" for what, count in counts.items() if what not in _COUNTED_AS_PARAMETERS]
    notes = [finding for finding in firsts.values() if finding.severity != "error"]
    notes += [info("api", "api-tried", f"What the API got right: {'; '.join(counted)}.")] if counted else []
    # A file of requests may show one fault a thousand times. Symptoms keep them all.
    shown = [
        one
        for code in dict.fromkeys(e.code for e in errors)
        for one in [e for e in errors if e.code == code][:_MOST_SHOWN]
    ]
    return CheckResult("api", [*shown, *notes], {"api_judged": counts.total()}, symptoms=list(map(symptom_of, errors)))
