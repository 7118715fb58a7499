"""Reported faults that need a long prompt."""

import json

import pytest

from llm_parity.checkpoints.writer import write_json
from suites.findings import said
from suites.variants import with_files

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 256}


def with_rope(small, folder, context, **rope):
    """In the form that transformers 5 saves: the base is in rope_parameters alone."""
    config = json.loads((with_files(small, folder) / "config.json").read_text())
    del config["rope_theta"], config["rope_scaling"]
    settings = {"max_position_embeddings": context, "rope_parameters": {"rope_theta": 50_000.0, **rope}}
    write_json(folder / "config.json", config | settings)
    return folder


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "yarn", **ORIGINAL},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_settings_hold_past_the_original_length(check, small, tmp_path, rope):
    """vllm#44158 and #48351."""
    assert check(with_rope(small, tmp_path, 1024, **rope), scenario="long").workload.longest > 256


def test_dynamic_ntk_past_the_original_length(check, small, tmp_path):
    """vllm#55910. Once that is mended, the two sides will still differ, by policy."""
    model = with_rope(small, tmp_path, 256, rope_type="dynamic", factor=4.0)
    result = check(model, scenario="long", expect="diverged")
    assert "by policy" in said(result, "rope-policy")
    assert result.first_fault == "model.layers.0.self_attn"


def test_chunked_prefill(check, small):
    """vllm#41411."""
    assert "chunks" in said(check(small, scenario="chunked-prefill"), "path-taken")
