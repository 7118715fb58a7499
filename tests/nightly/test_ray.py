"""Real Ray clusters, with all nodes on this machine."""

import socket
import subprocess
import sys

import psutil
import pytest

from tests.nightly.test_nights import finished, started, write_matrix
from tests.waiting import wait_until

pytestmark = [pytest.mark.engine, pytest.mark.slow]
NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 2**30}


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, this keeps Ray on loopback.
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")  # With it, the server that Ray forks for a client may die.
    from ray.cluster_utils import Cluster

    # Its API server asks cloud metadata addresses which cloud this is, even with usage statistics off.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *arguments, **options: None)
    empty = Cluster()
    yield empty
    empty.shutdown()


def test_a_cluster_gives_the_verdicts_of_a_serial_run_though_a_node_is_killed(
    cli, small, cluster, tmp_path, monkeypatch
):
    matrix = write_matrix(tmp_path, small, formats=["as-is", "bin"], scenarios=["plain", "mixed-adapters"])
    assert cli("run", matrix, "--out", tmp_path / "serial").code == 1
    nodes = []
    for number in range(2):
        monkeypatch.setenv("PARITY_CACHE", str(tmp_path / f"cache{number}"))  # Nodes share nothing.
        nodes.append(cluster.add_node(num_cpus=1, **NODE, **({} if number else {"include_dashboard": False})))
    with started(matrix, "--ray", cluster.address, "--out", tmp_path / "spread") as harness:
        raylet = psutil.Process(nodes[1].all_processes["raylet"][0].process.pid)

        def runs_an_engine():
            children = filter(psutil.Process.is_running, raylet.children(recursive=True))
            return any("parity_main" in " ".join(child.cmdline()) for child in children)

        wait_until(lambda: finished(tmp_path / "spread") and runs_an_engine(), 600)
        cluster.remove_node(nodes[1], allow_graceful=False)
        assert harness.wait(900) == 1
    serial, spread = (
        {case["id"]: (case["verdict"], case["first_fault"]) for case in finished(tmp_path / name)}
        for name in ("serial", "spread")
    )
    assert spread == serial
    assert all(list((tmp_path / f"cache{number}" / "shipped").iterdir()) for number in range(2))


def offer_gpu_nodes(cluster):
    """As the autoscaler does when it starts."""
    from ray._raylet import GcsClient
    from ray.core.generated.autoscaler_pb2 import ClusterConfig, NodeGroupConfig

    config = ClusterConfig(
        node_group_configs=[NodeGroupConfig(name="gpu", resources={"CPU": 2, "GPU": 1}, max_count=4)]
    )
    GcsClient(cluster.address).report_cluster_config(config.SerializeToString())


def test_by_client_a_cluster_scaled_to_zero_is_waited_for_and_gets_the_token(
    cli, small, cluster, tmp_path, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.delenv("HF_TOKEN", raising=False)
    cluster.add_node(num_cpus=0, include_dashboard=False, ray_client_server_port=port, **NODE)
    offer_gpu_nodes(cluster)
    wrapper, seen = tmp_path / "python", tmp_path / "seen"
    wrapper.write_text(f'#!/bin/sh\necho "$HF_TOKEN" > {seen}\nexec {sys.executable} "$@"\n')
    wrapper.chmod(0o755)
    matrix = write_matrix(tmp_path, small, engines=f'[{{engine_python = "{wrapper}"}}]')
    assert "float32/compiled" in cli("run", matrix, "--ray", f"ray://127.0.0.1:{port}", "--list").text

    matrix.write_text(matrix.read_text() + '\nscenarios = ["plain"]')
    with monkeypatch.context() as only_here:
        only_here.setenv("HF_TOKEN", "hf_made_up_for_this_test")
        harness = started(matrix, "--ray", f"ray://127.0.0.1:{port}", "--out", tmp_path / "run")
    with harness:
        wait_until((tmp_path / "run" / "report.json").exists)
        with pytest.raises(subprocess.TimeoutExpired):
            harness.wait(25)  # It looks every ten seconds for cases that no node can take.
        cluster.add_node(num_cpus=2, num_gpus=1, **NODE)
        assert harness.wait(600) == 0
    assert seen.read_text().strip() == "hf_made_up_for_this_test"
