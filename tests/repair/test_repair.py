import pytest
import torch
from transformers import AutoModelForCausalLM

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.inspection import inspect
from llm_parity.errors import InputError
from llm_parity.repair import copy, merge
from llm_parity.repair.copy import repair
from llm_parity.repair.outcome import RefusedError
from suites.variants import rewrite, train_adapter
from tests import tiny
from tests.checkpoints.test_inspection import MODEL_FAULTS, renamed, zeroed


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "code",
    [
        "two-weight-sets",
        "pickled-weights",
        "stray-bin",
        "index-missing",
        "tensor-duplicated",
        "tied-head-differs",
        "config-encoding",
    ],
)
def test_a_mended_model_is_clean_and_the_original_untouched(model, tmp_path, code):
    broken = MODEL_FAULTS[code](model) or model
    before = contents(broken)
    assert "same log-probabilities" in repair(str(broken), tmp_path / "out").verification
    assert inspect(str(tmp_path / "out")) == []
    assert contents(broken) == before


def test_a_wrappers_prefix_is_taken_off(model, tmp_path):
    wrapped = rewrite(
        model, tmp_path / "wrapped", lambda table: table.update({f"_orig_mod.{k}": table.pop(k) for k in list(table)})
    )
    repair(str(wrapped), tmp_path / "out")
    assert find(str(tmp_path / "out")).tensors.keys() == find(str(model)).tensors.keys()


@pytest.mark.parametrize(
    ("training", "damage"), [({"save_embeddings": True}, None), ({}, renamed)], ids=["equal keys", "prefix"]
)
def test_an_adapter_stays_one_where_that_is_enough(tiny_model, tmp_path, training, damage):
    adapter = rewrite(train_adapter(tiny_model, tmp_path / "trained", **training), tmp_path / "adapter", damage)
    repair(str(adapter), tmp_path / "out")
    assert [finding.code for finding in inspect(str(tmp_path / "out"))] == ["adapter-folder"]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "granite"])
def test_a_merged_copy_loads_in_transformers(tmp_path, model_type):
    base = tiny.write(model_type, tmp_path / "base")
    adapter = train_adapter(
        base, tmp_path / "adapter", targets=["c_attn" if model_type == "gpt2" else "v_proj"], use_dora=True
    )
    assert "use_dora" in repair(str(adapter), tmp_path / "out").changes[0]
    assert not AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)[1]["missing_keys"]


def test_for_qlora_the_user_chooses_the_base(tiny_model, tmp_path):
    adapter, quantised = (
        train_adapter(tiny_model, tmp_path / "adapter"),
        formats.derive("bnb-nf4", find(str(tiny_model)), print),
    )
    with pytest.raises(InputError, match="--merge-into"):
        repair(str(adapter), tmp_path / "out", base=quantised.source)
    repair(str(adapter), tmp_path / "one", base=quantised.source, merge_into="dequantised")
    repair(str(adapter), tmp_path / "two", merge_into="original")
    one, two, base = (
        find(str(path)).read("model.layers.0.mlp.up_proj.weight")
        for path in (tmp_path / "one", tmp_path / "two", tiny_model)
    )
    assert two.equal(base)
    assert not one.equal(base)


def test_what_cannot_be_mended_is_refused_and_nothing_is_written(cli, model, tmp_path):
    zero = rewrite(train_adapter(model, tmp_path / "trained"), tmp_path / "zero", zeroed)
    for broken, cause in ((MODEL_FAULTS["tensor-missing"](model), "in no weight file"), (zero, "all zeros")):
        ran = cli("repair", broken, "--out", tmp_path / "new" / "out")
        assert (ran.code, cause in ran.text) == (1, True)
        assert not any((tmp_path / "new").iterdir())


def test_a_copy_that_computes_something_else_fails_verification(tiny_model, tmp_path, monkeypatch):
    write = merge.write_tensors
    monkeypatch.setattr(
        merge, "write_tensors", lambda folder, tensors: write(folder, ((k, v * torch.tensor(1.1)) for k, v in tensors))
    )
    with pytest.raises(RefusedError, match="would not compute the same"):
        repair(str(train_adapter(tiny_model, tmp_path / "adapter")), tmp_path / "out")


def test_an_interrupted_repair_leaves_nothing(model, tmp_path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(copy, "verify", interrupt)
    with pytest.raises(KeyboardInterrupt):
        repair(str(model), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [model]


def test_it_never_writes_into_the_checkpoint_or_over_anything(model):
    for out in (model, model / "mended"):
        with pytest.raises(InputError):
            repair(str(model), out)
