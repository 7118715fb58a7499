"""Each decoder against an independent one or worked values, and what `inspect` finds in quantised files."""

import json
import shutil

import pytest
import torch
from compressed_tensors.quantization import ActivationOrdering
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats.quantised import KINDS, quantise
from llm_parity.checkpoints.inspection import inspect
from llm_parity.checkpoints.schemes.decoding import decode
from llm_parity.checkpoints.schemes.scheme import Grid, Scheme
from llm_parity.checkpoints.weights import FileWeights
from suites.variants import edit_json, rewrite
from tests import quantised
from tests.quantised import group

MODULE = "model.layers.1.mlp.down_proj"
TENSOR = f"{MODULE}.weight"
GROUPS = {
    "FP8 by tensor, static": [group("FP8")],
    "FP8 by channel": [group("FP8_DYNAMIC")],
    "FP8 by block": [group("FP8_BLOCK", block_structure=[32, 32])],
    "W8A8": [group("W8A8")],
    "W8A16": [group("W8A16", group_size=32)],
    "W4A16": [group("W4A16", group_size=32)],
    "W4A16 with zero points": [group("W4A16_ASYM", group_size=32)],
    "W4A16 in act-order": [group("W4A16", group_size=32, actorder="group")],
    "NVFP4": [group("NVFP4A16")],
    "MXFP4": [group("MXFP4A16")],
    "mixed": [group("W8A8"), group("W4A16", ["re:.*mlp"], group_size=32)],
}


def errors(folder):
    return [(found.code, found.where) for found in inspect(str(folder)) if found.severity == "error"]


def derived(kind, model):
    return formats.derive(kind, find(str(model)), str).folder


@pytest.mark.parametrize("name", GROUPS)
def test_compressed_tensors_is_decoded_as_its_library_does(tiny_model, tmp_path, cli, name):
    if "act-order" in name and "group" not in {order.value for order in ActivationOrdering}:
        pytest.skip("this release of compressed-tensors no longer writes act-order")
    folder, theirs = quantised.write(tiny_model, tmp_path / "copy", *GROUPS[name])
    weights = FileWeights(find(str(folder)))
    assert len(theirs) == 14
    for tensor, values in theirs.items():  # The library decodes FP4 in 16 bits.
        torch.testing.assert_close(weights.get(tensor), values, rtol=2**-7 if "FP4" in name else 1e-6, atol=0)
    ran = cli("inspect", folder, "--base", tiny_model)
    assert (ran.code, "Errors: 0. Warnings: 0." in ran.text) == (0, True), ran.text


@pytest.mark.parametrize("kind", KINDS)
def test_a_derived_format_holds_what_was_meant(tiny_model, kind):
    folder, original = derived(kind, tiny_model), find(str(tiny_model)).read(TENSOR)
    values = FileWeights(find(str(folder))).get(TENSOR)
    torch.testing.assert_close(values, quantise(kind, original, 64)[1])
    assert 0 < (values - original).norm() / original.float().norm() < 0.13
    assert errors(folder) == []


def words(*values):
    return torch.tensor(values, dtype=torch.int64).to(torch.int32)


def test_awq_keeps_eight_outputs_in_a_word_with_the_even_ones_first():
    parts = {None: words([0x75316420]), "qzeros": words([0x00000021]), "scales": torch.full((1, 8), 0.5)}
    values = decode(Scheme("awq", Grid("int", 4, columns=1)), (8, 1), parts)
    assert values[:, 0].tolist() == [-0.5, 0.5, 0, 1.5, 2, 2.5, 3, 3.5]


@pytest.mark.parametrize(
    ("storage", "zeros"), [("gptq", (0x77777777, 0x11111111)), ("gptq_v2", (0x88888888, 0x22222222))]
)
def test_gptq_keeps_eight_inputs_in_a_word_and_follows_its_group_index(storage, zeros):
    parts = {
        None: words([0x76543210] * 8),
        "qzeros": words(zeros[:1], zeros[1:]),
        "g_idx": words(1, 0, 1, 0, 0, 0, 1, 1),
    }
    parts["scales"] = torch.tensor([[1.0] * 8, [10.0] * 8])
    values = decode(Scheme(storage, Grid("int", 4, columns=4)), (8, 8), parts)
    assert values.tolist() == [[-20, -7, 0, -5, -4, -3, 40, 50]] * 8


def test_the_experts_of_gpt_oss_are_decoded_as_transformers_does():
    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (2, 6, 3, 16)).byte(), torch.randint(120, 130, (2, 6, 3)).byte()
    values = decode(
        Scheme("fp4-blocks", Grid("e2m1", 4, columns=32)), (2, 96, 6), {None: blocks, "weight_scale": scales}
    )
    assert values.equal(convert_moe_packed_tensors(blocks, scales).float())


