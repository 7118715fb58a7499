"""The five failures that this project was founded on."""

import pytest
import torch

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats import bnb
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.repair.copy import repair
from llm_parity.repair.outcome import RefusedError
from suites.findings import said
from suites.variants import SMOL, add_consolidated, edit_json, rewrite, train_adapter, with_files

VOCABULARY = ("q_proj", "embed_tokens", "lm_head")


class TestAWeightsNeverLoaded:
    """vllm#615: the folder held only safetensors, and the engine read only .bin."""

    @pytest.mark.parametrize("files", ["safetensors", "bin", "both"])
    def test_any_kind_of_weight_file_is_loaded(self, check, small, tmp_path, files):
        folder = rewrite(
            small, tmp_path / "model", file="model.safetensors" if files == "safetensors" else "pytorch_model.bin"
        )
        check(rewrite(small, folder) if files == "both" else folder)

    @pytest.mark.parametrize("scenario", [pytest.param("plain", marks=pytest.mark.quick), "sampled"])
    def test_no_weights_is_gibberish_with_its_cause(self, check, scenario):
        snapshot = find(SMOL).folder
        result = check(snapshot, engine_arg={"load_format": "dummy"}, scenario=scenario, expect="gibberish")
        assert "weights were not loaded" in said(result, "weights-not-loaded")


class TestBAdapterWithEmbeddings:
    """An adapter that carries lm_head.base_layer.weight and embed_tokens.base_layer.weight."""

    def test_equal_to_the_base_passes_with_a_warning(self, check, small, tmp_path):
        result = check(train_adapter(small, tmp_path / "adapter", targets=VOCABULARY))
        message = said(result, "adapter-extra-equal", "warning")
        assert "embed_tokens.base_layer.weight" in message
        assert "safe only where they equal the base" in message

    @pytest.mark.quick
    def test_changed_diverges_and_its_repair_passes(self, check, small, tmp_path):
        adapter = train_adapter(small, tmp_path / "adapter", change_rows=True, targets=VOCABULARY)
        result = check(adapter, expect="diverged")
        assert "do not delete" in said(result, "adapter-extra-changed", "error")
        assert result.first_fault == "model.embed_tokens"
        assert "cannot be stripped" in repair(str(adapter), tmp_path / "mended").changes[0]
        check(tmp_path / "mended", reference=adapter)

    @pytest.mark.parametrize(
        ("saving", "verdict"),
        [
            pytest.param({"targets": VOCABULARY}, "load-failed", id="lora-on-embeddings"),
            pytest.param({"save_embeddings": True}, "load-failed", id="save-embedding-layers"),
            pytest.param({"modules_to_save": ["embed_tokens", "lm_head"]}, "unsupported", id="modules-to-save"),
            pytest.param(
                {"trainable_token_indices": [49152, 49153], "save_embeddings": False}, "load-failed", id="tokens"
            ),
        ],
    )
    def test_larger_vocabulary_gets_the_engines_verdict_and_is_repaired(self, check, small, tmp_path, saving, verdict):
        adapter = train_adapter(small, tmp_path / "adapter", new_tokens=2, **saving)
        edit_json(adapter / "generation_config.json", eos_token_id=0, stop_strings=["<|new1|>"])
        assert "49,152 to 49,154" in said(check(adapter, expect=verdict), "adapter-vocabulary-larger", "error")
        repair(str(adapter), tmp_path / "mended")
        mended = check(tmp_path / "mended", reference=adapter, prompts=["Hello <|new0|> and"])
        assert "config-differs" not in [finding.code for finding in mended.findings]

    def test_tokens_whose_rows_were_never_saved_cannot_be_repaired(self, check, small, tmp_path):
        adapter = train_adapter(small, tmp_path / "adapter", new_tokens=2, save_embeddings=False)
        result = check(adapter, expect="diverged")
        assert "never saved" in said(result, "adapter-tokens-unsaved", "error")
        assert "--tokenizer" in said(result, "added-token")
        with pytest.raises(RefusedError, match="never saved"):
            repair(str(adapter), tmp_path / "mended")


