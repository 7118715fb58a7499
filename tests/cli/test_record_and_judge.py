import json
import re
import shutil
import subprocess
import sys

import pytest

import llm_parity
from llm_parity.pipeline import calibration
from suites.findings import said
from suites.variants import edit_json
from tests.captures import FAULTY_MODULE, MODEL, SAMPLES, Copy
from tests.engines.local_server import Backend, serving
from tests.planted import SITE, fault, planted
from tests.stored import passing

WITHOUT_VLLM = "import sys; sys.modules['vllm'] = None; from llm_parity.cli.main import main; main()"
WITHOUT_A_REFERENCE = (
    "from llm_parity.reference.models.reference import Reference; Reference.__init__ = None; "
    "from llm_parity.cli.main import main; main()"
)


@pytest.fixture
def judge(cli, tmp_path):
    def run(folder, model=MODEL):
        return cli("judge", folder, "--model", model, "--out", tmp_path / "run")

    return run


@pytest.mark.parametrize(("name", "code", "module"), [("healthy", 0, None), ("faulty", 1, FAULTY_MODULE)])
def test_a_stored_capture_gives_an_ordinary_run_folder(judge, tmp_path, name, code, module):
    assert judge(SAMPLES / name).code == code
    (case,) = json.loads((tmp_path / "run" / "report.json").read_text())["cases"]
    assert case["first_fault"] == module
    counts = {"level": "blocks", "positions_asked": 12, "positions_compared": 12, "longest_sequence": 15}
    assert counts.items() <= case["coverage"].items()
    assert (tmp_path / "run" / "report.html").is_file()


def test_a_stored_capture_of_a_mixture_of_experts_gets_every_check(judge, tmp_path):
    folder = SAMPLES.with_name("capture-v2")
    assert judge(folder / "experts", folder / "model").code == 0
    (case,) = llm_parity.load_report(tmp_path / "run").cases
    assert (case.coverage.level, set(case.checks.values())) == ("blocks", {"passed"})


def test_a_stored_capture_with_rejected_drafts_after_a_reload_gets_every_check(judge, tmp_path):
    assert judge(SAMPLES.with_name("capture-v3") / "drafts", SAMPLES.with_name("capture-v3") / "model").code == 0
    (case,) = llm_parity.load_report(tmp_path / "run").cases
    assert (case.coverage.level, set(case.checks.values())) == ("blocks", {"passed"})


def test_a_stored_capture_with_an_adapter_gets_every_check_and_the_share_of_its_update(judge, tmp_path):
    assert judge(SAMPLES.with_name("capture-v4") / "adapter", SAMPLES.with_name("capture-v3") / "model").code == 0
    (case,) = llm_parity.load_report(tmp_path / "run").cases
    assert (set(case.checks.values()), case.metrics["update_share"]) == ({"passed"}, pytest.approx(1, abs=0.1))


@pytest.mark.parametrize(("name", "model"), [("images", "vision-model"), ("pooling", "embedder")])
def test_a_stored_capture_of_images_or_of_pooling_gets_every_check(judge, tmp_path, name, model):
    assert judge(SAMPLES.with_name("capture-v6") / name, SAMPLES.with_name("capture-v6") / model).code == 0
    (case,) = llm_parity.load_report(tmp_path / "run").cases
    assert (case.coverage.level, name in case.checks, set(case.checks.values())) == ("blocks", True, {"passed"})


def test_a_checkpoint_with_other_hashes_is_refused(judge, tmp_path):
    other = shutil.copytree(MODEL, tmp_path / "other")
    edit_json(other / "config.json", rms_norm_eps=1e-3)
    ran = judge(SAMPLES / "healthy", other)
    assert (ran.code, "the hashes of config.json differ" in ran.text) == (2, True)
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_that_is_not_where_it_was_is_asked_for(cli, tmp_path):
    ran = cli("judge", SAMPLES / "healthy", "--out", tmp_path / "run")
    assert (ran.code, "--model" in ran.text) == (2, True)


