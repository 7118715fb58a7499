from dataclasses import replace

import pytest
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer, ByT5Tokenizer

from llm_parity.checkpoints.find import find
from llm_parity.checks.completions import Exchange
from llm_parity.checks.result import CheckResult
from llm_parity.checks.scenario import Run, check_scenario
from llm_parity.checks.text import check_text
from llm_parity.records.api import FEATURES
from llm_parity.records.finding import errors_in
from llm_parity.records.measurements import Measurements
from llm_parity.records.trace import ApiBehaviour, Generated, Remedies, TextQuery, TextReply
from llm_parity.records.workload import Request, Workload
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.workloads.scenarios import SCENARIOS
from suites.findings import said
from suites.variants import INSTRUCT
from tests import tiny

CHAT = [{"role": "user", "content": "Hi"}]
QUERY = TextQuery(["a  1", "x<|im_end|>"], [CHAT], [0, 2])
REMEDIES = Remedies("Set the tokenizer.", "Set the template.", "Set the stops.", "Turn them off.")


@pytest.fixture(scope="module")
def tokenizer():
    return ReferenceTokenizer(find(INSTRUCT, weights=False), None, False)


@pytest.fixture
def outcome(tokenizer):
    honest = TextReply(
        [tokenizer.encode(text) for text in QUERY.texts], [tokenizer.encode_chat(CHAT)], frozenset({2}), {}
    )

    def run(change=lambda reply: {}):
        return check_text(QUERY, replace(honest, **change(honest)), tokenizer, REMEDIES)

    return run


@pytest.fixture
def answer(tokenizer):
    def run(tokens="🦀 one. Two", text="🦀 one. Two", stop=(), spare=0, stop_at_eos=True, **habits):
        ids = tokenizer.encode(tokens)
        request = Request(token_ids=(81,), max_tokens=len(ids) + spare, stop=stop, stop_at_eos=stop_at_eos)
        exchange = Exchange(0, request, Generated(ids, text), tokenizer, ApiBehaviour(**habits))
        return CheckResult("text", [*exchange.length_findings(), *exchange.text_findings()])

    return run


def test_equal_text_has_no_finding(outcome, answer):
    assert outcome().findings == []
    assert answer().findings == []
    assert answer("🦀 one.", "🦀 one", stop=(".",), spare=3).findings == []
    assert answer("a<|im_end|>", "a", spare=3, stop_at_eos=False).findings == []


@pytest.mark.parametrize(
    ("change", "code", "remedy"),
    [
        (lambda reply: {"texts": [[81, 33], reply.texts[1]]}, "tokenisation", "tokenizer"),
        (lambda reply: {"texts": [2, 2]}, "tokenisation", "tokenizer"),
        (lambda reply: {"texts": [reply.texts[0], [104, 44, 108]]}, "added-token", "tokenizer"),
        (lambda reply: {"chats": [[1, *reply.chats[0]]]}, "bos", "add_special_tokens"),
        (lambda reply: {"chats": [reply.chats[0][:-1]]}, "chat-template", "template"),
        (lambda reply: {"chats": ["there is no template"]}, "chat-template", "template"),
        (lambda reply: {"stop_tokens": frozenset()}, "stop-token", "stops"),
        (lambda reply: {"stop_tokens": frozenset({0, 2})}, "stop-token-extra", "stops"),
    ],
)
def test_a_mismatch_of_input_names_the_setting_that_mends_it(outcome, change, code, remedy):
    assert remedy in said(outcome(change=change), code, "error")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"text": "\ufffd\ufffd one. Two"}, "decoded-text"),
        ({"stop": (".",)}, "stop-string"),
        ({"stop": (".",), "stops_at_token_end": True}, "stop-string"),
        ({"spare": 5}, "stopped-early"),
        ({"spare": -1}, "too-many-tokens"),
        ({"tokens": "a<|im_end|>", "spare": 3, "stop_at_eos": False, "runs_past_eos": True}, "stopped-early"),
        ({"tokens": "a<|im_end|>b", "text": "ab"}, "stop-token"),
    ],
)
def test_a_mismatch_of_output_fails(answer, arguments, code):
    assert said(answer(**arguments), code, "error")


@pytest.mark.parametrize("stop", [(), ("нео",)])
def test_an_incremental_detokenizer_passes_wherever_its_reply_is_cut(tokenizer, stop):
    backend, stream = AutoTokenizer.from_pretrained(INSTRUCT).backend_tokenizer, DecodeStream(skip_special_tokens=True)
    ids = tokenizer.encode(" если необходимо 🦀")
    assert tokenizer.decode(ids[:7]) == " если нео\ufffd"  # One token holds a letter and half of the next.
    text = ""
    for count, token in enumerate(ids, 1):
        text += stream.step(backend, token) or ""
        served = text.split(stop[0])[0] if stop else text
        request = Request(token_ids=(81,), max_tokens=count, stop=stop)
        exchange = Exchange(0, request, Generated(ids[:count], served), tokenizer, ApiBehaviour())
        assert [*exchange.length_findings(), *exchange.text_findings()] == []
        if served != text:
            break


