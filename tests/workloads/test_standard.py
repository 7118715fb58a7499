"""The default workload follows the model and the engine. No engine runs."""

import pytest

from llm_parity.checkpoints.context import named_lengths
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.prepare import prepare
from llm_parity.pipeline.time_left import TimeLeft
from llm_parity.records.api import FEATURES
from llm_parity.records.workload import Workload
from llm_parity.system import hardware
from llm_parity.workloads.passages import prose
from llm_parity.workloads.scenarios import SCENARIOS
from tests import tiny


def workload_of(model, abilities=None, **options):
    return prepare(plan(model, Options(**options))[0], print, abilities=abilities).workload


def part(workload, name):
    return [request for request in workload.requests if request.part == name]


@pytest.mark.parametrize(
    ("config", "lengths"),
    [
        ({"sliding_window": 4096, "max_window_layers": 28, "sliding_window_pattern": 6}, {"sliding_window": 4096}),
        ({"sliding_window": 4096, "layer_types": ["full_attention"]}, {}),
        ({"sliding_window": None, "attention_chunk_size": 8192}, {"attention_chunk_size": 8192}),
        (
            {"rope_parameters": {"full_attention": {"original_max_position_embeddings": 512}}},
            {"original_max_position_embeddings": 512},
        ),
        (
            {"rope_parameters": {"rope_type": "linear", "factor": 2}, "max_position_embeddings": 256},
            {"max_position_embeddings": 256},
        ),
    ],
)
def test_the_lengths_that_a_config_names(config, lengths):
    assert named_lengths(config) == lengths


@pytest.mark.parametrize(("window", "length"), [(3000, 3256), (8190, None), (None, None)])
def test_a_prompt_goes_past_the_window_where_the_context_has_room(tmp_path, window, length):
    model = tiny.write("mistral", tmp_path, sliding_window=window, max_position_embeddings=8192)
    assert [len(request.token_ids) for request in part(workload_of(model), "long")] == ([length] if length else [])
    assert len(workload_of(model, scenario="long").requests[0].token_ids) == (length or 1536)


def test_long_text_does_not_repeat():
    words = prose(5000).split()
    stretches = [tuple(words[start : start + 40]) for start in range(len(words) - 40)]
    assert len(set(stretches)) == len(stretches)


def test_the_users_prompts_are_a_part_and_the_workload_is_stored_whole(tiny_model):
    workload = workload_of(tiny_model, prompts=["one", "two"])
    assert [len(request.token_ids) for request in part(workload, "prompts")] == [3, 3]
    assert {0, 257} <= set(part(workload, "vocabulary")[0].token_ids)
    assert Workload.model_validate_json(workload.model_dump_json()) == workload


def test_with_an_adapter_the_base_gets_the_same_prefix_afterwards(tiny_model):
    first, _, base = part(workload_of(tiny_model, format="lora"), "shared prefix")
    assert (first.adapter, base.adapter, base.token_ids) == (0, None, first.token_ids)
    assert base.schedule.batch > first.schedule.batch


def test_an_engine_gets_no_part_that_it_cannot_do(tiny_model):
    workload = workload_of(tiny_model, abilities=frozenset(), format="lora")
    assert {request.part for request in workload.requests} == {"prompts", "stop strings", "one token", "shared prefix"}
    assert {request.adapter for request in workload.requests} == {0}


def test_all_means_all(small, monkeypatch):
    assert {case.scenario for case in plan(small, Options(scenario="all"))} == set(SCENARIOS) - {
        "chat",
        "images",
        *FEATURES,
    }
    for has_kernels in (True, False):
        monkeypatch.setattr(hardware, "has_gpu_or_avx512", lambda answer=has_kernels: answer)
        formats = {case.format for case in plan(small, Options(format="all"))}
        assert ("fp8" in formats, "gptq" in formats) == (True, has_kernels)


def test_only_a_long_run_gets_an_estimate_and_the_first_case_corrects_it(monkeypatch):
    now = [0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    assert TimeLeft(1, [20]).opening() is None
    time_left = TimeLeft(3, [60, 60, 120])
    assert (time_left.opening(), time_left.after(0)) == ("3 cases to run, in about 4 min", "")
    now[0] = 120
    assert time_left.after(1) == " (about 6 min left)"