@pytest.mark.parametrize("how", ["truncated", "missing", "changed"])
@pytest.mark.parametrize("name", ["capture.json", "case.json", "index.json", "3.bin", "internals.safetensors"])
def test_a_capture_that_is_not_whole_is_refused_with_the_files_name(judge, tmp_path, name, how):
    folder = shutil.copytree(SAMPLES / "healthy", tmp_path / "copy")
    (path,) = folder.rglob(name)
    whole = path.read_bytes()
    path.unlink()
    if how != "missing":
        path.write_bytes(whole[: len(whole) // 2] if how == "truncated" else b"x" + whole[1:])
    ran = judge(folder)
    assert (ran.code, name in ran.text) == (2, True)


def test_a_capture_cannot_make_the_judge_read_other_files(judge, tmp_path):
    folder = shutil.copytree(SAMPLES / "healthy", tmp_path / "copy")
    (path,) = folder.rglob("3.bin")
    path.symlink_to(shutil.move(path, tmp_path / "elsewhere"))
    assert "leads out of the capture" in judge(folder).text


def test_a_recording_that_was_cut_short_is_no_pass(judge, tmp_path):
    folder = shutil.copytree(SAMPLES / "healthy", tmp_path / "copy")
    edit_json(folder / "capture.json", pending=["model/bin/vllm/bfloat16/plain"])
    assert judge(folder).code == 125


def test_a_newer_capture_is_refused_with_the_way_out(judge, tmp_path):
    edit_json(tmp_path / "capture.json", schema=99)
    assert "upgrade" in judge(tmp_path).text


def limit_in(result):
    return float(re.search(r"limit ([\d.]+)", said(result, "mlp-error"))[1])


def test_the_limits_are_those_of_the_machine_that_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))
    wide = passing().but(metrics={"block_score": 100, "row_score": 100, "gain_score": 100})
    calibration.store([wide], "2026-01-01")
    copy = Copy(tmp_path, "faulty")
    usual = limit_in(copy.judged())
    recorded = calibration.of_this_machine()
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "another cache"))
    copy.capture = copy.capture.but(calibration=recorded)
    assert limit_in(copy.judged()) == pytest.approx(2 * usual, rel=0.05)


def test_a_server_is_recorded_and_judged_once_it_is_gone(cli, tiny_model, tmp_path):
    with serving(Backend(tiny_model).tgi()) as url:
        ran = cli("record", tiny_model, "--engine", url, "--max-tokens", 2, "--out", tmp_path / "capture")
    assert (ran.code, "Nothing is judged yet" in ran.text) == (0, True)
    assert cli("judge", tmp_path / "capture", "--out", tmp_path / "run").code == 0


def test_an_engine_that_gives_no_answer_is_recorded_too(cli, tiny_model, tmp_path):
    dies = "sh -c 'echo ValueError: cannot read $0; exit 1' {model} {port}"
    assert cli("record", tiny_model, "--launch", dies, "--out", tmp_path / "capture").code == 125
    assert cli("judge", tmp_path / "capture", "--out", tmp_path / "run").code == 1
    assert llm_parity.load_report(tmp_path / "run").verdict == "load-failed"


def test_a_folder_that_is_no_capture_is_left_alone(cli, tiny_model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert cli("record", tiny_model, "--out", tmp_path).code == 2
    assert "is not a capture" in cli("judge", tmp_path).text
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("format_", ["as-is", "lora,bnb-nf4"])
def test_a_moved_capture_judged_without_vllm_gives_what_check_gives(check, session, small, tmp_path, format_):
    wrong = fault("output_scale", module="model.layers.2.self_attn", by=1.1)
    checked = [check(small, format=name, scenario="standard", **planted(wrong)) for name in format_.split(",")]
    session.engines.release()
    options = ["--format", format_, "--max-tokens", "8", "--engine-env", f"PYTHONPATH={SITE}"]
    options += ["--engine-arg", f"additional_config={json.dumps({'planted': [wrong]})}"]
    record = [sys.executable, "-c", WITHOUT_A_REFERENCE, "record", small, *options, "--out", tmp_path / "capture"]
    subprocess.run(record, check=True, timeout=600)
    moved, model = shutil.move(tmp_path / "capture", tmp_path / "moved"), shutil.copytree(small, tmp_path / "model")
    judge = [sys.executable, "-c", WITHOUT_VLLM, "judge", moved, "--model", model, "--out", tmp_path / "run"]
    assert subprocess.run(judge, timeout=600).returncode == 1
    for ours, theirs in zip(llm_parity.load_report(tmp_path / "run").cases, checked, strict=True):
        assert (ours.verdict, ours.first_fault) == ("diverged", "model.layers.2.self_attn")
        assert (ours.id, ours.checks, ours.coverage) == (theirs.id, theirs.checks, theirs.coverage)
        assert ours.metrics == pytest.approx(theirs.metrics, rel=0.01)
