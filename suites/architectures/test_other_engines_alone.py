"""Each known fault of SGLang and llama.cpp, with that engine and transformers alone.

The engine must be far from transformers, and near it once transformers makes the same mistake.
"""

import json
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from time import sleep

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

from llm_parity.engines.llama_cpp.engine import find_program
from llm_parity.engines.servers.process import free_port
from llm_parity.engines.sglang.environments import python_for
from llm_parity.records.case import Case
from suites.architectures.converting import converted, seeded_in_ascii
from suites.architectures.seeded import seeded

PROMPT = list(range(3, 103))
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "rope_theta": 150000.0}


def without_bias_of_head(model):
    model.lm_head.bias = None


def without_norms_of_queries_and_keys(model):
    for layer in model.model.layers:
        layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()


def with_groups_scored_by_their_two_best(model):
    def choose_again(router, _, output):
        groups = output[0].softmax(-1).unflatten(-1, (router.num_group, -1))
        best = groups.topk(2).values.sum(-1).topk(router.topk_group).indices
        allowed = torch.zeros(groups.shape[:-1]).scatter(-1, best, 1)
        return output[0], *(groups * allowed[..., None]).flatten(-2).topk(router.top_k)

    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(choose_again)


def error(top, folder, mistake, prompt=PROMPT):
    config = mistake if isinstance(mistake, dict) else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **config)
    if callable(mistake):
        mistake(model)
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    return max(abs(float(expected[token]) - value) for token, value in top)


@pytest.mark.parametrize(
    ("architecture", "mistake"),
    [
        ("cohere2", {"sliding_window": 49}),
        ("cohere2_moe", {"sliding_window": 49}),
        ("gemma", {"hidden_act": "gelu"}),
        ("gptj", without_bias_of_head),
        ("minimax_m2", without_norms_of_queries_and_keys),
        ("mistral", {"sliding_window": None}),
    ],
)
def test_sglang(architecture, mistake, tmp_path):
    folder, script = seeded(architecture), Path(__file__).with_name("sglang_alone.py")
    if architecture == "gemma":  # It adds one to the norms' weights in the file's dtype, and that would hide the rest.
        folder = shutil.copytree(folder, tmp_path / "float32")
        AutoModelForCausalLM.from_pretrained(seeded(architecture), dtype=torch.float32).save_pretrained(folder)
    command = [python_for(Case(model="", engine="sglang"), print), script, folder, json.dumps(PROMPT)]
    printed = subprocess.run(command, check=True, capture_output=True, text=True, timeout=300).stdout
    top = json.loads(next(line for line in printed.splitlines() if line.startswith("[[")))
    assert error(top, folder, {}) > 10 * error(top, folder, mistake)


def test_sglang_streams_the_start_of_a_stop_string_with_split_characters():
    script = Path(__file__).with_name("sglang_stream_alone.py")
    command = [python_for(Case(model="", engine="sglang"), print), script, seeded("llama")]
    printed = subprocess.run(command, check=True, capture_output=True, text=True, timeout=300).stdout
    streamed, whole = json.loads(next(line for line in printed.splitlines() if line.startswith('["')))
    assert (streamed, whole) == ("to x京", "to ")


@contextmanager
def llama_server(file, flags="--ctx-size 512 --flash-attn off --cache-type-k f32 --cache-type-v f32"):
    command = [find_program(), "--model", file, "--port", str(port := free_port()), *flags.split()]
    with subprocess.Popen(command) as server, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client:
        try:
            for _ in range(300):
                with suppress(httpx.HTTPError):
                    client.get("/health").raise_for_status()
                    break
                sleep(0.1)
            yield client
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("architecture", "mistake"),
    [
        ("afmoe", {"mup_enabled": True, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}),
        ("deepseek_v2", with_groups_scored_by_their_two_best),
        ("exaone4", {"sliding_window": 2048}),
        ("glm", {"rms_norm_eps": 1e-5}),
        ("gpt_oss", {"rope_parameters": YARN | {"truncate": True}}),
        ("mistral", {"sliding_window": None}),
        ("qwen3_moe", {"norm_topk_prob": True}),
    ],
)
def test_llama_cpp(architecture, mistake):
    folder = seeded_in_ascii(architecture)
    with llama_server(converted(folder, "f32")) as client:
        reply = client.post("/completion", json={"prompt": PROMPT, "n_predict": 1, "n_probs": 20}).json()
    top = [(one["id"], one["logprob"]) for one in reply["completion_probabilities"][0]["top_logprobs"]]
    assert error(top, folder, {}) > 10 * error(top, folder, mistake)


def test_llama_cpps_flash_attention_loses_its_sum_when_it_decodes_after_16000_tokens():
    folder, prompt, errors = seeded_in_ascii("ministral3"), PROMPT * 160, {}
    for flash in ("on", "off"):
        with llama_server(converted(folder), f"--ctx-size 16384 --parallel 1 --flash-attn {flash}") as client:
            request = {"prompt": prompt, "n_predict": 2, "n_probs": 20, "temperature": 0}
            first, second = client.post("/completion", json=request).json()["completion_probabilities"]
        top = [(one["id"], one["logprob"]) for one in second["top_logprobs"]]
        errors[flash] = error(top, folder, {}, [*prompt, first["id"]])
    assert errors["on"] > 10 * errors["off"]


def test_llama_cpp_streams_no_text_that_it_held_back_for_a_stop_string():
    with llama_server(converted(seeded_in_ascii("llama"))) as client:
        request = {"prompt": PROMPT, "max_tokens": 4, "temperature": 0}
        text = client.post("/v1/completions", json=request).json()["choices"][0]["text"]
        request["stop"] = [text[-1] + "never"]
        assert client.post("/v1/completions", json=request).json()["choices"][0]["text"] == text
        lines = client.post("/v1/completions", json=request | {"stream": True}).text.splitlines()
    chunks = [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data: {")]
    streamed = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    assert text.startswith(streamed) and streamed != text
