"""The real command, as a process."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

import llm_parity
from llm_parity.system import cache
from suites.findings import said
from suites.variants import edit_json, with_files
from tests.planted import SITE, fault
from tests.waiting import is_gone, wait_until

pytestmark = pytest.mark.engine
KEY = "s3cret-value-for-the-engine"


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)], ids=["ctrl-c", "kill"]
)
def test_a_stopped_run_keeps_its_finished_cases_and_leaves_no_process(session, small, tmp_path, stop):
    session.engines.release()
    faults, marker, out = tmp_path / "faults.json", tmp_path / "hanging", tmp_path / "out"
    command = [
        sys.executable,
        "-m",
        "llm_parity",
        "check",
        small,
        "--format",
        "as-is,bin",
        "--max-tokens",
        "2",
        "--out",
        out,
    ]
    command += [
        "--engine-env",
        f"PYTHONPATH={SITE}",
        "--engine-env",
        f"PLANTED_FILE={faults}",
        "--engine-env",
        f"MY_API_KEY={KEY}",
    ]
    faults.write_text(json.dumps([fault("hang", marker=str(marker), only_with="pytorch_model.bin")]))
    before = set(cache.area("tmp").iterdir())
    # A shell's background job ignores Ctrl-C, and so would a process that it starts.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True, "preexec_fn": as_in_a_terminal}
    with subprocess.Popen(command, **options) as harness:
        next(line for line in harness.stderr if "[2/2]" in line)
        wait_until(marker.exists)
        children = psutil.Process(harness.pid).children(recursive=True)
        addresses = {link.laddr.ip for child in children for link in child.net_connections() if link.status == "LISTEN"}
        harness.send_signal(stop)
        assert "Traceback" not in harness.stderr.read()
    assert addresses <= {"127.0.0.1", "::1"}
    wait_until(lambda: all(map(is_gone, children)) and set(cache.area("tmp").iterdir()) <= before)
    report = llm_parity.load_report(out)
    assert ([case.verdict for case in report.cases], len(report.pending), report.exit_code) == (["pass"], 1, 125)
    assert not any(KEY in path.read_text() for path in out.rglob("*.*"))


@pytest.mark.slow
def test_a_hung_engine_is_a_crash_and_the_next_case_still_runs(session, small, tmp_path):
    session.engines.release()
    options = {
        "engine_env": {"PYTHONPATH": str(SITE)},
        "engine_arg": {"additional_config": {"planted": [fault("hang")]}},
    }
    report = llm_parity.check(small, format="as-is,bin", timeout=45, out=tmp_path, **options)
    assert [case.verdict for case in report.cases] == ["crashed", "crashed"]
    assert "hung while generating" in said(report.cases[0], "crashed")
    assert (tmp_path / report.cases[0].log).read_text()


@pytest.mark.slow
def test_a_run_is_repeated_from_its_moved_folder_and_says_what_changed(cli, small, tmp_path):
    model, prompts = with_files(small, tmp_path / "model"), tmp_path / "prompts.txt"
    prompts.write_text("Bread rises because\n")
    ran = cli(
        "check",
        model,
        "--prompts",
        prompts,
        "--engine-arg",
        "load_format=dummy",
        "--max-tokens",
        4,
        "--out",
        tmp_path / "run",
    )
    assert ran.code == 1
    assert all(words in ran.text for words in ("first faulty module", "the texts part", "repeat with: parity check"))
    (case,) = json.loads((tmp_path / "run" / "report.json").read_text())["cases"]
    assert case["id"] == "model/as-is/vllm/bfloat16/standard"
    assert case["engine"]["environment"]["VLLM_NO_USAGE_STATS"] == "1"
    assert case["checkpoints"][0]["files"]["model.safetensors"] == cache.file_sha256(model / "model.safetensors")
    prompts.unlink()
    edit_json(model / "config.json", note="changed")
    again = cli("rerun", shutil.move(tmp_path / "run", tmp_path / "moved"), "--out", tmp_path / "again")
    assert (again.code, "have changed since the run: config.json" in again.text) == (1, True)
    with contextlib.chdir(tmp_path):
        assert llm_parity.load_report("again").cases[0].workload == llm_parity.load_report("moved").cases[0].workload
