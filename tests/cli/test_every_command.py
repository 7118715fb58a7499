"""One healthy and one faulty run of each command on the real engine.

`compare`, `check_live`, `repair` and a faulty `fuzz` have theirs beside their other tests.
"""

import json

import pytest

import llm_parity
from llm_parity.pipeline import calibration
from llm_parity.records import bisection
from tests.planted import SITE, fault

pytestmark = pytest.mark.engine
MLP = "model.layers.1.mlp"


@pytest.fixture(scope="module")
def faults_file(tmp_path_factory):
    return tmp_path_factory.mktemp("planted") / "faults.json"


@pytest.fixture
def set_engine(faults_file):
    def make(is_faulty):
        faults_file.write_text(json.dumps([fault("output_scale", module=MLP, by=1.5)] if is_faulty else []))

    make(is_faulty=False)
    return make


@pytest.fixture
def engine(faults_file, set_engine):
    return ["--engine-env", f"PYTHONPATH={SITE}", "--engine-env", f"PLANTED_FILE={faults_file}"]


@pytest.fixture
def options(engine, tmp_path):
    (tmp_path / "prompts.txt").write_text("Bread rises in a warm kitchen because\n")
    return [*engine, "--prompts", tmp_path / "prompts.txt", "--max-tokens", 2, "--scenario", "plain"]


def outcome(ran, folder):
    return ran.code, llm_parity.load_report(folder).cases[0].first_fault


def test_check_and_rerun(cli, small, options, set_engine, tmp_path):
    healthy, faulty, fixed, broken = (tmp_path / name for name in ("healthy", "faulty", "fixed", "broken"))
    assert outcome(cli("check", small, *options, "--out", healthy), healthy) == (0, None)
    set_engine(is_faulty=True)
    assert outcome(cli("check", small, *options, "--out", faulty), faulty) == (1, MLP)
    assert outcome(cli("rerun", healthy, "--out", broken), broken) == (1, MLP)
    set_engine(is_faulty=False)
    assert outcome(cli("rerun", faulty, "--out", fixed), fixed) == (0, None)


@pytest.mark.parametrize(("is_faulty", "expected"), [(False, (0, None)), (True, (1, MLP))])
def test_record_and_judge(cli, small, options, set_engine, tmp_path, is_faulty, expected):
    set_engine(is_faulty)
    assert cli("record", small, *options, "--out", tmp_path / "capture").code == 0
    assert outcome(cli("judge", tmp_path / "capture", "--out", tmp_path / "run"), tmp_path / "run") == expected


def test_run_and_history(cli, small, options, engine, set_engine, tmp_path):
    settings = [f'models = ["{small}"]', 'prompts = "prompts.txt"', "max_tokens = 2", 'history = "history"']
    (tmp_path / "matrix.toml").write_text("\n".join([*settings, 'scenarios = ["plain"]', "bisect_budget = 0"]))
    for night, expected in enumerate([(0, None), (1, MLP)]):
        set_engine(is_faulty=bool(night))
        out = tmp_path / f"night{night}"
        assert outcome(cli("run", tmp_path / "matrix.toml", *engine, "--out", out), out) == expected
    assert list(llm_parity.history(tmp_path / "history").verdict) == ["pass", "diverged"]


def test_bisect_shrinks_a_fault_and_says_when_it_is_gone(cli, small, options, set_engine, tmp_path):
    set_engine(is_faulty=True)
    assert cli("check", small, *options, "--dtype", "float32", "--out", tmp_path / "run").code == 1
    assert cli("bisect", tmp_path / "run", "--out", tmp_path / "found").code == 0
    result = bisection.load(tmp_path / "found" / "bisect.json")
    assert [(len(request.token_ids), request.max_tokens) for request in result.requests] == [(1, 1)]
    assert (result.layers[0].module, result.layers[0].proved, result.repro_confirmed) == (MLP, True, True)
    set_engine(is_faulty=False)
    cli("bisect", tmp_path / "run", "--out", tmp_path / "gone")
    assert not bisection.load(tmp_path / "gone" / "bisect.json").reproduced


def test_fuzz_passes_a_healthy_engine(cli, small, engine, tmp_path):
    assert outcome(cli("fuzz", small, *engine, "--examples", 3, "--out", tmp_path), tmp_path) == (0, None)


def test_calibrate_stores_limits_only_for_a_healthy_engine(cli, small, engine, set_engine):
    arguments = ("calibrate", small, *engine, "--dtype", "bfloat16", "--scenario", "plain", "--max-tokens", 2)
    try:
        set_engine(is_faulty=True)
        assert (cli(*arguments).code, calibration.path().exists()) == (1, False)
        set_engine(is_faulty=False)
        assert (cli(*arguments).code, calibration.path().exists()) == (0, True)
    finally:
        cli("calibrate", "--reset")
