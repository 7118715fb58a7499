"""Prompts with images, on the real engine."""

import json

import pytest
from PIL import Image

import llm_parity
from llm_parity.records import bisection
from llm_parity.records.images import image_part
from llm_parity.system.pictures import opened
from suites.architectures.with_images import with_images
from suites.findings import said
from suites.variants import VISION, edit_json, train_adapter, with_files
from tests.planted import fault, planted

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
SMALL_SERVER = "--enforce-eager --kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.2"
FIRST_ATTENTION = "model.language_model.layers.0.self_attn"
IN_TOWER = fault("scale_in_tower", module="visual.blocks.1.mlp.down_proj", by=1.02)


@pytest.fixture(scope="module")
def qwen():
    return with_images("qwen2_5_vl")


def test_standard_checks_every_step_of_a_healthy_engine(check, qwen):
    result = check(qwen, scenario="standard", max_tokens=4, require="all")
    assert (result.verdict, result.checks["images"]) == ("pass", "passed"), result.findings
    assert "the pixels of 6 images, and 10 modules" in said(result, "images-compared")
    assert (len(result.evidence.images), "images" in result.coverage.paths) == (6, True)
    assert any("Audio and video" in line for line in result.coverage.not_covered)


@pytest.mark.parametrize(
    ("planted_fault", "first_fault", "words"),
    [
        (IN_TOWER, "model.visual.blocks.1.mlp", "too large"),
        pytest.param(fault("swapped_channels"), "processor", "swaps the red and blue channels", marks=slow),
        pytest.param(fault("resampling_filter", name="BILINEAR"), "processor", "the bilinear filter", marks=slow),
        pytest.param(fault("mrope_axes_swapped"), FIRST_ATTENTION, "order time, width, height", marks=slow),
        pytest.param(fault("images_hashed_by_size"), "processor", "serves the image of request", marks=slow),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
def test_a_planted_fault_is_located(check, qwen, planted_fault, first_fault, words):
    result = check(qwen, scenario="standard", max_tokens=4, **planted(planted_fault))
    assert result.verdict == "diverged"
    assert words in result.cause.message
    assert result.first_fault == first_fault


@slow
@pytest.mark.parametrize("name", ["gemma3", "paligemma"])
def test_a_causal_mask_for_image_tokens_is_named(check, name):
    result = check(with_images(name), scenario="images", max_tokens=2)
    assert (result.verdict, result.first_fault, result.cause.code) == ("diverged", FIRST_ATTENTION, "image-mask")


@slow
def test_a_config_without_the_sections_of_mrope_is_named(check, qwen, tmp_path):
    folder = with_files(qwen, tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    del text["rope_parameters"]["mrope_section"]
    edit_json(folder / "config.json", text_config=text)
    assert "no mrope_section" in check(folder, scenario="images").cause.message


@slow
def test_an_adapter_on_the_tower_is_missed_until_the_engine_is_told(check, qwen, tmp_path):
    targets = r".*(visual.*attn\.proj|language_model.*q_proj)"
    adapter = train_adapter(qwen, tmp_path / "adapter", target_modules=targets)
    ignored = check(adapter, scenario="images")
    assert (ignored.verdict, ignored.first_fault) == ("diverged", "model.visual.blocks.0.attn")
    assert "enable_tower_connector_lora=true" in ignored.next_step
    applied = check(adapter, scenario="images", engine_arg={"enable_tower_connector_lora": True})
    assert applied.verdict == "pass", applied.findings


@slow
def test_the_users_own_image_is_recorded_and_judged_later(cli, qwen, tmp_path):
    Image.effect_mandelbrot((120, 90), (-2, -1, 1, 1), 50).save(tmp_path / "set.png")
    content = [image_part("set.png"), {"type": "text", "text": "What is it?"}]
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": content}]}))
    options = ("--scenario", "images", "--prompts", tmp_path / "prompts.jsonl", "--max-tokens", 2)
    assert cli("record", qwen, *options, "--out", tmp_path / "capture").code == 0
    ran = cli("judge", tmp_path / "capture", "--out", tmp_path / "run")
    assert (ran.code, "the pixels of 1 images" in ran.text) == (0, True), ran.text


@slow
def test_a_server_is_given_images_through_its_chat_route(check, qwen):
    result = check(None, launch=f"vllm serve {qwen} {SMALL_SERVER}", scenario="images")
    assert (result.verdict, result.checks["images"]) == ("pass", "passed"), result.findings
    assert result.evidence.tower


@slow
def test_bisect_shrinks_the_image_and_its_script_shows_the_fault(cli, tmp_path):
    assert llm_parity.check(with_images("gemma3"), scenario="images", max_tokens=2, out=tmp_path / "run").exit_code == 1
    ran = cli("bisect", tmp_path / "run", "--out", tmp_path / "found")
    found = bisection.load(tmp_path / "found" / "bisect.json")
    assert (ran.code, len(found.requests), found.repro_confirmed, found.layers[0].proved) == (0, 1, True, True), (
        ran.text
    )
    assert "with an image of" in ran.text
    assert max(opened(found.requests[0].chat.images[0]).size) < 64
    assert "llm_parity" not in (tmp_path / "found" / "repro.py").read_text()


@slow
def test_trained_smolvlm_passes_with_no_option(session):
    session.engines.release()
    assert llm_parity.check(VISION).cases[0].checks["images"] == "passed"
