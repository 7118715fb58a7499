"""`parity compare`, on real engines."""

import json
import shlex

import pytest

from tests.planted import SITE, fault

slow = pytest.mark.slow
MLP = "model.layers.2.mlp"


def planting(*faults, flag="--other-engine-arg"):
    return [flag, f"additional_config={json.dumps({'planted': faults})}"]


@pytest.fixture
def compare(cli, small, tmp_path):
    def run(*options, scenario="plain"):
        options = ("--scenario", scenario, *options)
        usual = ("--max-tokens", 8, "--engine-env", f"PYTHONPATH={SITE}", "--out", tmp_path / "run")
        ran = cli("compare", small, *usual, *options)
        return ran, json.loads((tmp_path / "run" / "report.json").read_text())

    return run


@pytest.mark.engine
@pytest.mark.parametrize("scenario", ["plain", pytest.param("standard", marks=slow)])
def test_two_equal_engines_are_identical(compare, scenario):
    ran, report = compare("--bitwise", scenario=scenario)
    assert (ran.code, report["comparison"]) == (0, {"identical": True, "first_difference": None})
    assert "identical, bit for bit, in every block's output" in ran.text


@pytest.mark.engine
def test_half_a_percent_is_worse_and_its_block_is_named(compare):
    ran, report = compare(*planting(fault("output_scale", module=MLP, by=1.005)))
    first, second = report["cases"]
    assert (ran.code, first["verdict"], second["first_fault"]) == (1, "pass", MLP)
    assert report["comparison"] == {"identical": False, "first_difference": MLP}
    assert f"The second engine is worse beyond noise in {MLP}." in ran.text
    nearer = {block["name"]: block["nearer"] for block in second["evidence"]["comparison"]["blocks"]}
    assert (nearer[MLP], nearer["model.layers.1.mlp"]) == ("first", None)
    assert shlex.split(second["command"])[:2] == ["parity", "compare"]


@slow
@pytest.mark.engine
@pytest.mark.parametrize(("options", "code"), [([], 0), (["--bitwise"], 1)])
def test_another_order_of_a_sum_passes_and_is_still_located(compare, options, code):
    ran, report = compare(*planting(fault("split_sums")), *options)
    assert (ran.code, report["comparison"]["first_difference"]) == (code, "model.layers.0.self_attn")


@slow
@pytest.mark.engine
def test_two_kinds_of_engine_get_the_requests_that_both_can_run(compare):
    ran, report = compare("--other-engine", "transformers", scenario="standard")
    first, second = (case["workload"] for case in report["cases"])
    assert [case["verdict"] for case in report["cases"]] == ["pass", "pass"], ran.text
    assert first == second
    assert "chunks" not in {request["part"] for request in first["requests"]}


@slow
@pytest.mark.engine
def test_an_engine_that_fails_is_not_called_identical(compare):
    ran, report = compare(*planting(fault("load_error"), flag="--engine-arg"), *planting())
    assert (ran.code, report["comparison"]["identical"]) == (1, False)
    assert [case["verdict"] for case in report["cases"]] == ["load-failed", "inconclusive"]


@slow
@pytest.mark.engine
def test_two_releases_of_vllm(compare):
    ran, report = compare("--engine", "vllm==0.31.0", "--other-engine", "vllm")
    assert (ran.code, [case["engine"]["version"] for case in report["cases"]]) == (0, ["0.31.0", "0.32.0"])
    assert report["cases"][1]["evidence"]["comparison"]["compared"] == "blocks"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--other-engine", "vlm"], "Did you mean"),
        (["--other-engine-arg", "block_size"], "--other-engine-arg takes KEY=VALUE"),
        (["--other-engine", "transformers", "--scenario", "all"], "do not take the same cases"),
    ],
)
def test_bad_input_is_refused_before_an_engine_starts(cli, tiny_model, options, words):
    ran = cli("compare", tiny_model, *options)
    assert (ran.code, words in ran.text) == (2, True), ran.text
