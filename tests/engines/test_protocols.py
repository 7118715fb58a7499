"""The clients of engines that cannot be installed here, against local servers that speak their APIs."""

import json
import time
from pathlib import Path

import jsonschema
import pytest

import llm_parity
from llm_parity.engines.servers import client, tgi
from llm_parity.engines.servers.dialect import Listed
from llm_parity.records.workload import Request
from suites.findings import said
from suites.variants import rewrite, train_adapter
from tests.engines.local_server import Backend, serving

TGI_DATA = Path(__file__).parents[3] / "shared" / "data" / "tgi"
needs_tgi_data = pytest.mark.skipif(not TGI_DATA.is_dir(), reason="TGI's API description is not beside the checkout")
REAL = "distilbert/distilgpt2"
APIS = {
    "tgi": Backend.tgi,
    "sglang": Backend.sglang,
    "openai": Backend.openai,
    "text only": lambda backend: backend.openai(bare=True),
}


def checked(model, url, **options):
    """These stand-ins for servers only decode greedily."""
    usual = {"prompts": ["Bread rises in a warm kitchen because"], "max_tokens": 8, "scenario": "plain"}
    return llm_parity.check(model, engine=url, **usual | options).cases[0]


def validate(value, name):
    def with_nulls(node):
        """OpenAPI 3.0 spells null its own way."""
        if isinstance(node, dict):
            plain = {key: with_nulls(item) for key, item in node.items() if key != "nullable"}
            return {"anyOf": [plain, {"type": "null"}]} if node.get("nullable") else plain
        return [with_nulls(item) for item in node] if isinstance(node, list) else node

    components = with_nulls(json.loads((TGI_DATA / "openapi.json").read_text())["components"])
    components["schemas"]["GenerateParameters"]["additionalProperties"] = False
    jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": components})


@needs_tgi_data
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.95, "stop": (".",)}])
def test_tgi_requests_and_the_local_servers_replies_agree_with_its_api(tiny_model, sampling):
    body = tgi.generate_body(Request(token_ids=(1,), max_tokens=2, **sampling), "Hi", Listed("mine", is_adapter=True))
    validate(body, "GenerateRequest")
    assert body["parameters"]["adapter_id"] == "mine"
    validate(Backend(tiny_model).tgi()["/generate"](body), "GenerateResponse")


@needs_tgi_data
def test_tgis_recorded_replies_are_read():
    for path in TGI_DATA.glob("test_*.json"):
        reply = json.loads(path.read_text())
        completion, tokens = tgi.read_reply(reply, Request(token_ids=(1,), max_tokens=40)), reply["details"]["tokens"]
        assert completion.token_ids == [token["id"] for token in tokens]
        assert completion.top == [{token["id"]: token["logprob"]} for token in tokens]


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    dropped = rewrite(
        REAL, tmp_path_factory.mktemp("dropped"), lambda table: table["transformer.h.0.attn.c_proj.weight"].zero_()
    )
    return Backend(REAL), Backend(dropped)


@pytest.mark.engine
@pytest.mark.parametrize("api", APIS)
def test_a_server_passes_on_the_right_model_and_fails_on_another(backends, api):
    with serving(APIS[api](backends[0])) as url, serving(APIS[api](backends[1])) as other:
        right, wrong = checked(REAL, url, dtype="float16"), checked(REAL, other, dtype="float16")
    assert (right.verdict, right.checks["text"], right.checks["layers"]) == ("pass", "passed", "not-run")
    assert right.checks["logits"] == ("not-run" if api == "text only" else "passed")
    assert right.engine.name == (api if api in ("tgi", "sglang") else "openai-compatible")
    assert "float16 was assumed" in said(right, "engine-note")
    assert wrong.verdict in ("diverged", "gibberish")


def test_tgi_is_asked_for_the_adapter_and_is_caught_ignoring_it(tiny_model, tmp_path):
    adapter = train_adapter(tiny_model, tmp_path)
    with serving(Backend(tiny_model, adapter).tgi()) as url:
        assert checked(adapter, url, dtype="float16").verdict == "pass"
        assert said(checked(adapter, url, dtype="float16", served_model="unknown"), "adapter-ignored")


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_WAIT", 0)


TROUBLES = {
    "429": lambda body: 429,
    "503": lambda body: 503,
    "dropped": lambda body: None,
    "not JSON": lambda body: b"<html>",
    "slow": lambda body: time.sleep(0.7),
    "wrong shape": lambda body: {"details": {"tokens": [{"id": "x"}]}},
    "401": lambda body: 401,
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_server_that_does_not_answer_is_never_a_divergence(tiny_model, quick_retries, trouble):
    seen = []
    with serving(Backend(tiny_model).tgi() | {"/generate": TROUBLES[trouble]}, seen) as url:
        assert checked(tiny_model, url, timeout=0.5).verdict == "inconclusive"
    assert 1 <= sum(path == "/generate" for path, _, _ in seen) <= 4


def test_passing_trouble_is_retried_and_the_key_is_sent_and_never_stored(
    tiny_model, quick_retries, monkeypatch, tmp_path
):
    monkeypatch.setenv("PARITY_API_KEY", "a-key-for-the-server")
    routes, failures, seen = Backend(tiny_model).tgi(), [429, None], []
    flaky = routes | {"/generate": lambda body: failures.pop() if failures else routes["/generate"](body)}
    with serving(flaky, seen) as url:
        assert checked(tiny_model, url).verdict == "pass"
        flaky["/generate"] = lambda body: b"bad key a-key-for-the-server"
        assert checked(tiny_model, url, out=tmp_path).verdict == "inconclusive"
    assert {key for _, _, key in seen} == {"Bearer a-key-for-the-server"}
    assert "a-key-for" not in (tmp_path / "report.json").read_text()


def test_a_launched_server_that_dies_while_loading_is_load_failed(tiny_model):
    command = "sh -c 'echo ValueError: cannot read $0; exit 1' {model} {port}"
    result = llm_parity.check(tiny_model, launch=command, max_tokens=2).cases[0]
    assert f"cannot read {tiny_model}" in said(result, "load-failed")


@pytest.mark.parametrize(
    ("message", "verdict"),
    [("Out of range float values are not JSON compliant: nan", "gibberish"), ("Unknown field", "inconclusive")],
)
def test_vllm_serves_refusal_to_write_nan_is_told_from_others(tiny_model, message, verdict):
    routes = {
        "/v1/models": lambda body: {"data": [{"id": "served", "owned_by": "vllm"}]},
        "/v1/completions": lambda body: (400, {"error": {"message": message}}),
    }
    with serving(routes) as url:
        assert checked(tiny_model, url).verdict == verdict


def test_a_weak_adapter_is_caught_being_ignored_though_no_score_is_over_its_limit(tiny_model, tmp_path):
    adapter = train_adapter(tiny_model, tmp_path, lora_alpha=1)
    options = {"dtype": "bfloat16", "max_tokens": 32}
    with serving(Backend(tiny_model, adapter).tgi()) as url:
        assert checked(adapter, url, **options).verdict == "pass"
        ignored = checked(adapter, url, served_model="unknown", **options)
    assert (ignored.verdict, [finding.code for finding in ignored.errors]) == ("diverged", ["adapter-ignored"])
