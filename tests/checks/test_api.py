"""The parts of the check `api` that need no server. tests/engines/test_api.py has the real ones."""

import json
from dataclasses import replace

import pytest
import torch

from llm_parity.checkpoints.find import find
from llm_parity.checks.api.constraints import NoReferenceError, misfit
from llm_parity.checks.api.judging import judge_api
from llm_parity.checks.api.messages import calls_difference, ending_difference, stream_difference
from llm_parity.engines.servers.replies import chunks_of, reply_in
from llm_parity.measure.sampler.likelihood import Draw, Sampler, fit
from llm_parity.measure.sampler.requests import OFF, _explaining
from llm_parity.records.api import ApiAnswers, ApiRequest, Call, Choice, Message, Replies, Reply, SamplerDesign
from llm_parity.records.finding import errors_in
from llm_parity.records.sampling import SamplerMeasurement
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.workloads.prompt_file import read_with_notes


def calling(arguments):
    return Message(calls=(Call("f", arguments, "1"),))


@pytest.mark.parametrize(
    ("got", "is_same"),
    [
        ('{"b":[1.0,true],"a":" x"}', True),
        ('{"a": "x", "b": [1, true]}', False),
        ('{"a": " x", "b": [1, 1]}', False),
        ('{"a": " x", "b": ["1", true]}', False),
        ("", False),
    ],
)
def test_arguments_are_compared_as_typed_values(got, is_same):
    assert (calls_difference(calling('{"a": " x", "b": [1, true]}'), calling(got)) is None) == is_same


def test_a_reply_with_calls_ends_by_them_and_tells_them_apart():
    one = calling("{}")
    assert ending_difference(one, Choice(one, "tool_calls")) is None
    assert "finish reason" in ending_difference(one, Choice(one, "stop"))
    assert "call ids" in ending_difference(one, Choice(Message(calls=one.calls * 2), "tool_calls"))


def test_deltas_are_joined_as_a_client_joins_them():
    deltas = [
        {"reasoning_content": "Hm\u2028"},
        {"content": "a"},
        {"tool_calls": [{"index": 0, "id": "1", "function": {"name": "f", "arguments": "{"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]},
    ]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]})
    stream = ": ping\r\n\r\n" + "".join(f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events)
    (joined,) = reply_in(chunks_of(f"{stream}data: [DONE]\n\n".encode(), True)).choices
    whole = Choice(Message("a", "Hm\u2028", calling("{}").calls), "tool_calls")
    assert joined == whole and stream_difference(whole, joined, True) is None
    assert reply_in(chunks_of(b'data: {"error": {"message": "boom"}}\n\n', True)).error
    assert reply_in(chunks_of(b"", True)).error


@pytest.mark.parametrize(
    ("kind", "value", "text", "is_finished", "fits"),
    [
        ("json", {"type": "object", "required": ["a"]}, '{"a": 1}', True, True),
        ("json", {"type": "object", "required": ["a"]}, "{}", True, False),
        ("json", {"type": "object"}, '{"a": ', False, True),
        ("json", {"type": "object"}, "Sure! {", False, False),
        ("regex", "[0-9]{3}", "12", False, True),
        ("regex", "[0-9]{3}", "12", True, False),
        ("choice", ["a+b"], "a+b", True, True),
        ("choice", ["a+b"], "aab", True, False),
    ],
)
def test_a_finished_text_must_fit_and_an_unfinished_one_must_be_able_to(kind, value, text, is_finished, fits):
    assert (misfit(kind, value, text, is_finished) is None) == fits


def test_a_schema_fetches_nothing(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    with pytest.raises(NoReferenceError):
        misfit("json", {"$ref": (tmp_path / "any.json").as_uri()}, "1", True)


def drawn_by(sampler, count=96):
    torch.manual_seed(0)
    usual, draws = 2 * torch.randn(50), []
    for at in range(count):
        output = [draw.token for draw in draws[at - at % 24 :]]
        draw = Draw(0, [1, 2, 3], output, usual + torch.randn(50), torch.full((50,), 0.01), 0.01)
        scores = sampler.scores(draw)
        token = int(scores.argmax() if sampler.is_greedy else torch.multinomial(scores.softmax(0), 1))
        draws.append(Draw(token, draw.prompt, output, draw.logits, draw.slack, draw.shift))
    return draws


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.4},
        {"top_k": 2},
        {"top_p": 0.4},
        {"min_p": 0.4},
        {"temperature": 0, "repetition_penalty": 1.8},
        {"temperature": 0, "presence_penalty": 2},
        {"temperature": 0, "frequency_penalty": 2},
        {"temperature": 0, "logit_bias": {7: 100}},
    ],
    ids=str,
)
def test_draws_fit_their_own_sampler_and_not_one_that_lacks_a_parameter(settings):
    name = [*settings][-1]
    right, lacking = Sampler(OFF | settings), Sampler(OFF | settings | {name: OFF[name]})
    assert fit(right, drawn_by(right)).holds and fit(lacking, drawn_by(lacking)).holds
    assert not fit(right, drawn_by(lacking)).holds and not fit(lacking, drawn_by(right)).holds


def sampling_errors(model, several, alone):
    """`several` and `alone` are the parameters that account for each request's tokens."""
    requests = (
        ApiRequest(feature="sampling", label="several", body={"prompt": "a", "top_k": 8, "top_p": 0.8}),
        ApiRequest(feature="sampling", label="alone", body={"prompt": "a", "top_k": 3}),
    )
    measured = [SamplerMeasurement(32, holds=False, acts_as=acts_as) for acts_as in (several, alone)]
    api = ApiAnswers([Replies([Reply(choices=[Choice(Message("b"), "stop")])])] * 2, SamplerDesign(has_extras=True))
    tokenizer = ReferenceTokenizer(find(str(model)), None, False)
    return errors_in(judge_api(requests, api, dict(enumerate(measured)), tokenizer, "sampling").result.findings)


