"""Real `vllm serve`, `llama-server` and Ollama, on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

import llm_parity
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats import gguf_file
from llm_parity.engines.registry import create
from llm_parity.engines.servers.client import Client
from llm_parity.pipeline.case import prepare_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.system.processes import Child
from suites.findings import said
from suites.variants import INSTRUCT, SMOL, edit_json, rewrite, train_adapter, with_files
from tests.needs import program
from tests.planted import ENVIRONMENT, fault
from tests.waiting import wait_until

pytestmark = pytest.mark.engine
VLLM_SERVE = (
    f"{sys.executable} -m vllm.entrypoints.openai.api_server --model {{model}} --host 127.0.0.1 --port {{port}} "
    "--enforce-eager --max-model-len 1024 --kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.2"
)
EAGER = {"TORCHDYNAMO_DISABLE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


def broken(source, folder, how):
    if how == "attention dropped":
        return rewrite(source, folder, lambda table: table["model.layers.12.self_attn.o_proj.weight"].zero_())
    edit_json(with_files(source, folder) / "config.json", rope_theta=10_000)
    return folder


@pytest.fixture
def url_of(session, tmp_path):
    """Starts a server as a user would have, and gives its address."""
    engines = []

    def start(model, **options):
        session.engines.close()
        (case,) = plan(model, Options(**options))
        engines.append(create(case, tmp_path, print))
        return engines[-1].load(prepare_case(session, case).deployment, fresh=True).runner.url

    yield start
    for engine in engines:
        engine.close()


def test_llama_server_passes_on_the_right_model_and_fails_on_another(check, url_of, small, tmp_path):
    program("llama-server")
    url = url_of(small, engine="llama.cpp")
    right = check(small, engine=url, dtype="float16")
    assert (right.verdict, right.engine.name, right.checks["text"], right.checks["logits"]) == (
        "pass",
        "llama.cpp",
        "passed",
        "passed",
    )
    assert check(broken(small, tmp_path / "other", "RoPE"), engine=url, dtype="float16").checks["logits"] == "failed"


@pytest.mark.slow
def test_a_quantised_gguf_keeps_the_cost_apart_from_the_verdict(check, small):
    program("llama-server")
    result = check(small, engine="llama.cpp", format="gguf-q4_0")
    assert result.verdict == "pass"
    assert result.evidence.quantisation.kl > 10 * result.metrics["kl"]


@pytest.mark.slow
def test_arithmetic_that_the_twin_cannot_copy_gives_a_cost_and_no_judgement(check, small):
    program("llama-server")
    result = check(small, engine="llama.cpp", engine_arg={"cache_type_k": "q4_0"})
    assert (result.verdict, result.checks["logits"], result.checks["gibberish"]) == (
        "inconclusive",
        "not-run",
        "passed",
    )
    assert result.evidence.quantisation.kl > 0


@pytest.mark.slow
@pytest.mark.parametrize("how", ["attention dropped", "RoPE"])
@pytest.mark.parametrize("server", ["llama-server", "vllm serve"])
def test_a_server_that_serves_a_broken_model_fails(check, url_of, tmp_path, server, how):
    options = {"launch": VLLM_SERVE, "engine_env": EAGER}
    if server == "llama-server":
        options = program(server) and {"engine": "llama.cpp"}
    result = check(SMOL, engine=url_of(broken(SMOL, tmp_path / "broken", how), **options), max_tokens=32)
    assert (result.verdict, result.checks["logits"]) == ("diverged", "failed")


@pytest.mark.slow
def test_a_users_gguf_with_a_bad_tensor_is_located(check, small, tmp_path):
    program("llama-server")
    wrong = rewrite(small, tmp_path / "wrong", lambda table: table["model.layers.1.self_attn.o_proj.weight"].mul_(1.05))
    gguf_file.write(find(str(wrong)), tmp_path, "F16")
    result = check(tmp_path / gguf_file.FILE, engine="llama.cpp", reference=small)
    assert (result.verdict, result.first_fault) == ("diverged", "model.layers.1.self_attn")


@pytest.mark.slow
def test_vllm_serve_passes_and_is_caught_ignoring_the_adapter(check, url_of, tmp_path):
    adapter = train_adapter(SMOL, tmp_path / "adapter")
    url = url_of(SMOL, launch=f"{VLLM_SERVE} --enable-lora --lora-modules renamed={adapter}", engine_env=EAGER)
    base, tuned = check(SMOL, engine=url), check(adapter, engine=url)
    assert (base.verdict, base.engine.name, tuned.verdict) == ("pass", "vllm-serve", "pass")
    assert "under the name 'renamed'" in said(tuned, "engine-note")
    assert said(check(adapter, engine=url, served_model=SMOL), "adapter-ignored")


@pytest.mark.slow
def test_vllm_serve_that_computes_nan_is_gibberish(check, small, tmp_path):
    (tmp_path / "faults.json").write_text(json.dumps([fault("not_finite", module="model.layers.1.mlp")]))
    variables = EAGER | ENVIRONMENT | {"PLANTED_FILE": str(tmp_path / "faults.json")}
    assert "not finite" in said(check(small, launch=VLLM_SERVE, engine_env=variables), "gibberish")


@pytest.fixture
def ollama(session, tmp_path):
    """Gives a real Ollama a checkpoint, and returns the options that check it."""
    session.engines.release()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    server = Child([program("ollama"), "serve"], env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT)

    def serve(name, source, more=""):
        wait_until(lambda: Client(f"http://{address}", 5).status("/api/version"))
        (tmp_path / name).mkdir()
        gguf_file.write(find(str(source)), tmp_path / name, "F16")
        (tmp_path / name / "Modelfile").write_text(f"FROM {gguf_file.FILE}\n{more}")
        subprocess.run(["ollama", "create", name], cwd=tmp_path / name, env=variables, check=True, timeout=300)
        return {"engine": f"http://{address}", "served_model": f"{name}:latest", "dtype": "float16", "timeout": 60}

    yield serve
    server.stop()


@pytest.mark.slow
def test_ollama_passes_on_the_right_model_and_fails_on_another(check, ollama, tmp_path):
    system = "SYSTEM You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    right = llm_parity.check(INSTRUCT, **ollama("right", INSTRUCT, system))
    assert (right.exit_code, right.cases[0].coverage.level) == (0, "outputs"), right.cases[0].errors
    wrong = check(INSTRUCT, **ollama("wrong", broken(INSTRUCT, tmp_path / "broken", "RoPE"), system))
    assert (wrong.verdict, wrong.engine.name, wrong.checks["logits"]) == ("diverged", "ollama", "failed")


@pytest.mark.slow
def test_ollamas_own_choice_of_template_drops_the_default_system_prompt(check, ollama):
    result = check(INSTRUCT, **ollama("bare", INSTRUCT))
    assert (result.checks["logits"], "Modelfile" in said(result, "chat-template", "error")) == ("passed", True)


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "words"), [("pressure", "requests at once"), ("multi-turn", "3 turns")])
def test_a_server_under_pressure_and_in_conversation(check, small, scenario, words):
    program("llama-server")
    result = check(small, engine="llama.cpp", scenario=scenario)
    assert (result.verdict, words in said(result, "path-taken")) == ("pass", True), result.findings


@pytest.mark.slow
@pytest.mark.parametrize("compared", ["blocks", "outputs"])
def test_a_server_is_compared_by_its_blocks_and_a_url_by_its_outputs(cli, url_of, small, tmp_path, compared):
    program("llama-server")
    server = "llama.cpp" if compared == "blocks" else url_of(small, engine="llama.cpp")
    out = tmp_path / "run"
    ran = cli(
        "compare",
        small,
        "--engine",
        "transformers",
        "--other-engine",
        server,
        "--dtype",
        "float16",
        "--max-tokens",
        4,
        "--out",
        out,
    )
    second = llm_parity.load_report(out).cases[1]
    assert (second.evidence.comparison.compared, second.evidence.comparison.identical) == (compared, False)
    assert ran.code == 0, ran.text