@pytest.mark.parametrize(
    ("count", "text", "stop", "code"),
    [
        (7, " если н", (), "decoded-text"),
        (8, " если не", (), "decoded-text"),
        (8, " если необ", ("нео",), "decoded-text"),
        (9, " если ", ("нео",), "stop-string"),
    ],
)
def test_only_tokens_that_end_inside_a_character_may_be_held_back(tokenizer, count, text, stop, code):
    ids = tokenizer.encode(" если необходимо")[:count]
    request = Request(token_ids=(81,), max_tokens=count, stop=stop)
    exchange = Exchange(0, request, Generated(ids, text), tokenizer, ApiBehaviour())
    assert [found.code for found in exchange.text_findings()] == [code]


def test_a_stop_string_within_a_token_is_only_a_warning_for_an_engine_that_looks_at_token_ends(answer):
    assert said(answer(stop=("on",)), "stop-string", "error")
    assert [found.severity for found in answer(stop=("on",), stops_at_token_end=True).findings] == ["warning"]


def test_a_chat_with_bos_twice_fails_where_the_tokenizer_adds_one(tmp_path):
    model = tiny.with_byte_fallback(tmp_path)
    tokenizer = ReferenceTokenizer(find(str(model)), None, False)
    query, right = TextQuery([], [CHAT], []), tokenizer.encode_chat(CHAT)
    assert check_text(query, TextReply([], [right]), tokenizer, REMEDIES).state == "passed"
    twice = check_text(query, TextReply([], [[tokenizer.bos, *right]]), tokenizer, REMEDIES)
    assert "BOS twice" in said(twice, "bos", "error")


def test_where_the_engine_follows_tokenizer_json_and_transformers_does_not_it_is_a_warning(outcome, tokenizer):
    assert tokenizer.encode_by_file("a  1") != tokenizer.encode("a  1")
    result = outcome(change=lambda reply: {"texts": [tokenizer.encode_by_file(text) for text in QUERY.texts]})
    assert said(result, "reference-tokenizer", "warning")
    assert not errors_in(result.findings)


@pytest.mark.parametrize("name", [n for n in SCENARIOS if n not in ("standard", "plain", "chat", *FEATURES)])
def test_a_scenario_whose_path_was_not_taken_did_not_run(name):
    workload = Workload(requests=[Request(token_ids=(1,), max_tokens=1)])
    run = Run(workload, [Generated([5], finish="length", cached_tokens=0)], [], Measurements(1), compiled=False)
    assert check_scenario(name, run).state == "not-run"
    assert check_scenario("plain", run).state == "passed"


@pytest.mark.parametrize(
    ("drops", "stop", "given", "codes"),
    [
        (True, (".",), 2, []),
        (True, (".",), 1, ["logprobs-missing"]),
        (True, (), 2, ["logprobs-missing"]),
        (False, (".",), 2, ["logprobs-missing"]),
    ],
)
def test_a_stop_string_excuses_missing_logprobs_only_where_the_engine_drops_them(tokenizer, drops, stop, given, codes):
    behaviour = ApiBehaviour(drops_stop_logprobs=drops)
    ids = tokenizer.encode("one two.")
    completion = Generated(ids, "one two", [{token: -1.0} for token in ids[:given]], "stop")
    exchange = Exchange(0, Request(token_ids=(81,), max_tokens=3, stop=stop), completion, tokenizer, behaviour)
    assert [finding.code for finding in exchange.logprob_findings()] == codes


@pytest.mark.parametrize(
    ("text", "advice"),
    [("one <|im_start|> two", "spaces_between_special_tokens"), ("one <|im_start|> too", "detokeniser")],
)
def test_spaces_around_an_added_token_are_named_only_where_nothing_else_differs(tokenizer, text, advice):
    ids = tokenizer.encode("one<|im_start|>two")
    exchange = Exchange(0, Request(token_ids=(81,), max_tokens=9), Generated(ids, text), tokenizer, ApiBehaviour())
    (finding,) = exchange.text_findings()
    assert advice in finding.message


def test_a_tokenizer_of_bytes_needs_no_vocabulary_file(tmp_path):
    model = tiny.write("llama", tmp_path)
    (model / "tokenizer.json").unlink()
    assert not find(str(model)).has_tokenizer
    ByT5Tokenizer(extra_ids=0).save_pretrained(model)
    assert ReferenceTokenizer(find(str(model)), None, False).encode("a", special=False) == [100]