def test_plain_fp8_in_blocks_that_do_not_divide_the_matrix(tiny_model, tmp_path):
    def store(table):
        for name in [name for name in table if name.endswith("_proj.weight")]:
            counts = [-(-size // 48) for size in table[name].shape]
            table[f"{name}_scale_inv"] = torch.arange(1.0, counts[0] * counts[1] + 1).view(counts)
            table[name] = torch.ones(table[name].shape).to(torch.float8_e4m3fn)

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [48, 48]}
    folder = rewrite(tiny_model, tmp_path / "copy", store, {"quantization_config": settings})
    values = FileWeights(find(str(folder))).get(TENSOR)
    assert (values[0, 47], values[0, 48], values[48, 0], values[63, 127], errors(folder)) == (1, 2, 4, 6, [])


def changed(kind, model, folder, change):
    """Keys in the files stay as they are."""
    return rewrite(derived(kind, model), folder, change)


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("w8a8", lambda table: table[f"{MODULE}.weight_scale"].zero_(), "all zero"),
        ("fp8", lambda table: table[f"{MODULE}.weight_scale"][3].fill_(torch.nan), "not finite"),
        ("fp8", lambda table: table.pop(f"{MODULE}.weight_scale"), "in no weight file"),
        ("fp8", lambda table: table.update({TENSOR: table[TENSOR].view(torch.int8)}), "is int8"),
        ("w4a16", lambda table: table.update({f"{MODULE}.weight_scale": torch.ones(64, 4)}), "has shape [64, 4]"),
        ("awq", lambda table: table.pop(f"{MODULE}.qzeros"), "qzeros"),
        ("gptq", lambda table: table.update({f"{MODULE}.qweight": table[f"{MODULE}.qweight"].T}), "has shape"),
    ],
)
def test_a_broken_tensor_is_named_with_no_original(tiny_model, tmp_path, kind, change, words):
    (found,) = inspect(str(changed(kind, tiny_model, tmp_path / "copy", change)))
    assert (found.code, found.where, words in found.message) == ("quantisation-state", TENSOR, True)


def with_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)
    return folder


def test_the_ignore_list_must_agree_with_the_tensors(tiny_model, tmp_path):
    def leave_alone(table):
        table[TENSOR] = find(str(tiny_model)).read(TENSOR)
        del table[f"{MODULE}.weight_scale"]

    folder = changed("w8a8", tiny_model, tmp_path / "copy", leave_alone)
    assert errors(folder) == [("quantisation-mismatch", TENSOR)]
    assert errors(with_settings(folder, ignore=[MODULE])) == []
    too_many = with_settings(folder, ignore=["re:.*down_proj"])
    assert errors(too_many) == [("quantisation-state", TENSOR.replace(".1.", ".0."))]


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("awq", {"quant_method": "hqq"}, "hqq"),
        ("awq", {"version": "gemv"}, "version gemv"),
        ("gptq", {"bits": 3}, "bits 3"),
        ("w8a8", {"ignore": ["re:("]}, "broken pattern"),
        ("w8a8", {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}, "location input"),
    ],
)
def test_an_unknown_scheme_names_itself(tiny_model, tmp_path, kind, changes, words):
    (found,) = inspect(str(with_settings(shutil.copytree(derived(kind, tiny_model), tmp_path / "copy"), **changes)))
    assert (found.code, words in found.message) == ("layout-unknown", True)


def against(cli, copy, original):
    findings = json.loads(cli("inspect", copy, "--base", original, "--json").text)["findings"]
    return [(found["code"], found["where"]) for found in findings]


def test_a_scale_that_is_further_off_than_its_type_explains(cli, tiny_model, tmp_path):
    copy = changed("w8a8", tiny_model, tmp_path / "copy", lambda table: table[f"{MODULE}.weight_scale"].mul_(1.02))
    assert against(cli, copy, tiny_model) == [("conversion-tensor", TENSOR)]


def smooth(table):
    for name in [name for name in table if name.endswith("post_attention_layernorm.weight")]:
        scales = torch.linspace(0.5, 2, len(table[name]))
        table[name] /= scales
        for part in ("gate", "up"):
            table[name.replace("post_attention_layernorm", f"mlp.{part}_proj")] *= scales


def rotate(table):
    rotation = torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)))[0]
    table["lm_head.weight"] = table["model.embed_tokens.weight"]
    norms = {name: table[name].float() for name in table if name.endswith("norm.weight")}
    for name, values in [(name, values.float()) for name, values in table.items()]:
        layer = name.rsplit(".", 3)[0]
        norm = (
            "model.norm" if "lm_head" in name else f"{layer}.{'post_attention' if 'mlp' in name else 'input'}_layernorm"
        )
        if name in norms:
            table[name] = torch.ones_like(table[name])
        elif "o_proj" in name or "down_proj" in name:
            table[name] = (rotation.T @ values).bfloat16()
        else:
            table[name] = (values * norms.get(f"{norm}.weight", 1) @ rotation).bfloat16()


@pytest.mark.parametrize(
    ("move", "config", "place"), [(smooth, {}, TENSOR), (rotate, {"tie_word_embeddings": False}, "model.layers.1.mlp")]
)
def test_weights_that_were_moved_on_purpose_are_judged_by_block(cli, tiny_model, tmp_path, move, config, place):
    """After a rotation every tensor is far from the original's, so only the block can be named."""
    moved = rewrite(tiny_model, tmp_path / "moved", move, config)
    assert ("weights-moved", None) in against(cli, derived("w8a8", moved), tiny_model)
    for at, (key, where) in enumerate([(f"{MODULE}.weight_scale", place), ("model.norm.weight", None)]):
        damaged = changed("w8a8", moved, tmp_path / str(at), lambda table, key=key: table[key].mul_(1.3))
        named = [place for code, place in against(cli, damaged, tiny_model) if code == "conversion-tensor"]
        assert named == [where or key]
