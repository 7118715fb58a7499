"""The user's own command for vLLM's server, for real."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading

import httpx
import psutil
import pytest

import llm_parity
from llm_parity.engines.servers.process import free_port
from llm_parity.pipeline.case import load_engine, prepare_case, record_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from llm_parity.records import bisection
from llm_parity.records.trace import ranks_in
from suites.findings import said
from suites.variants import shallow, train_adapter
from tests import tiny
from tests.planted import DIALS, fault
from tests.waiting import is_gone, wait_until

pytestmark = [pytest.mark.engine, pytest.mark.slow]
KEY, TOKEN = "k3y", "hunter2-secret-9731"
SMALL = "--max-model-len 512 --kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.2"
QUICK = "TORCHDYNAMO_DISABLE=1 VLLM_ENABLE_V1_MULTIPROCESSING=0"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """A folder with two adapters, a chat template, and the config that serves them."""
    folder, base = tmp_path_factory.mktemp("deployment"), shallow()
    train_adapter(base, folder / "legal")
    train_adapter(base, folder / "medical", targets=("o_proj", "down_proj"))
    (folder / "chat.jinja").write_text("{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}")
    settings = {
        "model": str(base),
        "host": "0.0.0.0",
        "port": free_port(),
        "api-key": KEY,
        "hf-token": TOKEN,
        "enable-prefix-caching": True,
        "enable-chunked-prefill": True,
        "max-num-batched-tokens": 64,
        "max-num-seqs": 16,
        "enable-lora": True,
        "max-loras": 2,
        "lora-modules": ["law=legal", "med=medical"],
        "chat-template": "chat.jinja",
    }
    (folder / "serve.yaml").write_text("".join(f"{name}: {json.dumps(value)}\n" for name, value in settings.items()))
    return folder


@pytest.fixture
def command(deployment, monkeypatch):
    monkeypatch.chdir(deployment)
    return f"{QUICK} vllm serve --config serve.yaml {SMALL}"


def test_a_yaml_config_is_checked_as_it_is_and_its_secrets_reach_no_file(cli, command, tmp_path):
    ran = cli("check", "--launch", command, "--max-tokens", 8, "--out", tmp_path)
    *alone, together = llm_parity.load_report(tmp_path).cases
    assert (ran.code, len(alone), together.cause.code) == (1, 2, "adapter-leaked"), ran.text
    assert (alone[0].coverage.level, alone[0].checks["weights"]) == ("blocks", "passed")
    assert {"the prefix cache", "chunked prefill"} <= set(alone[0].coverage.paths)
    assert any("bound to loopback" in finding.message for finding in together.findings)
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()).decode(errors="replace")
    assert not [secret for secret in (f"'{KEY}'", f'"{KEY}"', TOKEN) if secret in written + ran.text]


def test_the_same_server_by_its_url(session, check, command, deployment, tmp_path, monkeypatch):
    session.engines.close()
    with Session() as own:
        prepared = prepare_case(own, plan(None, Options(launch=command, scenario="plain", max_tokens=16))[0])
        url = load_engine(own, prepared).runner.url
        headers, is_done = {"Authorization": f"Bearer {KEY}"}, threading.Event()
        assert httpx.post(f"{url}/collective_rpc", json={}, headers=headers).status_code == 404

        def other_client():
            while not is_done.is_set():
                body = {"model": "law", "prompt": [4242] * 9, "max_tokens": 20, "ignore_eos": True}
                httpx.post(f"{url}/v1/completions", json=body, headers=headers, timeout=60).raise_for_status()

        (thread := threading.Thread(target=other_client)).start()
        capture = record_case(own, prepared, tmp_path)
        is_done.set()
        thread.join()
        (rank,) = ranks_in(tmp_path)
        lengths = [len(request.token_ids) + request.max_tokens - 1 for request in capture.workload.requests]
        assert (len(rank.rows), 4242 in rank.rows[:, 3]) == (sum(lengths), False)

        monkeypatch.setenv("PARITY_API_KEY", KEY)
        leaking = check(shallow(), engine=url, scenario="standard", max_tokens=32)
        assert said(leaking, "adapter-leaked"), leaking.metrics
        assert check(deployment / "legal", engine=url, scenario="prefix-cache", require="available").verdict == "pass"
        later = train_adapter(shallow(), tmp_path / "later", lora_alpha=8, targets=("q_proj", "v_proj", "k_proj"))
        assert "is not later" in said(
            check(later, engine=url, served_model="law", scenario="standard"), "adapter-differs"
        )


def test_killing_the_harness_leaves_no_server(session, command, tmp_path):
    session.engines.close()
    harness = psutil.Popen([sys.executable, "-m", "llm_parity", "check", "--launch", command, "--out", tmp_path])
    try:
        wait_until(lambda: any(child.net_connections("tcp") for child in harness.children(recursive=True)), 300)
        wait_until(lambda: any("EngineCor" in child.name() for child in harness.children(recursive=True)), 300)
        children = harness.children(recursive=True)
        listening = [c.laddr.ip for child in children for c in child.net_connections("tcp") if c.status == "LISTEN"]
        assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    finally:
        os.kill(harness.pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, children)))


def test_bisect_finds_the_one_flag_among_ten_and_writes_a_script_that_stands_alone(cli, tmp_path):
    model = tiny.write("llama", tmp_path / "model", head_dim=64)
    planted = fault("dial", module="model.layers.1.mlp", by=2, when={"cache_config.block_size": 64})
    (tmp_path / "faults.json").write_text(json.dumps([planted]))
    variables = DIALS | {"PLANTED_FILE": tmp_path / "faults.json", "VLLM_CPU_KVCACHE_SPACE": 1}
    flags = "--max-model-len 200 --seed 1 --max-num-seqs 8 --block-size 64 --no-enable-prefix-caching --max-logprobs 10"
    flags += " --served-model-name mine --max-num-batched-tokens 256 --generation-config vllm --disable-log-stats"
    prefix = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    launch = f"{QUICK} {prefix} vllm serve {model} --enforce-eager {flags}"
    assert (
        cli("check", "--launch", launch, "--scenario", "plain", "--max-tokens", 4, "--out", tmp_path / "run").code == 1
    )
    ran = cli("bisect", tmp_path / "run", "--budget", 3000)
    (path,) = (tmp_path / "run").rglob(bisection.RESULT)
    found = bisection.load(path)
    assert [need for need in found.needs if need.startswith("--")] == ["--block-size"], ran.text
    assert set(found.case.launch_args) == {"model", "enforce_eager", "block_size", "dtype"}
    assert found.repro_confirmed and "llm_parity" not in (path.parent / bisection.REPRO).read_text()
    (tmp_path / "faults.json").write_text("[]")
    assert subprocess.run([sys.executable, path.parent / bisection.REPRO], timeout=600).returncode == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--no-such-flag", "vLLM refuses"), ("--dtype float16", "sets the dtype"), ("--headless", "serves no HTTP")],
)
def test_a_command_that_cannot_be_checked_is_refused_before_it_starts(cli, tiny_model, flags, words):
    ran = cli("check", "--launch", f"vllm serve {tiny_model} {flags}", "--dtype", "float32")
    assert (ran.code, words in ran.text) == (2, True), ran.text
