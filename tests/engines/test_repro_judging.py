"""What a standalone script makes of a reply."""

from types import SimpleNamespace

import pytest

from llm_parity.engines.repro.parts.judging import logprob_faults


@pytest.mark.parametrize(("temperature", "faults"), [(0, 1), (1, 0)])
def test_a_greedy_reply_without_log_probabilities_is_a_fault(temperature, faults):
    output = SimpleNamespace(token_ids=[5, 6], logprobs=None)
    assert logprob_faults({"sampling": {"temperature": temperature}}, output, None, 3, 15) == faults
