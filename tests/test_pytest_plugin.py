import pytest

import llm_parity
from tests.engines.local_server import Backend, serving
from tests.tiny import write

SUITE = """
import pytest

@pytest.mark.parity(
    [{right!r}, {wrong!r}], dtype=["float16", "bfloat16"], scenario="plain", max_tokens=2, prompts=["abc"]
)
def test_parity(parity):
    parity.check()
"""
ON_SEVERAL = """
import pytest

@pytest.mark.parity({model!r}, tensor_parallel=[2, 4])
def test_parity(parity):
    parity.check()
"""
GATED = """
import pytest

@pytest.mark.parity("llm-parity/gated", format=["bin", "lora"], stand_in="a/Small")
def test_parity(parity):
    parity.check()
"""


@pytest.mark.slow
@pytest.mark.engine
def test_a_users_suite_under_xdist_gives_diagnoses_junit_and_one_run_folder(pytester, tiny_model, tmp_path):
    wrong = write("llama", tmp_path / "wrong", hidden_act="relu")
    pytester.makepyfile(SUITE.format(right=str(tiny_model), wrong=str(wrong)))
    with serving(Backend(tiny_model).tgi()) as url:
        arguments = (
            "-n2",
            "-k",
            "not bfloat16",
            "--parity-engine",
            url,
            "--parity-out",
            "run",
            "--junitxml",
            "junit.xml",
        )
        result = pytester.runpytest_subprocess(*arguments)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["*test_parity[[]wrong-as-is-float16-plain]*", "Cause: *", "*error (logits)*", "*repeat with: parity check*"]
    )
    result.stdout.no_fnmatch_line("*llm_parity/*.py*")
    assert sorted(case.verdict == "pass" for case in llm_parity.load_report(pytester.path / "run").cases) == [
        False,
        True,
    ]
    assert "noise floor" in (pytester.path / "junit.xml").read_text()


def test_with_no_gpu_the_ids_say_stand_in_unless_that_is_forbidden(pytester, monkeypatch):
    monkeypatch.setattr("llm_parity.system.hardware.gpus", dict)
    pytester.makepyfile(GATED)
    pytester.runpytest("--collect-only", "-q").stdout.fnmatch_lines(["*[[]Small-stand-in-for-gated-bin-standard]"])
    forbidden = pytester.runpytest("--parity-no-stand-in")
    assert forbidden.ret != 0
    forbidden.stdout.fnmatch_lines(["*forbids a stand-in*"])


def test_on_a_gpu_with_no_access_it_stops_at_once_and_says_how_to_get_it(pytester, monkeypatch):
    monkeypatch.setattr("llm_parity.system.hardware.gpus", lambda: {"0": "a GPU"})
    pytester.makepyfile(GATED)
    result = pytester.runpytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*ask for access*HF_TOKEN*"])


def test_other_projects_get_no_import_and_no_folder(pytester):
    pytester.makepyfile(
        "import sys\ndef test_it(): assert not {'pydantic', 'torch', 'llm_parity.suite'} & set(sys.modules)"
    )
    pytester.runpytest_subprocess("-p", "no:hypothesispytest").assert_outcomes(passed=1)
    assert not (pytester.path / "reports").exists()


def test_with_one_gpu_cases_that_need_more_are_listed_as_left_out(pytester, gpus, tiny_model):
    pytester.makepyfile(ON_SEVERAL.format(model=str(tiny_model)))
    result = pytester.runpytest("--parity-require", "all", "--parity-no-stand-in", "--parity-out", "run")
    result.assert_outcomes(skipped=2)
    result.stdout.fnmatch_lines(["Left out: tiny/as-is/vllm-tp2/*It needs 2 GPUs, and this machine has 1."])
    report = llm_parity.load_report(pytester.path / "run")
    assert ([item.case.split("/")[2] for item in report.left_out], report.verdict) == (
        ["vllm-tp2", "vllm-tp4"],
        "inconclusive",
    )
    assert "It needs 4 GPUs" in (pytester.path / "run" / "report.html").read_text()
