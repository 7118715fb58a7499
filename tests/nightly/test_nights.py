import json
import subprocess
import sys

import pytest

import llm_parity
from llm_parity.records import bisection
from tests.planted import fault
from tests.planted.repository import Repository
from tests.waiting import wait_until

pytestmark = [pytest.mark.engine, pytest.mark.slow]


def write_matrix(folder, model, **settings):
    lines = [
        f"{key} = {value}"
        for key, value in {"models": [str(model)], "max_tokens": 4, "dtypes": ["float32"], **settings}.items()
    ]
    (folder / "matrix.toml").write_text("\n".join([*lines, 'history = "history"']))
    return folder / "matrix.toml"


def test_three_nights_show_as_pass_newly_failing_with_its_bisect_and_fixed(cli, small, tmp_path):
    repository, wrong = Repository(tmp_path / "engine"), fault("output_scale", module="model.layers.1.mlp", by=1.2)
    engine = f'[{{git = "engine", engine_env = {{PYTHONPATH = "{repository.folder}"}}}}]'
    matrix, seen, commits = write_matrix(tmp_path, small, engines=engine), [], []
    for night, changes in enumerate([[()], [(wrong,), (wrong,)], [()]]):
        commits += [repository.commit(*faults) for faults in changes]
        code = cli("run", matrix, "--out", tmp_path / f"night{night}").code
        seen.append((code, llm_parity.load_report(tmp_path / f"night{night}").changes[0].kind))
    assert seen == [(0, "new"), (1, "newly failing"), (0, "fixed")]
    found = bisection.load(tmp_path / "night1" / llm_parity.load_report(tmp_path / "night1").cases[0].bisect)
    assert (found.boundary.after, found.layers[0].module) == (commits[1], "model.layers.1.mlp")
    assert "newly failing" in (tmp_path / "night1" / "summary.md").read_text()
    assert list(llm_parity.history(tmp_path / "history").verdict) == ["pass", "diverged", "pass"]


def finished(folder):
    return json.loads((folder / "report.json").read_text())["cases"] if (folder / "report.json").exists() else []


def started(*arguments):
    return subprocess.Popen([sys.executable, "-m", "llm_parity", "run", *map(str, arguments)])


def test_a_killed_run_goes_on_without_repeating_what_it_finished(cli, small, tmp_path):
    matrix, out = write_matrix(tmp_path, small, formats=["as-is", "bin", "sharded"]), tmp_path / "out"
    with started(matrix, "--out", out) as harness:
        wait_until(lambda: finished(out))
        harness.kill()
    first = finished(out)
    ran = cli("run", matrix, "--out", out, "--jobs", 2)
    assert (ran.code, "1 cases are finished already" in ran.text, len(finished(out))) == (0, True, 3)
    assert finished(out)[:1] == first


def test_a_bisect_that_ran_out_of_time_says_so(cli, small, tmp_path):
    repository = Repository(tmp_path / "engine")
    engine = f'[{{engine_env = {{PYTHONPATH = "{repository.folder}"}}}}]'
    matrix = write_matrix(tmp_path, small, engines=engine, bisect_budget=0.001)
    for night, faults in enumerate([(), (fault("output_scale", module="model.layers.1.mlp", by=1.2),)]):
        repository.commit(*faults)
        ran = cli("run", matrix, "--out", tmp_path / f"night{night}")
    assert "bisect_budget ran out" in ran.text
