"""Inspecting, mending and the reference need no code for an architecture."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.inspection import inspect
from llm_parity.errors import SetupError
from llm_parity.records.finding import errors_in
from llm_parity.records.workload import Generate, Request, Tokens, Workload
from llm_parity.reference.models.batch import Sequence
from llm_parity.reference.models.reference import Reference
from llm_parity.repair.copy import repair
from suites.architectures.seeded import seeded
from suites.architectures.shared import is_multimodal
from suites.variants import rewrite
from tests import tiny
from tests.reference.test_streaming import intended, logits, ours

SOME = ["deepseek_v3", "gemma3", "gpt_neox", "qwen3_next"]


@pytest.mark.parametrize("name", SOME)
def test_tensors_are_counted(name, tmp_path):
    assert [found for found in inspect(str(seeded(name))) if found.severity != "info"] == []
    gone = [key for key in find(str(seeded(name))).tensors if "layers.2." in key][-1]
    damaged = rewrite(seeded(name), tmp_path, lambda table: table.pop(gone))
    assert [(found.code, found.where) for found in errors_in(inspect(str(damaged)))] == [("tensor-missing", gone)]


@pytest.mark.parametrize("name", SOME)
def test_the_streamed_truth_is_what_transformers_computes_whole(name):
    kind = AutoModelForImageTextToText if is_multimodal(name) else AutoModelForCausalLM
    whole = kind.from_pretrained(seeded(name), dtype=torch.float32)
    torch.testing.assert_close(ours(intended(seeded(name)))[0], logits(whole), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma3"])
def test_a_wrappers_prefix_is_taken_off(name, tmp_path):
    def wrap(table):
        table.update({f"_orig_mod.{key}": table.pop(key) for key in list(table)})

    repair(str(rewrite(seeded(name), tmp_path / "wrapped", wrap)), tmp_path / "out")
    assert find(str(tmp_path / "out")).tensors.keys() == find(str(seeded(name))).tensors.keys()


def test_bidirectional_attention_is_not_judged_on_text_alone():
    with pytest.raises(SetupError, match="prompts with images only"):
        workload = Workload(requests=(Request(input=Tokens(token_ids=(1, 2)), task=Generate(max_tokens=1)),))
        next(Reference(intended(seeded("paligemma")), ()).batches(workload, [Sequence(0, [1, 2], 2)]))


@pytest.mark.parametrize(("model_type", "context"), [("gemma3_text", 131_072), ("llama", 8 * 131_072)])
def test_the_context_is_as_transformers_reads_the_older_rope_scaling(tmp_path, model_type, context):
    """Gemma 3 scales its global layers alone, and its config names the length after the scaling."""
    path = tiny.write(model_type, tmp_path, max_position_embeddings=131_072) / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    path.write_text(json.dumps(config | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 1e6}))
    assert find(str(tmp_path)).context == context


def test_a_gate_that_is_defined_last_is_not_taken_for_the_output_projection():
    lasts = find(str(seeded("afmoe"))).layout.last_projections
    assert {name.rpartition(".")[2] for name in lasts} == {"o_proj", "down_proj"}
