"""Real `vllm serve` and real `llama-server`, on loopback."""

import sys

import pytest

from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats import gguf_file
from llm_parity.engines.registry import create
from llm_parity.runner.planning.cases import plan
from llm_parity.runner.planning.options import Options
from llm_parity.runner.record.asking import deployment_for
from suites.findings import said
from suites.variants import SMOL, edit_json, rewrite, train_adapter, with_files
from tests.needs import program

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
        session.close()
        (case,) = plan(model, Options(**options))
        engines.append(create(case, tmp_path, print))
        return engines[-1].load(deployment_for(session.prepare(case)), fresh=True).url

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
