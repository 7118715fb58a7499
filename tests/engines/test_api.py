"""What a real `vllm serve` returns, healthy and with faults planted between its logits and its replies."""

import json

import pytest

import llm_parity
from llm_parity.bisect import repro
from llm_parity.bisect.fault import Fault
from llm_parity.bisect.workload import Shrinker
from llm_parity.pipeline.case import load_engine, prepare_case, run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from llm_parity.records.api import FEATURES, NEUTRAL
from suites.chat_models import serve_command, tool_caller, with_template
from suites.findings import said
from suites.variants import INSTRUCT
from tests.needs import program
from tests.planted import ENVIRONMENT, fault

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def ignoring(name, neutral, **more):
    return fault("request_field", name=name, value=neutral, **more)


@pytest.fixture(scope="module")
def faults_file(tmp_path_factory):
    return tmp_path_factory.mktemp("api") / "faults.json"


@pytest.fixture
def server(faults_file):
    """Gives the options of a server with these faults. One load serves all tests."""

    def options(*faults, model=None, parser="hermes"):
        faults_file.write_text(json.dumps(faults))
        variables = ENVIRONMENT | {"PLANTED_API": str(faults_file)}
        return {"launch": serve_command(model or with_template(), parser), "engine_env": variables}

    return options


def only_the_api_failed(result):
    return [check for check, state in result.checks.items() if state == "failed"] == ["api"]


@pytest.mark.parametrize("scenario", [*FEATURES, "standard"])
def test_a_healthy_server_passes(check, server, scenario):
    result = check(None, **server(), scenario=scenario, require="all")
    assert (result.verdict, result.checks["api"]) == ("pass", "passed"), result.errors
    assert not [gap for gap in result.coverage.not_covered if "not seen to change" in gap]


