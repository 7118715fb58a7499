"""The real llama-server with the shim inside, healthy and faulty."""

import json
import shlex
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import llm_parity
from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from llm_parity.engines.llama_cpp import graphs, traces
from llm_parity.engines.llama_cpp.graphs import Graph, Row
from llm_parity.engines.protocol import ProbeFailure
from llm_parity.engines.servers.dialect import Listed, Routing
from llm_parity.engines.servers.llama_cpp import LlamaServer
from llm_parity.pipeline.case import load_engine, prepare_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.records import bisection
from llm_parity.records.workload import Request
from suites.architectures.converting import converted, seeded_in_ascii, with_scaled_block
from suites.findings import said
from suites.variants import rewrite
from tests import planted, tiny
from tests.needs import program

engine, slow = pytest.mark.engine, pytest.mark.slow


@pytest.fixture(scope="module")
def llama():
    return seeded_in_ascii("llama")


@pytest.fixture
def on_llama_cpp(check):
    program("llama-server")
    return lambda model, **options: check(model, engine="llama.cpp", **options)


def serving_scaled(model, module, folder, by=1.02):
    """The server gets another file than the one that is inspected, so the fault is the engine's."""
    file = formats.derive("gguf", find(str(model)), print).source
    return {"model": str(with_scaled_block(file, module, by, folder))}


@engine
def test_a_healthy_server_passes_and_its_last_block_2_percent_too_large_is_named(on_llama_cpp, llama, tmp_path):
    healthy = on_llama_cpp(llama, scenario="standard", require="layers,layer-logits")
    assert (healthy.verdict, healthy.coverage.level) == ("pass", "blocks"), healthy.errors
    assert said(healthy, "untapped-run") and "the prefix cache" in healthy.coverage.paths
    faulty = on_llama_cpp(llama, engine_arg=serving_scaled(llama, "blk.3.ffn_down", tmp_path))
    assert (faulty.verdict, faulty.first_fault) == ("diverged", "model.layers.3.mlp")


@engine
def test_blocks_are_read_though_the_model_would_write_invalid_utf8(session, tmp_path):
    model = tiny.write("llama", tmp_path / "model", tie_word_embeddings=False)

    def prefer_lone_bytes(table):
        head = table["lm_head.weight"]
        lone_bytes = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(["þ", "ÿ"])
        head[lone_bytes] = torch.stack([1000 * head[1], -1000 * head[1]])

    program("llama-server")
    (case,) = plan(rewrite(model, tmp_path / "copy", prefer_lone_bytes), Options(engine="llama.cpp", scenario="plain"))
    loaded = load_engine(session, prepare_case(session, case))
    assert loaded.taps is not None, loaded.why_no_taps


@engine
@slow
@pytest.mark.parametrize("scenario", ["prefix-cache", "multi-turn"])
def test_the_prompt_cache_is_used_as_the_server_is_set(on_llama_cpp, llama, scenario):
    first, again = (on_llama_cpp(llama, scenario=scenario) for _ in range(2))
    assert (first.verdict, first.coverage.level) == ("pass", "blocks"), first.findings
    assert (again.verdict, said(again, "path-taken")) == ("pass", said(first, "path-taken"))
    without = on_llama_cpp(llama, scenario=scenario, engine_arg={"cache_prompt": False})
    assert (without.verdict, without.checks["scenario"]) == ("inconclusive", "not-run")


@engine
def test_a_repeated_prompt_comes_whole_from_the_cache_though_it_is_slow_to_leave(on_llama_cpp, llama, monkeypatch):
    complete_as, prompts = LlamaServer.complete_as, []

    def slow_to_repeat(server, request, *rest):
        if request.token_ids in prompts:
            time.sleep(1)
        prompts.append(request.token_ids)
        return complete_as(server, request, *rest)

    monkeypatch.setattr(LlamaServer, "complete_as", slow_to_repeat)
    case = on_llama_cpp(llama, scenario="prefix-cache")
    length = len(prompts[0])
    assert case.verdict == "pass", case.findings
    assert f"the cache supplied [0, {length - 1}, {length - 16}] tokens" in said(case, "path-taken")


