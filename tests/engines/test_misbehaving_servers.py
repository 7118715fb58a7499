"""A server passes only if it gave all that was asked, and is not blamed for its habits."""

import pytest

import llm_parity
from suites.findings import said
from tests import tiny
from tests.engines.local_server import serving
from tests.engines.openai_server import OpenAiServer

PROMPTS = ["bread rises in a warm kitchen.", "one, two, three", "the cat sat on", "it was late, and"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.with_byte_fallback(tmp_path_factory.mktemp("models") / "llama2-like")


@pytest.fixture(scope="module")
def servers(model):
    return {"logprobs": OpenAiServer(model), "text only": OpenAiServer(model, logprobs=False)}


@pytest.fixture
def server(servers):
    return servers["logprobs"]


@pytest.fixture
def served(check, model):
    def run(routes, path="", **options):
        with serving(routes) as url:
            usual = {"prompts": PROMPTS, "max_tokens": 10, "dtype": "float16"}
            return check(model, engine=url + path, **usual | options)

    return run


@pytest.mark.parametrize(("kind", "level"), [("logprobs", "outputs"), ("text only", "text")])
def test_every_token_is_compared_though_bytes_read_like_other_tokens(served, servers, kind, level):
    result = served(servers[kind].routes())
    assert result.verdict == "pass", result.findings
    coverage = result.coverage
    assert (coverage.level, coverage.positions_asked, coverage.positions_compared) == (level, 40, 40)


def saying(text):
    return lambda choice, body: choice | {"text": text, "logprobs": None}


def mostly_empty(choice, body):
    return choice if len(body["prompt"]) > 22 else saying("")(choice, body)


def with_max_tokens(count):
    return lambda body: body | {"max_tokens": count}


MISBEHAVIOURS = {
    "a space to everything": ({"answered": saying(" ")}, "stopped-early"),
    "nothing to everything": ({"answered": saying("")}, "stopped-early"),
    "most answers empty": ({"answered": mostly_empty}, "stopped-early"),
    "cut short": ({"asked": with_max_tokens(3)}, "stopped-early"),
    "one token short": ({"asked": with_max_tokens(9)}, "stopped-early"),
    "one token more": ({"asked": with_max_tokens(11)}, "too-many-tokens"),
    "ignores max_tokens": ({"asked": with_max_tokens(30)}, "too-many-tokens"),
}


@pytest.mark.parametrize("kind", ["logprobs", "text only"])
@pytest.mark.parametrize("how", MISBEHAVIOURS)
def test_a_server_that_gives_less_or_more_than_was_asked_fails(served, servers, kind, how):
    changes, code = MISBEHAVIOURS[how]
    result = served(servers[kind].routes(**changes))
    assert result.verdict in ("diverged", "gibberish")
    assert said(result, code, "error")


@pytest.mark.parametrize("text", [" ", "", "quite another text"])
def test_wrong_text_beside_right_log_probabilities_fails(served, server, text):
    result = served(server.routes(answered=lambda choice, body: choice | {"text": text}))
    assert result.verdict == "diverged"
    assert said(result, "decoded-text", "error")


def test_log_probabilities_for_only_some_requests_fail(served, server):
    def some(choice, body):
        return choice if len(body["prompt"]) > 22 else choice | {"logprobs": None}

    assert said(served(server.routes(answered=some)), "logprobs-missing", "error")


@pytest.mark.parametrize("kind", ["logprobs", "text only"])
def test_stop_strings_must_be_honoured(served, servers, kind):
    options = {"scenario": "stop", "max_tokens": 24}
    assert served(servers[kind].routes(), **options).verdict == "pass"
    deaf = served(servers[kind].routes(asked=lambda body: body | {"stop": ()}), **options)
    assert deaf.verdict == "diverged"
    assert said(deaf, "stop-string", "error")


def test_a_chat_passes_and_one_with_bos_twice_fails(served, server):
    assert served(server.routes(), scenario="chat", prompts=None, max_tokens=2).verdict == "pass"
    twice = {
        "/v1/chat/completions": lambda body: {"usage": {"prompt_tokens": 1 + len(server.chat_ids(body["messages"]))}}
    }
    result = served(server.routes() | twice, scenario="chat", prompts=None, max_tokens=2)
    assert result.verdict == "diverged"
    assert said(result, "chat-template", "error")


def test_a_server_that_refuses_chats_does_not_pass_a_check_of_chats(served, server):
    routes = server.routes() | {"/v1/chat/completions": lambda body: 400}
    result = served(routes, scenario="chat", prompts=None, max_tokens=2, require="text")
    assert (result.verdict, result.checks["text"]) == ("inconclusive", "not-run")
    assert "refuses chats" in said(result, "not-compared")
    assert served(routes).verdict == "pass"


@pytest.mark.parametrize("counts_them", [True, False])
def test_a_server_that_wraps_each_prompt_is_not_judged(served, server, counts_them):
    def wrapped(body):
        prompt = body["prompt"]
        text = prompt if isinstance(prompt, str) else server.tokenizer.decode(prompt, skip_special_tokens=True)
        return body | {"prompt": server.chat_ids([{"role": "user", "content": text}])}

    routes = server.routes(asked=wrapped)
    complete = routes["/v1/completions"]
    if not counts_them:
        routes["/v1/completions"] = lambda body: {"choices": complete(body)["choices"]}
    result = served(routes)
    assert result.verdict == "inconclusive"
    assert "chat template" in said(result, "inconclusive")


def test_models_may_be_a_bare_list(served, server):
    assert served(server.routes() | {"/v1/models": lambda body: [{"id": "served"}]}).verdict == "pass"


def test_routes_of_other_servers_may_be_forbidden(served, server):
    forbidden = dict.fromkeys(("/props", "/info", "/get_model_info", "/api/version", "/version"), lambda body: 403)
    assert served(server.routes() | forbidden).verdict == "pass"


@pytest.mark.parametrize("base", ["/v1", "/v1/", "/openai/v1", "/v1beta/openai"])
def test_any_base_url_will_do(served, server, base):
    routes = {base.rstrip("/") + path.removeprefix("/v1"): route for path, route in server.routes().items()}
    assert served(routes, path=base).verdict == "pass"


def test_a_servers_pass_exits_0_and_shows_its_level(cli, server, model, tmp_path):
    with serving(server.routes()) as url:
        command = ("check", model, "--engine", url, "--max-tokens", 2, "--dtype", "float16", "--out", tmp_path)
        assert "default top_k is about 1" in cli(*command).text  # This server never samples.
        ran = cli(*command, "--scenario", "plain")
    assert ran.code == 0
    assert "pass (level: outputs)" in ran.text
    assert llm_parity.load_report(tmp_path).cases[0].coverage.level == "outputs"


def test_requests_fit_the_context_that_a_server_publishes(served, server):
    def within_limit(body):
        assert len(body["prompt"]) + body["max_tokens"] <= 100
        return body

    routes = server.routes(asked=within_limit)
    routes["/v1/models"] = lambda body: {"data": [{"id": "served", "max_model_len": 100}]}
    result = served(routes, scenario="long")
    assert (result.verdict, 80 < result.workload.longest <= 100) == ("pass", True), result.findings
    assert "at most 100 tokens" in said(served(routes, prompts=["word " * 40]), "inconclusive")