class TestCAdapterFolder:
    """TGI 2.0.2 cannot start on a folder that has adapter_config.json and no config.json."""

    def test_base_as_a_hub_id(self, check, tmp_path):
        result = check(train_adapter(SMOL, tmp_path / "adapter"))
        assert f"This is an adapter, and its base is {SMOL}" in said(result, "adapter-folder")

    def test_base_as_a_local_path_and_its_merged_copy(self, check, small, tmp_path):
        adapter = train_adapter(small, tmp_path / "adapter")
        assert str(small) in said(check(adapter), "adapter-folder")
        repair(str(adapter), tmp_path / "merged")
        assert not find(str(tmp_path / "merged")).is_adapter
        check(tmp_path / "merged", reference=adapter)

    def test_base_that_no_longer_exists(self, check, small, tmp_path):
        adapter = train_adapter(small, tmp_path / "adapter")
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
        with pytest.raises(InputError, match="--base"):
            plan(adapter, Options())
        check(adapter, base=small)


class TestDPrequantised:
    """vllm#6861: a saved NF4 checkpoint fails to load."""

    @pytest.mark.parametrize("double", [True, False], ids=["double", "single"])
    def test_saved_nf4(self, check, small, tmp_path, double):
        bnb.write_nf4(find(str(small)), tmp_path, double)
        assert check(tmp_path, reference=small).evidence.quantisation.kl > 0

    def test_with_an_adapter_on_top(self, check, small, tmp_path):
        quantised = formats.derive("bnb-nf4", find(str(small)), print)
        check(quantised.folder, adapter=train_adapter(small, tmp_path / "adapter"))

    def test_qlora_on_the_unquantised_base(self, check, small, tmp_path):
        adapter, trained = train_adapter(small, tmp_path / "adapter"), {"reference_format": "bnb-nf4"}
        result = check(adapter, **trained, expect="diverged")
        assert "The bases differ" in said(result, "bases-differ")
        assert (str(adapter), "--merge-into", "dequantised") in [found.mend[:3] for found in result.errors]
        check(adapter, **trained, format="bnb-nf4")
        repair(str(adapter), tmp_path / "merged", merge_into="dequantised")
        check(tmp_path / "merged", reference=adapter, **trained)


class TestETwoSetsOfWeights:
    """vllm#9376: transformers' shards and Mistral's consolidated file were both read."""

    @pytest.mark.parametrize("kind", ["as-is", "bnb-inflight"])
    def test_without_an_index(self, check, small, tmp_path, kind):
        folder = add_consolidated(with_files(small, tmp_path / "model"))
        result = check(folder, format=kind, expect="load-failed")
        assert "Drop consolidated.safetensors" in said(result, "two-weight-sets", "error")
        repair(str(folder), tmp_path / "mended")
        check(tmp_path / "mended", format=kind)

    @pytest.mark.parametrize(("kind", "ranks"), [("as-is", 1), ("bnb-inflight", 1), ("bnb-inflight", 3)])
    def test_with_an_index(self, check, small, tmp_path, kind, ranks):
        if 1 < ranks > torch.cuda.device_count() > 0:
            pytest.skip(f"needs {ranks} GPUs")
        folder = add_consolidated(rewrite(small, tmp_path / "model", shard_bytes=6e7))
        # The BNB loader follows the index. The default one takes the folder for Mistral's own format.
        verdict, severity = ("load-failed", "error") if kind == "as-is" else ("pass", "warning")
        result = check(folder, format=kind, engine_arg={"tensor_parallel_size": ranks}, expect=verdict)
        assert "Drop consolidated.safetensors" in said(result, "two-weight-sets", severity)

    def test_without_an_index_under_tensor_parallelism(self, check, small, tmp_path):
        if 3 > torch.cuda.device_count() > 0:
            pytest.skip("needs 3 GPUs")
        folder = add_consolidated(with_files(small, tmp_path / "model"))
        result = check(folder, format="bnb-inflight", engine_arg={"tensor_parallel_size": 3}, expect="load-failed")
        assert "no module or parameter named 'layers'" in said(result, "load-failed")
