"""The messages that a template is asked to write."""

import pytest
from transformers import AutoTokenizer

from llm_parity.checkpoints.find import find
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.workloads.api import tools
from llm_parity.workloads.api.material import ApiMaterial

TURNS = "{% for turn in messages %}{{ turn.role }}:BODY<end>{% endfor %}"
TURNS += "{% if add_generation_prompt %}assistant:START{% endif %}"
CALLS = "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"


@pytest.fixture
def requests_for(tiny_model):
    def build(body, start="", context=4096, is_brief=False, can_force=True):
        loaded = AutoTokenizer.from_pretrained(tiny_model)
        loaded.chat_template = TURNS.replace("BODY", body).replace("START", start)
        tokenizer = ReferenceTokenizer(find(str(tiny_model)), None, False, loaded)
        built = tools.requests(ApiMaterial(tokenizer, (), 8, context, None, can_force), is_brief)
        return {request.label: request.left_out or tokenizer.decode([*request.forced[0]]) for request in built}

    return build


def test_the_reply_is_what_follows_the_prompt_up_to_the_end_of_the_turn(requests_for):
    written = requests_for("{{ turn.content }}" + CALLS)
    assert written["text before a call"] == 'I will save that.{"name": "save_note", "arguments": {"text": "Oslo"}}<end>'
    assert "does not write the message's reasoning" in written["reasoning"]


@pytest.mark.parametrize(
    ("body", "start", "label", "reason"),
    [
        ("{{ turn.content }}", "", "a plain call", "does not write the message's calls"),
        (CALLS.replace("turn.tool_calls or []", "(turn.tool_calls or [])[:1]"), "", "two calls", "calls"),
        (CALLS, "<think>", "a plain call", "writes a past turn otherwise"),
        (
            CALLS.replace(" | tojson }}", '.name }}"{{ call.function.arguments.text }}"'),
            "",
            "quotes in a string",
            "escaping",
        ),
    ],
)
def test_a_message_that_the_template_cannot_write_is_left_out_with_the_reason(requests_for, body, start, label, reason):
    assert reason in requests_for(body, start)[label]


def test_a_model_that_always_thinks_first_gets_reasoning_before_each_call(requests_for):
    written = requests_for(
        "{% if turn.reasoning_content %}<t>{{ turn.reasoning_content }}</t>{% endif %}" + CALLS, "<t>"
    )
    assert written["no arguments"].endswith('</t>{"name": "list_notes", "arguments": {}}<end>')


def test_a_request_that_does_not_fit_the_context_is_left_out(requests_for):
    assert "context of 40 tokens" in requests_for(CALLS, context=40)["nested values"]


def test_the_default_takes_every_message_only_where_tokens_can_be_forced(requests_for):
    assert {"long integers", "an object under a $ref"} <= requests_for(CALLS, is_brief=True).keys()
    assert list(requests_for(CALLS, is_brief=True, can_force=False)) == ["a plain call", "two calls"]


def test_thinking_is_switched_off_only_where_the_template_has_that_switch(requests_for):
    label, switch = "text with enable_thinking false", "{% if enable_thinking is false %}<t></t>{% endif %}"
    assert requests_for(switch + "{{ turn.content }}", switch)[label] == "There is nothing to save.<end>"
    assert label not in requests_for("{{ turn.content }}")
