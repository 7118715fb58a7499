import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.bnb_library import functional
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats import gguf_file
from llm_parity.checkpoints.inspection import inspect
from llm_parity.checkpoints.weights import FileWeights, InflightWeights, _scales_as_on_cuda
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.records.finding import errors_in
from suites.variants import GPT2, SMOL

TENSOR = "model.layers.1.mlp.down_proj.weight"


def derived(name, folder):
    return formats.derive(name, find(str(folder)), print)


@pytest.mark.parametrize("name", ["safetensors", "sharded", "bin"])
def test_transformers_reads_the_same_weights_from_a_lossless_format(tiny_model, name):
    copy = derived(name, tiny_model)
    loaded, original = (
        AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (copy.folder, tiny_model)
    )
    assert all(loaded[key].equal(original[key]) for key in original)
    assert (len(copy.weight_files) > 1) == (name == "sharded")


@pytest.mark.parametrize("name", ["bnb-nf4", "bnb-int8"])
def test_a_derived_bnb_checkpoint_is_what_transformers_would_save(tiny_model, tmp_path, name):
    ours = derived(name, tiny_model)
    config = BitsAndBytesConfig.from_dict(ours.quantisation)
    AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=config).save_pretrained(tmp_path)
    theirs = find(str(tmp_path))
    assert ours.tensors.keys() == theirs.tensors.keys()
    torch.testing.assert_close(FileWeights(ours).get(TENSOR), FileWeights(theirs).get(TENSOR))


def test_inflight_and_saved_nf4_stand_for_the_same_values(tiny_model):
    saved = FileWeights(derived("bnb-nf4", tiny_model)).get(TENSOR)
    torch.testing.assert_close(InflightWeights(find(str(tiny_model)), 1).get(TENSOR), saved)


@pytest.mark.parametrize("name", formats.FORMATS)
def test_inspect_finds_no_error_in_a_derived_format(tiny_model, name):
    copy = formats.seeded_adapter(find(str(tiny_model)), 0, print) if name == "lora" else derived(name, tiny_model)
    assert not errors_in(inspect(copy.source, str(tiny_model) if copy.gguf else None))


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_inspect_finds_no_error_in_a_healthy_model_on_the_hub(name):
    assert not errors_in(inspect(name))


def test_inspect_downloads_no_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert not errors_in(inspect("distilbert/distilgpt2"))
    assert list(tmp_path.rglob("config.json"))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_changed_model_gets_a_new_entry(model):
    before = derived("bin", model).folder
    (model / "config.json").write_text((model / "config.json").read_text() + " ")
    assert derived("bin", model).folder != before


def test_a_quantised_model_is_not_quantised_again(tiny_model):
    with pytest.raises(InputError, match="quantised already"):
        formats.derive("bnb-int8", derived("bnb-nf4", tiny_model), print)


def test_a_folder_of_the_hubs_cache_stands_for_its_snapshot(model, tmp_path):
    (tmp_path / "models--a--b" / "snapshots").mkdir(parents=True)
    model.rename(tmp_path / "models--a--b" / "snapshots" / "abc123")
    assert find(str(tmp_path / "models--a--b")).revision == "abc123"


def test_a_gguf_in_bfloat16_is_judged_against_that_noise(tiny_model, tmp_path):
    gguf_file.write(find(str(tiny_model)), tmp_path, "BF16")
    (case,) = plan(tmp_path / gguf_file.FILE, Options(reference=tiny_model, engine="http://127.0.0.1:1"))
    assert case.dtype == "bfloat16"


def test_in_flight_on_a_gpu_each_scale_takes_the_nearest_code():
    scales = torch.rand(100_000, generator=torch.Generator().manual_seed(0))
    centred, codes = scales - scales.mean(), functional().create_dynamic_map()
    blocks = centred[: 390 * 256].view(-1, 256)
    largest = blocks.abs().amax(1, keepdim=True)
    nearest = codes[((blocks / largest)[..., None] - codes).abs().argmin(-1)] * largest + scales.mean()
    packed, state = functional().quantize_blockwise(centred, blocksize=256)
    on_cpu = functional().dequantize_blockwise(packed, state) + scales.mean()

    def wrong(values):
        return float(((values[: nearest.numel()] - nearest.flatten()).abs() > 1e-6).float().mean())

    assert wrong(_scales_as_on_cuda(scales)) < 1e-4 < wrong(on_cpu)