def test_a_request_keeps_its_slot_though_another_has_overwritten_that_since():
    named = []

    def answer(route, body, final):
        named.append(body.get("id_slot"))
        return {"tokens": [1], "content": "", "id_slot": 3}

    server = LlamaServer(SimpleNamespace(call=answer))
    first = Request(token_ids=range(40), max_tokens=1)
    repeated = first.with_schedule(batch=1)
    server.complete_as(first, Listed("model"), None, Routing("first", "salt"))
    routing = Routing("repeated", "salt", server.slot_for(repeated, "salt"))
    server.complete_as(repeated.with_prompt([7]), Listed("model"), None, Routing("another", "salt"))
    server.complete_as(repeated, Listed("model"), None, routing)
    assert named == [None, None, 3]


def slots_read(folder, batch, *tokens_of_graphs):
    lines = [{"batch": batch}]
    for tokens in tokens_of_graphs:
        lines += [{"graph": True}, {"tap": 0, "place": 0, "origin": 0, "values": len(tokens)}]
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    np.concatenate(tokens_of_graphs).astype("f4").tofile(folder / "0.bin")
    return [[row.slot for row in graph.rows] for graph in graphs.read_graphs(folder, 0, 1)]


def test_rows_go_to_their_slots_however_the_batch_is_cut(tmp_path):
    batch = [[0, 9, 5, 1], [2, 9, 5, 1], [1, 0, 5, 0], [1, 1, 6, 1]]
    assert slots_read(tmp_path, batch, [5, 5, 5, 6]) == [[0, 2, 1, 1]]
    assert slots_read(tmp_path, batch, [5, 5], [5], [6]) == [[0, 1], [2], [1]]
    with pytest.raises(ProbeFailure, match="other tokens"):
        slots_read(tmp_path, batch, [5, 5, 5, 7])


def test_a_call_goes_to_the_request_with_its_tokens_and_a_try_to_none():
    def call(slot, tokens):
        return Graph([Row(slot, position, token, 0) for position, token in enumerate(tokens)])

    ran = [call(0, [1, 2, 9]), call(1, [1, 2, 3]), call(0, [1, 2]), call(1, [1, 2])]
    prompts = [[1, 2], [1, 2, 3], [1, 2]]
    assert [owners[0] for owners in traces.owners_of_rows(ran, prompts, prompts)] == [-1, 1, 0, 2]


def test_a_call_that_begins_in_the_cache_is_told_from_a_decode_step():
    def step(start, *tokens):
        return Graph([Row(0, start + at, token, at == len(tokens) - 1) for at, token in enumerate(tokens)])

    first_turn, next_turn, other_ending = [step(0, 1, 2), step(2, 3)], [step(3, 4, 5), step(5, 6)], [step(1, 7)]
    prompts, sequences = [[1, 2], [1, 2, 3, 4, 5], [1, 7]], [[1, 2, 3], [1, 2, 3, 4, 5, 6], [1, 7]]
    owners = traces.owners_of_rows([*first_turn, *next_turn, *other_ending], prompts, sequences)
    assert owners == [[0, 0], [0], [1, 1], [1], [2]]


def test_a_shim_that_wrote_nothing_or_met_another_layout_says_so(tmp_path):
    with pytest.raises(ProbeFailure, match="statically"):
        graphs.read_graphs(tmp_path, 0, 1)
    (tmp_path / "log.jsonl").write_text('{"batch": []}\n{"graph": false}\n')
    with pytest.raises(ProbeFailure, match="not known"):
        graphs.read_graphs(tmp_path, 0, 1)


@engine
@slow
@pytest.mark.parametrize("kind", ["gguf-q8_0", "gguf-q4_0"])
def test_a_quantised_file_is_checked_block_by_block(on_llama_cpp, small, kind):
    result = on_llama_cpp(small, format=kind)
    assert (result.verdict, result.coverage.level) == ("pass", "blocks"), result.errors


