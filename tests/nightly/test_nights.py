import json
import subprocess
import sys

import psutil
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


def test_a_ray_cluster_gives_the_verdicts_of_a_serial_run_though_a_node_is_killed(cli, small, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, this keeps Ray on loopback.
    from ray.cluster_utils import Cluster

    # Its API server asks cloud metadata addresses which cloud this is, even with usage statistics off.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *arguments, **options: None)

    matrix = write_matrix(tmp_path, small, formats=["as-is", "bin"], scenarios=["plain", "mixed-adapters"])
    assert cli("run", matrix, "--out", tmp_path / "serial").code == 1
    cluster, nodes = Cluster(), []
    try:
        for number in range(2):
            monkeypatch.setenv("PARITY_CACHE", str(tmp_path / f"cache{number}"))  # Nodes share nothing.
            options = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 2**30}
            nodes.append(cluster.add_node(**options, **({} if number else {"include_dashboard": False})))
        with started(matrix, "--ray", cluster.address, "--out", tmp_path / "spread") as harness:
            raylet = psutil.Process(nodes[1].all_processes["raylet"][0].process.pid)

            def runs_an_engine():
                return any(
                    "parity_main" in " ".join(child.cmdline())
                    for child in raylet.children(recursive=True)
                    if child.is_running()
                )

            wait_until(lambda: finished(tmp_path / "spread") and runs_an_engine(), 600)
            cluster.remove_node(nodes[1], allow_graceful=False)
            assert harness.wait(900) == 1
    finally:
        cluster.shutdown()
    serial, spread = (
        {case["id"]: (case["verdict"], case["first_fault"]) for case in finished(tmp_path / name)}
        for name in ("serial", "spread")
    )
    assert spread == serial
    assert all(list((tmp_path / f"cache{number}" / "shipped").iterdir()) for number in range(2))
