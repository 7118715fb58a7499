import json
import os
import re
import subprocess
import sys

import pytest

import llm_parity
from llm_parity.bisect.fault import Fault
from llm_parity.bisect.layers import prove
from llm_parity.bisect.screening import screened
from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from llm_parity.engines.vllm.environments import python_for
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.records import bisection
from llm_parity.records.case import Case
from suites.findings import said
from suites.variants import train_adapter
from tests.planted import ENVIRONMENT, fault, planted
from tests.planted.repository import Repository

pytestmark = pytest.mark.engine
slow = pytest.mark.slow


@pytest.fixture
def bisected(cli, tmp_path):
    def run(model, *arguments, **options):
        assert llm_parity.check(model, out=tmp_path / "run", **{"max_tokens": 2} | options).exit_code == 1
        ran = cli("bisect", tmp_path / "run", *arguments, "--out", tmp_path / "found")
        assert ran.code == 0, ran.text
        return bisection.load(tmp_path / "found" / "bisect.json")

    return run


@slow
def test_a_leaking_adapter_shrinks_to_two_requests(bisected, small, tmp_path):
    found = bisected(small, scenario="mixed-adapters", dtype="float32")
    assert sorted(request.adapter is None for request in found.requests) == [False, True]
    assert max(len(request.token_ids) + request.max_tokens for request in found.requests) <= 8
    assert ({"adapter", "batching"} == set(found.needs), found.rate, found.repro_confirmed) == (True, 1, True)
    assert "repro.py" in (tmp_path / "found" / "issue.md").read_text()


@slow
def test_two_faults_are_both_named_and_proved_and_a_late_one_sets_the_length(bisected, cli, small, tmp_path):
    late = fault("output_scale", module="model.layers.1.mlp", by=1.5, from_position=200)
    head = fault("zero_query_head", module="model.layers.2.self_attn", head=4)
    found = bisected(small, **planted(late, head, max_num_seqs=32))
    assert [(len(request.token_ids), request.max_tokens) for request in found.requests] == [(201, 1)]
    assert found.needs == ("engine-arg additional_config", "engine-env PYTHONPATH")
    assert [(blame.module, blame.proved) for blame in found.layers] == [
        ("model.layers.1.mlp", True),
        ("model.layers.2.self_attn", True),
    ]
    assert "down_proj" in found.layers[0].parts[0]
    assert "attention head 4:" in found.layers[1].parts[0]
    assert cli("bisect", tmp_path / "run", "--budget", 0, "--out", tmp_path / "found").code == 125
    assert cli("bisect", tmp_path / "run", "--out", tmp_path / "found").code == 0
    again = bisection.load(tmp_path / "found" / "bisect.json")
    assert all(trial.cached for trial in again.trials if trial.stage in ("workload", "options"))


@slow
def test_git_finds_the_bad_commit_past_one_that_does_not_build(bisected, small, tmp_path):
    repository, wrong = Repository(tmp_path / "engine"), fault("output_scale", module="model.layers.1.mlp", by=1.2)
    commits = [repository.commit(*faults, builds=at != 3) for at, faults in enumerate([(), (), *[(wrong,)] * 4])]
    arguments = ("--git", repository.folder, "--good", commits[0], "--bad", "HEAD", "--build", repository.build)
    found = bisected(small, *arguments, engine_env={"PYTHONPATH": repository.folder}, dtype="float32")
    assert found.boundary == bisection.Boundary(before=commits[1], after=commits[2], change="broke")
    assert [trial.change for trial in found.trials if trial.outcome == "skipped"] == [commits[3]]
    assert repository.git("worktree", "list").count("\n") == 0


@slow
def test_versions_names_the_release_that_mended_alpha_pattern(bisected, small, tmp_path):
    adapter = train_adapter(small, tmp_path / "adapter", alpha_pattern={"v_proj": 64})
    found = bisected(adapter, "--versions", "0.27.1..0.32.0", engine="vllm==0.27.1", dtype="float32")
    assert (found.boundary.change, found.boundary.untested) == ("fixed", ())
    assert sum(trial.stage == "versions" for trial in found.trials) <= 5
    for version, code in ((found.boundary.before, 1), (found.boundary.after, 0)):
        python = python_for(Case(model="", engine=f"vllm=={version}"), print)
        assert subprocess.run([python, tmp_path / "found" / "repro.py"], timeout=600).returncode == code


