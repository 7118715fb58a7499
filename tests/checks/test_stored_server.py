"""Verdicts on the capture of a real, compiled `vllm serve`, as it is and with one reply or one layer changed."""

from dataclasses import replace

import pytest

from llm_parity.records.api import Call, Message
from suites.findings import said
from tests.captures import SAMPLES, Copy


@pytest.fixture
def copy(tmp_path):
    return Copy(tmp_path, "server", SAMPLES.with_name("capture-v5"))


def answer_to(copy, label):
    labels = [request.label for request in copy.capture.workload.api]
    return copy.capture.outcome.api.replies[next(at for at, own in enumerate(labels) if label in own)]


def test_it_passes_with_its_layers_and_its_api(copy):
    result = copy.judged()
    assert (result.verdict, result.coverage.level, result.checks["api"]) == ("pass", "layers", "passed"), result.errors
    assert {"compiled mode", "streaming", "structured outputs", "sampling parameters"} <= set(result.coverage.paths)


def test_a_wrong_final_hidden_state_fails_the_layers(copy):
    copy.scale_rows(next(tap for tap in copy.index["taps"] if tap.startswith("model.norm")), 0, 1.2)
    assert copy.judged().checks["layers"] == "failed"


@pytest.mark.parametrize(
    ("label", "sending", "changes", "code"),
    [
        ("a plain call", 0, {"message": Message("no call")}, "tool-call-misread"),
        (
            "a plain call",
            1,
            {"message": Message(calls=(Call("save_note", '{"text": "Oslo", "count": "3"}', "1"),))},
            "tool-call-misread",
        ),
        ("a plain call", 0, {"finish": "stop"}, "tool-call-misread"),
        ("a stop string", 1, {"message": Message("The ferry")}, "stream-differs"),
        ("a stop string", 0, {"message": Message("six, and is")}, "parameter-ignored"),
        ("out of range", 0, {"message": Message("{}"), "finish": "stop"}, "constraint-broken"),
        ("ends of its ranges", 0, {"token_ids": [5, 5]}, "constraint-too-narrow"),
        ("several parameters", 0, {"token_ids": list(range(40, 56)), "logprobs": []}, "sampling-parameter"),
    ],
)
def test_a_wrong_reply_fails_the_api(copy, label, sending, changes, code):
    choices = answer_to(copy, label).replies[sending].choices
    choices[0] = replace(choices[0], **changes)
    result = copy.judged()
    assert result.verdict == "diverged" and said(result, code, "error")


def test_a_wrong_next_turn_and_a_wrong_default_fail_it(copy):
    answer_to(copy, "a plain call").prompts[1].pop()
    copy.capture.outcome.api.defaults["top_p"] = 0.9
    result = copy.judged()
    assert "the next turn" in said(result, "prompt-differs") and "top_p is 0.9" in said(result, "server-default")


def test_replies_that_are_lacking_are_no_pass(copy):
    copy.capture.outcome.api.replies.pop()
    result = copy.judged()
    assert (result.verdict, result.checks["api"]) == ("inconclusive", "not-run")