@pytest.mark.parametrize(
    ("scenario", "planted", "code", "words"),
    [
        ("tools", fault("strings_trimmed"), "tool-call-misread", "whitespace in a string"),
        ("standard", fault("strings_trimmed"), "tool-call-misread", "whitespace in a string"),
        ("standard", ignoring("logit_bias", None), "sampling-parameter", "ignores logit_bias"),
        ("tools", fault("first_call_only"), "tool-call-misread", "misreads two calls."),
        ("tools", fault("one_call_index"), "tool-call-misread", "two calls, streamed"),
        ("tools", fault("arguments_as_text"), "prompt-differs", "the next turn"),
        ("streaming", fault("stop_not_held_back"), "stream-differs", "a stop string across tokens"),
        ("streaming", fault("held_text_lost"), "stream-differs", "the start of a stop string"),
        ("streaming", fault("deltas_by_token"), "stream-differs", "characters split"),
        ("structured", ignoring("structured_outputs", None), "constraint-broken", "a regex"),
        ("structured", fault("schema", old='"maximum": 14', new='"maximum": 15'), "constraint-broken", "maximum"),
        ("structured", fault("schema", old='"number"', new='"integer"'), "constraint-too-narrow", "does not allow"),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else None,
)
def test_a_fault_behind_right_logits_is_caught(check, server, scenario, planted, code, words):
    result = check(None, **server(planted), scenario=scenario)
    assert only_the_api_failed(result) and words in said(result, code), result.errors


@pytest.mark.parametrize("name", [*NEUTRAL, "logit_bias", "min_tokens", "n", "seed"])
def test_a_parameter_that_is_ignored_is_named(check, server, name):
    neutral = (NEUTRAL | {"min_tokens": 0, "n": 1}).get(name)
    result = check(None, **server(ignoring(name, neutral, unless=[0])), scenario="sampling")
    assert only_the_api_failed(result) and result.cause.where == name, result.errors
    assert f"ignores {name}" in said(result, "sampling-parameter")
    assert {error.where for error in result.errors} <= {name, "several parameters"}


def test_real_requests_are_replayed_with_their_parameters(check, server, tmp_path):
    chat = [{"role": "user", "content": "Tell me of the sea."}]
    schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    tool = {"type": "function", "function": {"name": "tide", "parameters": schema}}
    bodies = [
        {"model": "gpt", "messages": chat, "stream": True, "temperature": 1.2, "top_k": 2, "max_tokens": 24, "n": 2},
        {"messages": chat, "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
        {"prompt": "The sea is", "temperature": 0, "stop": ["e"], "logprobs": 2},
        {"messages": chat, "tools": [tool], "temperature": 0},
    ]
    (path := tmp_path / "requests.jsonl").write_text("".join(f"{json.dumps(body)}\n" for body in bodies))
    healthy = check(None, **server(), scenario="tools", prompts=path)
    assert healthy.verdict == "pass" and "your tool tide" in [request.label for request in healthy.workload.api], (
        healthy.errors
    )
    for name, neutral, label in (
        ("top_k", 0, "request 1"),
        ("response_format", None, "request 2"),
        ("stop", [], "request 3"),
    ):
        result = check(None, **server(ignoring(name, neutral)), scenario="tools", prompts=path)
        assert only_the_api_failed(result) and label in result.cause.message


def test_by_url_the_models_own_calls_and_the_defaults_are_judged(session, check, server):
    session.engines.close()
    model = tool_caller()
    with Session() as own:
        url = load_engine(own, prepare_case(own, plan(None, Options(**server(model=model)))[0])).runner.url
        for scenario in FEATURES:
            result = check(model, engine=url, scenario=scenario)
            assert result.verdict == "pass", result.errors
            assert scenario != "tools" or "wrote by itself" in said(result, "api-tried")
        server(fault("wrong_name"))
        assert "Lima" in said(check(model, engine=url, scenario="standard"), "tool-call-misread")


def test_by_url_a_default_that_is_not_the_checkpoints_is_named(session, check, server):
    session.engines.close()
    with Session() as own:
        url = load_engine(own, prepare_case(own, plan(None, Options(**server()))[0])).runner.url
        for defaults in ({"temperature": 2, "repetition_penalty": 2}, {"top_k": 5}):
            server(*(fault("default", name=name, value=value) for name, value in defaults.items()))
            result = check(with_template(), engine=url, scenario="standard")
            named = {error.where for error in result.errors if error.code == "server-default"}
            assert named == set(defaults), result.errors
        server()
        unforced = check(with_template(), engine=url, scenario="tools")
        assert (unforced.verdict, unforced.checks["api"]) == ("inconclusive", "not-run")


def test_the_wrong_parser_is_named_with_no_scenario(cli, tmp_path):
    launch = serve_command(with_template(), "pythonic")
    launch += """ --override-generation-config '{"temperature": 2}'"""
    ran = cli("check", "--launch", launch, "--max-tokens", 4, "--out", tmp_path)
    (result,) = llm_parity.load_report(tmp_path).cases
    assert (
        ran.code == 1 and "'pythonic' misreads a plain call. --tool-call-parser hermes reads it" in result.cause.message
    )
    assert "default temperature is 2" in said(result, "server-default")


@pytest.mark.parametrize(
    ("scenario", "planted"),
    [
        ("tools", fault("strings_trimmed")),
        ("streaming", fault("held_text_lost")),
        ("structured", fault("schema", old='"number"', new='"integer"')),
        ("sampling", ignoring("min_p", 0)),
    ],
    ids=FEATURES,
)
def test_a_fault_shrinks_to_one_request_and_its_script_stands_alone(
    session, check, server, tmp_path, scenario, planted
):
    result = check(None, **server(planted), scenario=scenario)
    found = Fault.of(result)

    def fails(change, workload):
        return found.outcome(run_case(session, result.case.but(workload=workload), found.scope).result) == "hit"

    case = result.case.but(workload=Shrinker(result.workload, fails).shrink())
    (script := tmp_path / "repro.py").write_text(
        repro.script(prepare_case(session, case), result.engine, found, session.limits)
    )
    session.engines.close()
    assert len(case.workload.api) == 1 and "llm_parity" not in script.read_text()
    assert repro.confirm(script, case, result.engine) is True
    server()
    assert repro.confirm(script, case, result.engine) is False


def test_fuzzing_draws_arguments_that_a_parser_misreads(cli, server, tmp_path):
    options = server(fault("strings_trimmed"))
    variables = " ".join(f"{name}={value}" for name, value in options["engine_env"].items())
    ran = cli("fuzz", "--launch", f"{variables} {options['launch']}", "--scenario", "tools", "--out", tmp_path)
    (result,) = llm_parity.load_report(tmp_path).cases
    assert (ran.code, result.cause.code, len(result.workload.api)) == (1, "tool-call-misread", 1), ran.text


def test_llama_server_differs_by_design_and_its_own_flags_are_seen(check):
    program("llama-server")
    for scenario in ("streaming", "sampling"):
        result = check(INSTRUCT, engine="llama.cpp", scenario=scenario)
        assert result.verdict == "pass", result.errors
    assert "after top-k" in said(result, "differs-by-design") and "top_k 40" in said(
        result, "server-default", "warning"
    )
    own = check(tool_caller(), engine="llama.cpp", scenario="tools")
    assert own.verdict == "pass" and "wrote by itself" in said(own, "api-tried"), own.errors
    hot = check(with_template(), engine="llama.cpp", scenario="standard", engine_arg={"temp": 2})
    assert "default temperature is 2" in said(hot, "server-default", "error")