@engine
@slow
@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_a_file_of_llama_cpps_converter_is_checked_with_its_original(on_llama_cpp, kind):
    original = seeded_in_ascii("gemma2")
    result = on_llama_cpp(converted(original, kind), reference=original)
    assert (result.verdict, result.coverage.level) == ("pass", "blocks"), result.errors


@engine
@slow
def test_a_wrong_rope_base_and_a_wrong_window_are_named(on_llama_cpp, llama):
    rope = on_llama_cpp(llama, engine_arg={"rope_freq_base": 50_000})
    assert rope.first_fault == "model.layers.0.self_attn" and "rope_theta" in rope.cause.message
    assert "50,000" in rope.cause.message
    original, override = seeded_in_ascii("gemma2"), {"override_kv": "gemma2.attention.sliding_window=int:32"}
    window = on_llama_cpp(converted(original), reference=original, engine_arg=override)
    assert window.first_fault == "model.layers.0.self_attn" and "sliding_window" in window.cause.message


@engine
@slow
def test_a_fault_that_taps_hide_fails_all_the_same(on_llama_cpp, llama, tmp_path):
    source, library = Path(planted.__file__).with_name("fused.c"), tmp_path / "fused.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    result = on_llama_cpp(llama, engine_env={"LD_PRELOAD": str(library)})
    assert (result.verdict, result.cause.code) == ("diverged", "needs-fusion")


@engine
@slow
def test_without_a_compiler_the_outputs_are_checked_and_the_report_says_why(on_llama_cpp, llama, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("platform.machine", lambda: "another")  # So that no shim is cached.
    result = on_llama_cpp(llama)
    assert (result.verdict, result.coverage.level) == ("pass", "outputs")
    assert any("needs a C compiler" in finding.message for finding in result.findings)
    assert "Layers and weights, which a server's API does not show." in result.coverage.not_covered


@engine
@slow
def test_the_users_own_command_gets_the_shim_too(check, llama):
    file = formats.derive("gguf", find(str(llama)), print).source
    launch = shlex.join([program("llama-server"), "-m", file, "-c", "4096", "--port", "{port}"])
    result = check(file, reference=llama, launch=launch, scenario="standard")
    assert (result.verdict, result.coverage.level) == ("pass", "blocks"), result.errors


@engine
@slow
def test_a_capture_is_judged_later_and_a_failure_is_bisected(cli, llama, tmp_path):
    program("llama-server")
    argument = f"model={serving_scaled(llama, 'blk.1.ffn_down', tmp_path)['model']}"
    options = ("--engine", "llama.cpp", "--engine-arg", argument, "--scenario", "plain", "--max-tokens", 2)
    assert cli("record", llama, *options, "--out", tmp_path / "capture").code == 0
    assert cli("judge", tmp_path / "capture", "--out", tmp_path / "run").code == 1
    assert llm_parity.load_report(tmp_path / "run").cases[0].first_fault == "model.layers.1.mlp"
    ran = cli("bisect", tmp_path / "run", "--out", tmp_path / "found")
    assert ran.code == 0, ran.text
    found = bisection.load(tmp_path / "found" / "bisect.json")
    assert (len(found.requests), found.needs, found.repro_confirmed) == (1, ("engine-arg model",), True)


@engine
@slow
def test_compare_names_the_module_in_which_it_is_worse_than_vllm(cli, llama, tmp_path):
    argument = f"model={serving_scaled(llama, 'blk.1.ffn_down', tmp_path)['model']}"
    other = ("--other-engine", "llama.cpp", "--other-engine-arg", argument)
    ran = cli("compare", llama, *other, "--scenario", "plain", "--max-tokens", 4, "--out", tmp_path / "run")
    assert ran.code == 1, ran.text
    second = llm_parity.load_report(tmp_path / "run").cases[1]
    assert next(one.where for one in second.errors if one.code == "worse-than-first") == "model.layers.1.mlp"
