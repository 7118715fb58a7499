"""Reported faults of serving adapters."""

import pytest

from llm_parity.repair.copy import repair
from suites.findings import said
from suites.variants import SMOL, rewrite, train_adapter


def test_a_base_request_beside_an_adapter_request(check):
    """vllm#48421."""
    check(SMOL, scenario="mixed-adapters", engine_arg={"max_loras": 1})


@pytest.mark.quick
def test_keys_with_an_extra_prefix(check, small, tmp_path):
    """vllm#34186. Both sides ignore the adapter, and so agree."""

    def prefixed(table):
        for key in list(table):
            table[key.replace("base_model.model.", "base_model.model.language_model.")] = table.pop(key)

    adapter = rewrite(train_adapter(small, tmp_path / "trained"), tmp_path / "adapter", prefixed)
    assert "the adapter has no effect" in said(check(adapter, expect="diverged"), "adapter-key-unmatched", "error")
    repair(str(adapter), tmp_path / "mended")
    check(tmp_path / "mended", reference=tmp_path / "trained")


@pytest.mark.parametrize(
    "scaling",
    [{"alpha_pattern": {"v_proj": 64}}, {"rank_pattern": {"v_proj": 2}}, {"use_rslora": True}],
    ids=lambda scaling: next(iter(scaling)),
)
def test_the_adapters_scale(check, small, tmp_path, scaling):
    """The patterns are ignored by old releases of vLLM; rsLoRA is vllm#10798."""
    check(train_adapter(small, tmp_path, **scaling))


def test_dora_is_refused(check, small, tmp_path):
    """vllm#6983."""
    assert "DoRA" in said(check(train_adapter(small, tmp_path, use_dora=True), expect="unsupported"), "unsupported")


def test_prompt_logprobs_with_an_adapter_in_a_batch(check, small):
    check(small, format="lora", scenario="prompt-logprobs")


def test_the_adapter_acts_in_prefill_and_in_decode(check, small):
    """tgi#2180."""
    blocks = check(small, format="lora").evidence.blocks
    assert all(block.prefill is not None and block.decode is not None for block in blocks)


@pytest.mark.parametrize("scenario", ["prefix-cache", "adapter-reload"])
def test_the_prefix_cache_does_not_outlive_its_adapter(check, small, scenario):
    """vllm#30931, and vllm#42125."""
    check(small, format="lora", scenario=scenario)
