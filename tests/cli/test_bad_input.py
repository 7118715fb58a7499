import os
import subprocess
import sys

import pytest
import torch

import llm_parity
from suites.variants import edit_json


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def refused(cli, tmp_path):
    """Asserts exit 2, and that no engine was started."""
    engine = tmp_path / "python"
    engine.write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
    engine.chmod(0o755)

    def run(*arguments):
        ran = cli("check", "--engine-python", engine, "--out", tmp_path / "out", *arguments)
        assert ran.code == 2, ran.text
        assert not (tmp_path / "started").exists()
        assert not (tmp_path / "out").exists()
        return ran.text

    return run


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-100], "truncated"),
        ("model.safetensors", lambda data: data[:50], "truncated"),
        (
            "model.safetensors",
            lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "git lfs pull",
        ),
        ("config.json", lambda data: data[:-20], "not valid JSON"),
        ("config.json", lambda data: b"{}", "no model_type"),
        ("config.json", lambda data: data.replace(b'"hidden_size": 64', b'"hidden_size": "x"'), "hidden_size"),
        ("config.json", lambda data: b"\xef\xbb\xbf" + data, "byte order mark"),
    ],
)
def test_a_damaged_file(refused, model, file, damage, cause):
    (model / file).write_bytes(damage((model / file).read_bytes()))
    assert cause in refused(model)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--format", "safetensor"], "Did you mean 'safetensors'"),
        (["--format", "gguf"], "does not suit"),
        (["--dtype", "int4"], "Unknown dtype"),
        (["--scenario", "chat"], "no chat template"),
        (["--require", "layer"], "Did you mean 'layers'"),
        (["--engine", "vlm"], "Unknown engine"),
        (["--engine-arg", "nonsense"], "KEY=VALUE"),
        (["--max-tokens", "0"], "above zero"),
        (["--max-tokens", "999"], "context"),
        (["--prompts", "/no/such/file"], "Cannot read"),
    ],
)
def test_a_bad_option(refused, model, arguments, cause):
    assert cause in refused(model, *arguments)


def test_a_missing_path_and_an_unknown_or_gated_id(refused):
    assert "does not exist" in refused("/no/such/model")
    assert "gated" in refused("llm-parity/no-such-model")


@pytest.mark.parametrize(
    ("content", "cause"), [("\n", "no prompts"), ("x y " * 100, "longer than the context")], ids=["empty", "long"]
)
def test_bad_prompts(refused, model, tmp_path, content, cause):
    (tmp_path / "prompts").write_text(content)
    assert cause in refused(model, "--prompts", tmp_path / "prompts")


def test_a_pickle_with_code_is_refused_and_never_runs(refused, model, tmp_path):
    (model / "model.safetensors").unlink()
    torch.save({"weight": RunsCode(tmp_path / "ran")}, model / "pytorch_model.bin")
    assert "weights_only" in refused(model)
    assert not (tmp_path / "ran").exists()


def test_remote_code_needs_the_flag(model, tmp_path):
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(model / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(llm_parity.InputError, match="--trust-remote-code"):
        llm_parity.check(model, engine_python="false")
    assert not (tmp_path / "ran").exists()


def test_out_never_overwrites_what_is_not_a_run_folder(refused, model, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "report.json").write_text('{"schema": 1}')
    assert "not a run folder" in refused(model, "--out", tmp_path / "mine")
    assert "never written to" in refused(model, "--out", model / "run")
    assert (tmp_path / "mine" / "report.json").read_text() == '{"schema": 1}'


def test_an_interpreter_without_the_engine_gives_no_judgement(cli, model, tmp_path):
    ran = cli("check", model, "--engine-python", "false", "--out", tmp_path / "out")
    assert (ran.code, "--engine-python" in ran.text) == (125, True)
    assert set(llm_parity.load_report(tmp_path / "out").cases[0].checks.values()) == {"passed", "not-run"}


def test_no_install_forbids_building_an_environment(model):
    report = llm_parity.check(model, engine="vllm==0.0.1", no_install=True)
    assert (report.exit_code, "--no-install" in report.cases[0].errors[0].message) == (125, True)


def test_help_and_the_plugin_import_nothing_heavy():
    script = "import sys, llm_parity.cli.main, llm_parity.pytest_plugin; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"torch", "numpy", "pydantic", "transformers", "pandas", "httpx"}
