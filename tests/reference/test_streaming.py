"""The reference takes models apart. These tests hold it to what transformers and PEFT compute with them whole."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from peft import PeftModel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.weights import FileWeights
from llm_parity.reference.models import arithmetic, paging
from llm_parity.reference.models.batch import MOST_ROWS, Batch, Sequence, batches_of
from llm_parity.reference.models.merged import MergedWeights
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.reference.models.whole import WholeReference
from llm_parity.reference.spec import ReferenceSpec
from suites.variants import train_adapter
from tests import tiny

SEQUENCES = [list(range(5, 25)), [9, 3, 200], list(range(90, 110))]


def intended(folder):
    model = find(str(folder))
    return ReferenceSpec(model, FileWeights(model), FileWeights(model), "bfloat16", "")


def ours(meant, adapter=None):
    batch = Batch([Sequence(at, tokens, 1) for at, tokens in enumerate(SEQUENCES)])
    with computing():
        return Reference(meant, (adapter and find(str(adapter)),)).variant(0).run(batch)(np.arange(batch.starts[-1]))


def whole(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def logits(model):
    return torch.cat([model.eval()(torch.tensor([tokens])).logits[0] for tokens in SEQUENCES])


@pytest.mark.parametrize("model_type", tiny.TYPES)
def test_the_truth_is_transformers_and_the_twin_is_near_it(tmp_path, model_type):
    folder = tiny.write(model_type, tmp_path)
    truth, same_dtype = ours(intended(folder))
    torch.testing.assert_close(truth, logits(whole(folder)), atol=1e-4, rtol=1e-4)
    assert same_dtype.dtype == torch.bfloat16
    assert 1e-3 < (same_dtype - truth).norm() / truth.norm() < 0.2
    assert find(str(folder)).expected.keys() == find(str(folder)).tensors.keys()


@pytest.mark.parametrize("adapter_settings", [None, {"targets": ("q_proj", "embed_tokens"), "change_rows": True}])
def test_an_embedding_in_a_file_gives_the_same_logits(tmp_path, monkeypatch, adapter_settings):
    folder = tiny.write("llama", tmp_path / "model", tie_word_embeddings=False)
    adapter = adapter_settings and train_adapter(folder, tmp_path / "adapter", **adapter_settings)
    in_memory = ours(intended(folder), adapter)
    monkeypatch.setattr(paging, "LEAST_BYTES", 0)
    with mock.patch.object(paging.mmap, "mmap", wraps=paging.mmap.mmap) as mapped:
        paged = ours(intended(folder), adapter)
    assert mapped.call_count == 2
    assert all(map(torch.equal, in_memory, paged))


@pytest.mark.skipif(
    not arithmetic.multiplies_natively(torch.device("cpu"), torch.bfloat16, None), reason="It needs AVX-512 BF16."
)
def test_a_native_product_rounds_once_as_a_widened_one_does(monkeypatch):
    torch.manual_seed(0)
    module, rows = torch.nn.Linear(4096, 256).bfloat16().requires_grad_(False), torch.randn(64, 4096).bfloat16()
    arithmetic.imitate(module, torch.bfloat16)
    native = module(rows)
    monkeypatch.setattr(arithmetic, "multiplies_natively", lambda *arguments: False)
    assert (native != module(rows)).float().mean() < 0.002


@pytest.mark.parametrize("kind", [StreamedReference, WholeReference])
def test_the_float64_reference_does_not_round_scores_that_alibi_makes_large(tmp_path, kind):
    folder = tiny.write("bloom", tmp_path)
    tokens = torch.randint(258, (2000,), generator=torch.Generator().manual_seed(0))
    with computing():
        reference = kind(replace(intended(folder), dtype="float32"), None)
        truth, same_dtype = reference.run(Batch([Sequence(0, tokens.tolist(), 1)]))(np.arange(2000))
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
        with mock.patch("torch.nn.functional.softmax", lambda scores, dim, dtype: scores.softmax(dim)):
            exact = model(tokens[None]).logits[0]
    assert (truth - exact).norm() < 0.1 * (same_dtype - exact).norm()


ADAPTERS = {
    "patterns": {"alpha_pattern": {"v_proj": 64}, "rank_pattern": {"q_proj": 2}, "use_rslora": True},
    "dora": {"use_dora": True},
    "pissa": {"init_lora_weights": "pissa"},
    "embeddings": {"targets": ("q_proj", "embed_tokens", "lm_head"), "change_rows": True},
    "saved modules": {"modules_to_save": ["lm_head", "down_proj", "norm"], "change_rows": True},
    "trained tokens": {"trainable_token_indices": [9, 10]},
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_acts_as_in_peft_whether_kept_apart_or_merged(tiny_model, tmp_path, kind):
    adapter, base = train_adapter(tiny_model, tmp_path, **ADAPTERS[kind]), intended(tiny_model)
    wanted = logits(PeftModel.from_pretrained(whole(tiny_model), adapter))
    assert (wanted - logits(whole(tiny_model))).abs().max() > 0.01
    torch.testing.assert_close(ours(base, adapter)[0], wanted, atol=1e-4, rtol=1e-4)
    merged = replace(base, weights=MergedWeights(base, find(str(adapter))))
    torch.testing.assert_close(ours(merged)[0], wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["bnb-nf4", "bnb-int8"])
def test_the_twin_of_a_bnb_model_errs_as_much_as_bitsandbytes_does(tiny_model, name):
    folder = formats.derive(name, find(str(tiny_model)), print).folder
    truth, same_dtype = ours(intended(folder))
    real = logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16))
    assert 0.5 < (real - truth).norm() / (same_dtype - truth).norm() < 2


def test_a_layer_holds_weights_only_while_it_runs(tiny_model):
    reference = Reference(intended(tiny_model), ()).variant(None)
    projection = reference.fp32.module("model.layers.1.mlp.up_proj")
    with reference.layer(1):
        assert projection.weight.untyped_storage().nbytes() == 4 * 128 * 64
    assert projection.weight.untyped_storage().nbytes() == 4


def test_batches_are_bounded_however_many_prompts_there_are():
    batches = list(batches_of([Sequence(at, [1] * 100, 1) for at in range(100)]))
    assert max(batch.starts[-1] for batch in batches) <= MOST_ROWS
    assert sum(len(batch.sequences) for batch in batches) == 100


class LargestTensor(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.count = max(self.count, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gemma3_text"])
def test_with_a_window_or_a_soft_cap_a_long_sequence_is_right_and_needs_no_square(tmp_path, model_type):
    folder = tiny.write(model_type, tmp_path, max_position_embeddings=8192, sliding_window=700)
    tokens = torch.randint(258, (8000,), generator=torch.Generator().manual_seed(0))

    def run(length):
        batch = Batch([Sequence(0, tokens[:length].tolist(), 1)])
        with computing(), LargestTensor() as largest:
            truth = Reference(intended(folder), (), same_dtype=False).variant(None).run(batch, same_dtype=False)
            return truth(np.arange(length))[0], largest.count

    (truth, short), (_, long) = run(2000), run(8000)
    with torch.no_grad():
        torch.testing.assert_close(truth, whole(folder)(tokens[None, :2000]).logits[0], atol=1e-3, rtol=1e-3)
    assert long <= 4.5 * short
    assert long < 8000**2