@pytest.mark.parametrize("guess", [{"top_k": 20}, {"top_p": 0.95, "top_k": 0}], ids=str)
def test_the_request_that_sets_a_parameter_alone_says_how_it_acts(tiny_model, guess):
    (only,) = sampling_errors(tiny_model, guess, {"top_k": 0})
    assert only.message.startswith("The server ignores top_k")


@pytest.mark.parametrize(("guess", "second"), [({"top_p": 1}, "top_p"), ({}, "several")], ids=str)
def test_a_wrong_parameter_does_not_hide_a_misfit_that_it_cannot_account_for(tiny_model, guess, second):
    assert [error.where for error in sampling_errors(tiny_model, guess, {"top_k": 0})] == ["top_k", second]


def draws_at(shares, slack):
    """Each token lies at that share of a flat distribution's mass, counted from the likeliest."""
    logits = torch.linspace(0, -2, 1000)
    tokens = torch.searchsorted(logits.softmax(0).cumsum(0), shares).tolist()
    return [Draw(token, [], [], logits, torch.full_like(logits, slack), 0) for token in tokens]


@pytest.mark.parametrize(("reach", "top_p"), [(0.99, 1), (0.89, 0.9), (0.69, 0.7)])
def test_tokens_that_only_rounding_lets_into_a_nucleus_do_not_speak_for_it(reach, top_p):
    draws = draws_at(torch.linspace(0, reach, 64), slack=0.3)
    assert _explaining(Sampler(OFF | {"top_p": 0.4}), ["top_p"], draws) == {"top_p": top_p}


def test_the_likeliest_explanation_comes_first():
    draws = draws_at(torch.linspace(0, 0.85, 32), slack=0)
    sampler = Sampler(OFF | {"temperature": 0.6, "top_p": 0.9})
    assert [*_explaining(sampler, ["top_p", "temperature"], draws)] == ["temperature", "top_p"]


def test_a_tie_for_the_last_place_of_top_k_widens_the_nucleus_and_is_no_fault():
    logits = torch.tensor([2.0, 1.0, 0.5, 0.45, -9.0])
    sampler = Sampler(OFF | {"top_k": 3, "top_p": 0.8})
    assert fit(sampler, [Draw(2, [0], [], logits, torch.tensor([0.01, 0.01, 0.01, 0.1, 0.1]), 0)]).holds
    assert not fit(sampler, [Draw(2, [0], [], logits, torch.full((5,), 0.01), 0)]).holds


def test_logits_that_are_not_a_number_never_fit():
    draw = Draw(0, [0], [], torch.full((3,), torch.nan), torch.zeros(3), 0)
    assert not fit(Sampler(OFF), [draw]).holds


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.jsonl",
            '{"model": "m", "prompt": "Hi", "top_k": 2, "stream": true, "api_key": "k", "extra_body": {"dry": "x"}}',
        ),
        ("b.jsonl", '{"custom_id": "1", "body": {"prompt": "Hi", "top_k": 2, "stream": true, "dry": "x"}}'),
        ("c.csv", "\ufeffprompt,top_k,stream,dry\r\nHi,2,TRUE,x\r\n"),
    ],
)
def test_a_request_keeps_every_parameter_and_no_key(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (prompt,), _ = read_with_notes(tmp_path / name)
    assert prompt.parameters == {"top_k": 2, "stream": True, "dry": "x"}


def test_a_prompts_token_escapes_the_repetition_penalty_only_where_that_is_the_engines_design():
    draw = Draw(0, [0], [], torch.tensor([3.0, 2.0]), torch.zeros(2), 0.0)
    settings = OFF | {"temperature": 0, "repetition_penalty": 2}
    assert not fit(Sampler(settings), [draw]).holds
    assert fit(Sampler(settings, ("generated-tokens",)), [draw]).holds
    assert not fit(Sampler(settings, ("generated-tokens",)), [replace(draw, output=[0])]).holds


@pytest.mark.parametrize(
    ("settings", "convention", "usual", "by_design"),
    [
        ({"presence_penalty": 1, "frequency_penalty": 0.5}, "repetition-penalty-last", 2.0, 3.0),
        ({"logit_bias": {0: -2}}, "logit-bias-last", 3.0, 2.0),
    ],
)
def test_the_repetition_penalty_scales_only_what_an_engine_adds_before_it(settings, convention, usual, by_design):
    draw = Draw(0, [], [0, 0], torch.tensor([8.0, 2.5]), torch.zeros(2), 0.0)
    settings = OFF | {"temperature": 0, "repetition_penalty": 2} | settings
    for conventions, score in [((), usual), ((convention,), by_design)]:
        sampler = Sampler(settings, conventions)
        assert sampler.scores(draw).tolist() == [score, 2.5]
        assert fit(sampler, [draw]).holds == (score > 2.5)


@pytest.mark.parametrize(("token", "is_allowed"), [(1, True), (2, False)])
def test_top_p_before_top_k_keeps_more_tokens_and_no_more_than_k(token, is_allowed):
    draw = Draw(token, [], [], torch.tensor([0.5, 0.2, 0.16, 0.14]).log(), torch.zeros(4), 0.0)
    settings = OFF | {"top_k": 2, "top_p": 0.71}
    assert not fit(Sampler(settings), [draw]).holds
    assert fit(Sampler(settings, ("top-p-first",)), [draw]).holds == is_allowed
