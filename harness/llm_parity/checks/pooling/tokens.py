"""Text: the tokens that the engine makes of each text or pair, and their type ids."""

from collections.abc import Iterator

from llm_parity.checks.result import CheckResult, not_run
from llm_parity.checks.text import Tokenizer
from llm_parity.measure.pooling import PooledText, PoolingMeasurements
from llm_parity.records.finding import Finding, error, first_of_each_code
from llm_parity.records.symptoms import symptom_of
from llm_parity.records.workload import shared_length

_SHOWN_TOKENS = 6


def check_pooled_tokens(measured: PoolingMeasurements, tokenizer: Tokenizer) -> CheckResult:
    if all(text.engine.token_ids is None for text in measured.texts):
        return not_run("text", "the server does not tell which tokens it makes, nor how many")
    numbered = [
        (finding.but(is_cause=True), number)
        for number, text in enumerate(measured.texts)
        for finding in _findings(number, text, measured.prompt, tokenizer)
    ]
    symptoms = [symptom_of(finding, [number]) for finding, number in numbered]
    return CheckResult("text", first_of_each_code(finding for finding, _ in numbered), symptoms=symptoms)


def _findings(number: int, text: PooledText, prompt: str, tokenizer: Tokenizer) -> Iterator[Finding]:
    served, wanted, types = text.engine.token_ids, text.free[0].token_ids, text.free[0].token_types
    if served is None or served in (wanted, len(wanted)):
        if text.fed and any(types or ()) and text.token_types != types:
            how = "other type ids" if text.token_types and any(text.token_types) else "no type ids"
            message = f"The engine gives the model {how} for the query and the text of request {number}."
            yield error("text", "token-types", message)
        return
    count = served if isinstance(served, int) else len(served)
    message = f"The engine makes {count:,} tokens of request {number}, and the reference {len(wanted):,}"
    if count == len(wanted):
        message = f"The engine makes other tokens of request {number} than the reference"
    if prompt and count == text.request.length and not text.request.is_too_long:
        message += (
            f": sentence-transformers puts the checkpoint's default prompt {prompt!r} before each text, and the engine "
            "does not. Put it there in your client."
        )
    elif text.request.is_too_long and count != len(wanted):
        message += f": the engine cuts a long text otherwise. Limit it to {len(wanted):,} tokens, or send none longer."
    elif isinstance(served, list):
        at = shared_length(served, wanted)
        shown = [tokenizer.decode(ids[at : at + _SHOWN_TOKENS]) for ids in (served, wanted)]
        message += f". From token {at} the engine has {shown[0]!r}, and the reference {shown[1]!r}."
    else:
        message += "."
    yield error("text", "tokenisation", message)
