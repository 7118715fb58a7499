"""A long sequence is replayed in spans only where a span gives what the whole does."""

import pytest

from llm_parity.measure.spans import runs_in_spans
from llm_parity.records.trace import OPERANDS, Tap
from llm_parity.reference.models import passes
from llm_parity.reference.models.reference import Reference, computing
from tests import tiny
from tests.reference.test_streaming import intended


def allowed(folder, parts=OPERANDS):
    with computing():
        variant = Reference(intended(folder), ()).variant(None)
        return runs_in_spans(variant, [Tap(block, part) for block in variant.layout.attention_blocks for part in parts])


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral", "gemma2", "gemma3_text", "mixtral"])
def test_a_span_on_the_earlier_keys_and_values_equals_the_whole(model_type, tmp_path):
    assert allowed(tiny.write(model_type, tmp_path))


def test_a_model_whose_span_comes_out_otherwise_is_replayed_whole(tiny_model, monkeypatch):
    monkeypatch.setattr(passes._EarlierPositions, "get_query_offset", lambda cache, layer: 0)
    assert not allowed(tiny_model)


def test_without_the_engines_keys_there_are_no_spans(tiny_model):
    assert not allowed(tiny_model, parts=("queries",))