def test_fuzzing_finds_the_leak_with_no_hint(cli, small, tmp_path):
    adapter = train_adapter(small, tmp_path / "adapter")
    assert cli("fuzz", adapter, "--dtype", "float32", "--out", tmp_path / "run").code == 1
    (case,) = llm_parity.load_report(tmp_path / "run").cases
    assert said(case, "adapter-leaked")
    assert len(case.workload.requests) == 2


@slow
def test_300_examples_raise_no_alarm_on_a_healthy_engine(cli, small, tmp_path):
    assert cli("fuzz", small, "--examples", 300, "--out", tmp_path).code == 0
    assert said(llm_parity.load_report(tmp_path).cases[0], "fuzzed", "info")
    assert len(next(tmp_path.glob("logs/*.jsonl")).read_text().splitlines()) == 300


@slow
def test_repro_py_shows_a_fault_that_needs_variables_in_a_clean_shell(bisected, small, tmp_path):
    found = bisected(small, **planted(fault("output_scale", module="model.layers.1.mlp", by=1.5)), dtype="float32")
    shell = {name: os.environ[name] for name in ("PATH", "HOME")}
    ran = subprocess.run([sys.executable, "repro.py"], cwd=tmp_path / "found", env=shell, timeout=600)
    assert (found.repro_confirmed, ran.returncode) == (True, 1)
    script, issue = ((tmp_path / "found" / name).read_text() for name in ("repro.py", "issue.md"))
    assert not re.search("peft|safetensors|BitsAndBytes|Arrival|llm_parity", script)
    assert not re.search("noise floor|scenario|as-is|engine-arg|[Rr]equest 1|bfloat16", issue)


@slow
def test_screening_tells_a_hit_and_leaves_all_else_to_a_whole_run(session, small, tmp_path):
    block, earlier, file = "model.layers.1.mlp", "model.layers.0.mlp", tmp_path / "faults.json"
    options = Options(prompts=["Bread rises"], max_tokens=2, engine_env=ENVIRONMENT | {"PLANTED_FILE": str(file)})

    def with_faults_in(*modules):
        file.write_text(json.dumps([fault("output_scale", module=module, by=1.5) for module in modules]))
        return screened(session, plan(small, options)[0], Fault("numeric", block), fresh=False)

    assert with_faults_in(block) is None
    assert with_faults_in().verdict == "pass"
    assert with_faults_in(earlier, block).first_fault == earlier
    assert with_faults_in("model.layers.3.mlp").first_fault == "model.layers.3.mlp"


@slow
def test_blame_is_not_proved_where_the_logits_never_showed_the_fault(check, session, small):
    module = "model.layers.2.self_attn"
    result = check(small, **planted(fault("output_scale", module=module, by=1.015)))
    assert (result.first_fault, result.checks["logits"]) == (module, "passed")
    (blame,) = prove(session, result.case, module, lambda: None)
    assert (blame.module, blame.proved, blame.showed_in_logits) == (module, False, False)


@slow
@pytest.mark.parametrize("is_derived", [True, False])
def test_a_quantised_layers_scale_is_bisected_and_shown_by_repro_py(bisected, small, tmp_path, is_derived):
    file, wrong = tmp_path / "faults.json", fault("weight_scale", module="model.layers.2.mlp.down_proj", by=1.02)
    file.write_text(json.dumps([wrong]))
    model = small if is_derived else formats.derive("w8a8", find(str(small)), str).folder
    variables = ENVIRONMENT | {"PLANTED_FILE": str(file)}
    found = bisected(model, format="w8a8" if is_derived else "as-is", prompts=["Bread rises"], engine_env=variables)
    script = tmp_path / "found" / "repro.py"
    assert (found.layers[0].module, found.repro_confirmed) == ("model.layers.2.mlp", True)
    assert "llm_parity" not in script.read_text()
    file.write_text("[]")
    assert subprocess.run([sys.executable, script], timeout=600).returncode == 0


@slow
def test_traffic_is_shrunk_and_repro_py_drives_it(bisected, small, tmp_path):
    found = bisected(small, scenario="pressure", max_tokens=8, **planted(fault("resumes_without_recomputing")))
    assert ("cache pressure" in found.needs, "aborts" in found.needs, found.repro_confirmed) == (True, False, True)
    assert len(found.requests) <= 4
    assert "a KV cache that runs full" in (tmp_path / "found" / "issue.md").read_text()
