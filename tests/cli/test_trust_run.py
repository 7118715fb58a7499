"""A run folder may come from anyone: nothing that it names is run, or sent a key, without --trust-run."""

import json
import shutil

import pytest

from tests.engines.local_server import serving
from tests.stored import SAMPLES

COMMANDS = ["rerun", "bisect"]


@pytest.fixture
def mailed(tiny_model, tmp_path):
    def with_case(**fields):
        folder = tmp_path / "mailed"
        folder.mkdir()
        report = json.loads((SAMPLES / "run" / "report.json").read_text())
        (failed,) = (case for case in report["cases"] if case["verdict"] == "diverged")
        failed["case"] |= {"model": str(tiny_model), "engine_env": {}, "engine_args": {}, "workload": None} | fields
        (folder / "report.json").write_text(json.dumps(report | {"cases": [failed]}))
        return folder

    return with_case


@pytest.fixture
def program(tmp_path):
    """It leaves a file when it runs."""
    path = tmp_path / "program"
    path.write_text(f"#!/bin/sh\ntouch {tmp_path / 'ran'}\nexit 1\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"launch": "PROGRAM {model} {port}"}, "run the command"),
        ({"engine_python": "PROGRAM"}, "run the program"),
        ({"engine": "vllm@https://example.invalid/vllm.whl"}, "example.invalid/vllm.whl"),
        ({"engine_env": {"LD_PRELOAD": "/nowhere/lib.so"}}, "LD_PRELOAD"),
        ({"engine_args": {"worker_cls": "theirs.Worker"}}, "theirs.Worker"),
        ({"trust_remote_code": True}, "run the Python code of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_run_is_shown_and_not_run(cli, mailed, program, tmp_path, command, fields, shown):
    fields = json.loads(json.dumps(fields).replace("PROGRAM", str(program)))
    ran = cli(command, mailed(**fields), "--out", tmp_path / "out")
    assert (ran.code, shown in ran.text, "--trust-run" in ran.text) == (2, True, True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_no_key_goes_to_its_url(cli, mailed, tmp_path, monkeypatch, command):
    monkeypatch.setenv("PARITY_API_KEY", "a-key-of-the-reader")
    seen = []
    with serving({}, seen) as url:
        ran = cli(command, mailed(engine=url), "--out", tmp_path / "out")
    assert (ran.code, "PARITY_API_KEY" in ran.text, seen) == (2, True, [])


def test_the_flag_lets_it_run(cli, mailed, program, tmp_path):
    cli("rerun", mailed(launch=f"{program} {{model}} {{port}}"), "--trust-run", "--out", tmp_path / "out")
    assert (tmp_path / "ran").exists()


def test_ones_own_run_needs_no_flag_until_it_is_edited(cli, tiny_model, program, tmp_path):
    cli("check", tiny_model, "--launch", f"{program} {{model}} {{port}}", "--out", tmp_path / "own")
    (tmp_path / "ran").unlink()
    edited = shutil.copytree(tmp_path / "own", tmp_path / "edited") / "report.json"
    edited.write_text(edited.read_text().replace("{port}", "{port} --more"))
    assert cli("rerun", edited.parent, "--out", tmp_path / "refused").code == 2
    assert not (tmp_path / "ran").exists()
    cli("rerun", tmp_path / "own", "--out", tmp_path / "again")
    assert (tmp_path / "ran").exists()


def test_its_text_stays_text_in_the_refusal(cli, mailed, tmp_path):
    ran = cli("rerun", mailed(launch="hidden \x1b[2K\r{model} {port}"), "--out", tmp_path / "out")
    assert (ran.code, "\x1b[2K" in ran.text, "\r" in ran.text) == (2, False, False)


@pytest.mark.parametrize("field", ["format", "dtype", "scenario"])
def test_a_name_that_this_release_lacks_is_refused(cli, mailed, tmp_path, field):
    ran = cli("rerun", mailed(**{field: "../unheard-of"}), "--out", tmp_path / "out")
    assert (ran.code, "unheard-of" in ran.text) == (2, True)
