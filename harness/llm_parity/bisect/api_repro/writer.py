"""Writes the script: it starts the smallest command, sends one request, and judges the replies."""

from typing import Any

from llm_parity.bisect.fault import Fault
from llm_parity.engines.registry import server_command
from llm_parity.engines.repro.assembling import script_of
from llm_parity.engines.servers.client import Client
from llm_parity.engines.servers.engine import filled
from llm_parity.engines.servers.loaded import DIALECTS
from llm_parity.engines.servers.process import ON_LOOPBACK, QUIET
from llm_parity.engines.servers.vllm_serve import VllmServe
from llm_parity.measure.sampler.requests import healthy_samplers, stated_in
from llm_parity.pipeline.planning.prepare import PreparedCase
from llm_parity.records.api import ApiAnswers, ApiRequest, Message, UnwritableError, chat_in
from llm_parity.records.report import EngineIdentity
from llm_parity.system import secrets
from llm_parity.workloads.api.sampling import leaving_out

_PARTS = f"{__package__}.parts"
_MORE_DRAWS = 3


def script(prepared: PreparedCase, engine: EngineIdentity, fault: Fault) -> str | None:
    """Return None where a script cannot show this fault by itself."""
    case, kind = prepared.case, next((kind for kind in DIALECTS if kind.name == engine.name), None)
    command = filled(server_command(case, engine), prepared.deployment, "{port}")
    if len(prepared.workload.api) != 1 or kind is None or any(secrets.REDACTED in word for word in command):
        return None
    request, dialect = prepared.workload.api[0], kind(Client("http://127.0.0.1", 1))
    if fault.mark == "server-default" and fault.where:
        request = request.but(feature="sampling", body=leaving_out(fault.where), variants=({},) * _MORE_DRAWS)
    forms = [list(ids) for ids in request.forced] if case.launch_args and kind is VllmServe else []
    if request.forced and case.launch_args and not forms:
        return None  # Only vLLM takes the tokens to decode from a script.
    judging = _judging(prepared, request, fault, engine, ApiAnswers([], kind.sampler), forms)
    if judging is None:
        return None
    stated = {name: value for name, value in request.body.items() if name not in dialect.unsent(request)}
    if judging.startswith("own_message"):
        request = request.but(variants=({},))
    body = dialect.api_body(request, stated, "") | {"model": engine.settings.get("served_model")}
    if all(dialect.needs_logprobs(request, body | variant) for variant in request.variants):
        body = dialect.asking_logprobs(request.is_chat) | body
    body = {name: value for name, value in body.items() if name not in ("request_id", "rid", "cache_salt")}
    forcing: list[dict[str, Any]] = [{"vllm_xargs": {"forced": ids}} for ids in forms] or [{}]
    changes = [variant | forced for forced in forcing for variant in request.variants]
    data = [f"COMMAND = {command!r}" if command else f"URL = {case.engine!r}", f"BODY = {body!r}", "CHANGES = ["]
    data += [*(f"    {change!r}," for change in changes), "]"]
    start = (
        f"serve(COMMAND{' + forcing_flags()' if forms else ''}, {case.launch_folder!r})" if command else "Server(URL)"
    )
    main = [f"server = {start}"]
    main += (
        ["BODY['model'] = server.call('/v1/models')['data'][0]['id']"] if command and request.adapter is None else []
    )
    main += ["replies = [ask(server, BODY | change) for change in CHANGES]", f"faults = list({judging})"]
    main += ["print(*faults or ['No fault.'], sep='\\n')", "sys.exit(1 if faults else 0)"]
    return script_of((_PARTS,), case, QUIET | ON_LOOPBACK if command else {}, data, main)


def _judging(
    prepared: PreparedCase,
    request: ApiRequest,
    fault: Fault,
    engine: EngineIdentity,
    api: ApiAnswers,
    forms: list[list[int]],
) -> str | None:
    tokenizer = prepared.files.tokenizer
    match fault.mark, fault.where:
        case (("tool-call-misread" | "reasoning-misread"), _) if forms:
            with_text = bool(engine.settings.get("reasoning_parser")) or _begins_with_content(prepared, request)
            return f"message_faults(replies, {request.message!r}, with_text={with_text})"
        case (("tool-call-misread" | "reasoning-misread"), _):
            return f"own_message_faults(replies, BODY, {tokenizer.owner.source!r})"
        case "prompt-differs", _:
            return f"prompt_faults(replies, BODY, {tokenizer.owner.source!r}, server)"
        case "constraint-too-narrow", _ if forms:
            return f"narrowness_faults(replies, {tokenizer.decode(forms[0])!r}, {forms!r})"
        case "sampling-parameter", "n":
            return "choices_faults(replies, BODY)"
        case "sampling-parameter", "seed":
            return "seed_faults(replies, [(BODY | change)['seed'] for change in CHANGES])"
        case (("sampling-parameter" | "server-default"), _):
            original = prepared.files.sources.original
            if request.adapter is not None or original.quantisation:
                return None
            healthy = [sampler for sampler, _ in healthy_samplers(stated_in(request.body), api, tokenizer)]
            return f"sampler_faults(replies, BODY, {healthy!r}, {original.source!r}, {prepared.deployment.dtype!r})"
    return {
        "api-error": "error_faults(replies)",
        "stream-differs": "stream_faults(replies, BODY)",
        "constraint-broken": "constraint_faults(replies, BODY)",
        "parameter-ignored": "parameter_faults(replies, BODY)",
    }.get(fault.mark)


def _begins_with_content(prepared: PreparedCase, request: ApiRequest) -> bool:
    """Otherwise a server without a reasoning parser rightly has more in the content."""
    tokenizer, reasoning = prepared.files.tokenizer, request.message.reasoning if request.message else ""
    try:
        written = tokenizer.decode(tokenizer.written(chat_in(request.body), Message("Hello", reasoning)))
    except UnwritableError:
        return False
    return written.lstrip().startswith("Hello")
