import subprocess
from pathlib import Path

import pytest

from llm_parity.errors import InputError
from llm_parity.nightly import matrix
from llm_parity.pipeline.planning.naming import case_id
from llm_parity.records import known_faults
from suites.findings import said
from tests.needs import program
from tests.stored import failing, passing

ROOT = Path(__file__).parents[2]
MATRIX = """
models = ["model"]
formats = ["SafeTensors", "bin", "gguf"]

dtypes = ["bf16", "float32"]
[[exclude]]
format = "BIN"
dtype = "fp32"
"""
FAULT = """
[[fault]]
report = "https://example.invalid/1"
versions = ">=0.30,<0.33"
cases = "*"
verdict = "Diverged"
first_fault = "model.layers.*"
"""


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_matrix_lists_its_cases_however_it_was_saved(cli, model, tmp_path, encoding, end):
    (tmp_path / "m.toml").write_text(MATRIX, encoding, newline=end)
    loaded = matrix.load(tmp_path / "m.toml", {})
    ids = [
        f"model/{kind}/vllm/{dtype}/standard"
        for kind, dtype in [("safetensors", "bfloat16"), ("safetensors", "float32"), ("bin", "bfloat16")]
    ]
    assert list(map(case_id, loaded.cases)) == ids
    ran = cli("run", tmp_path / "m.toml", "--list")
    assert (ran.code, ids[2] in ran.text, "Left out" in ran.text) == (0, True, True)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("dtypes", "dtpyes", r"line 5: unknown key 'dtpyes'. Did you mean 'dtypes'"),
        ("format =", "fromat =", r"line 7, in \[\[exclude\]\] number 1: .* Did you mean 'format'"),
        ('"gguf"', '"guf"', "line 3, in formats: .* Did you mean 'gguf'"),
        ('["model"]', "[]", "at least one model"),
        ('["model"]', '[{model = "model", adaptor = "x"}]', "Did you mean 'adapter'"),
        ("dtypes", 'max_tokens = "8"\ndtypes', "whole number"),
        ("dtypes", "version = 2\ndtypes", "upgrade"),
        ("]\n[[", "\n[[", "not valid TOML"),
    ],
)
def test_a_mistake_is_refused_with_its_place(model, tmp_path, old, new, words):
    (tmp_path / "m.toml").write_text(MATRIX.replace(old, new))
    with pytest.raises(InputError, match=words):
        matrix.load(tmp_path / "m.toml", {})


def test_cases_that_need_more_gpus_are_left_out_here_or_on_a_cluster(gpus, model, tmp_path):
    (tmp_path / "m.toml").write_text('models = ["model"]\ntensor_parallel = [1, 2]')

    def ids(cluster_gpus):
        loaded = matrix.load(tmp_path / "m.toml", {}, cluster_gpus)
        every = [*map(case_id, loaded.cases), *(f"no {item.case}" for item in loaded.left_out)]
        return [name.replace("model/as-is/", "").replace("/bfloat16/", " ") for name in every]

    assert ids(None) == ids(1) == ["vllm standard", "vllm compiled", "no vllm-tp2 standard", "no vllm-tp2 compiled"]
    assert ids(0) == ["vllm standard", "vllm-tp2 standard"]
    gpus.set()
    assert ids(2) == ["vllm standard", "vllm compiled", "vllm-tp2 standard", "vllm-tp2 compiled"]


def test_a_release_never_fails_on_changes_only(cli, tmp_path):
    assert cli("run", tmp_path / "m.toml", "--release", "--fail-on", "changes").code == 2


def test_a_known_fault_counts_only_where_it_fails_as_recorded(tmp_path):
    (tmp_path / "k.toml").write_text(FAULT, "utf-16", newline="\r\n")
    faults, known = known_faults.load(tmp_path / "k.toml"), failing()
    assert known_faults.apply(faults, known).known_fault == "https://example.invalid/1"
    others = (
        known.but(first_fault="lm_head", symptoms=[one.but(module="lm_head") for one in known.symptoms]),
        known.but(verdict="gibberish"),
        known.but(engine=known.engine.but(version="0.33.0")),
    )
    assert [known_faults.apply(faults, other).known_fault for other in others] == [None] * 3
    assert "no longer shows" in said(known_faults.apply(faults, passing()), "known-fault-passes", "warning")


def test_a_known_fault_with_no_report_goes_by_its_summary(tmp_path):
    unreported = FAULT.replace('report = "https://example.invalid/1"', "")
    (tmp_path / "k.toml").write_text(unreported + 'summary = "A kernel is wrong."')
    assert known_faults.apply(known_faults.load(tmp_path / "k.toml"), failing()).known_fault == "A kernel is wrong."
    (tmp_path / "k.toml").write_text(unreported)
    with pytest.raises(InputError, match="summary"):
        known_faults.load(tmp_path / "k.toml")


def test_the_shipped_matrix_and_known_faults_load():
    nightly = matrix.load(ROOT / "suites" / "nightly.toml", {})
    assert len(nightly.cases) > 10
    assert known_faults.load(nightly.known_faults)


@pytest.mark.parametrize(("processor", "kept"), [("Xeon (avx512f)", 5), ("Xeon (amx_bf16)", 5), ("EPYC (avx2)", 2)])
def test_4_bit_formats_are_left_out_on_a_cpu_without_their_kernel(tiny_model, tmp_path, monkeypatch, processor, kept):
    monkeypatch.setattr("llm_parity.system.hardware.processor", lambda: processor)
    monkeypatch.setattr("llm_parity.system.hardware.gpus", dict)
    (tmp_path / "m.toml").write_text(f'version = 1\nmodels = ["{tiny_model}"]\nformats = ["quantised"]')
    loaded = matrix.load(tmp_path / "m.toml", {})
    assert (len(loaded.cases), sum("AVX-512" in one.reason for one in loaded.left_out)) == (kept, 5 - kept)


def test_actionlint_finds_nothing_in_the_workflows():
    subprocess.run(
        [program("actionlint"), "-config-file", ".github/actionlint.yaml", *ROOT.glob(".github/workflows/*")],
        cwd=ROOT,
        check=True,
    )


def test_an_exclusion_or_a_code_that_can_match_nothing_is_warned_of(cli, model, tmp_path):
    (tmp_path / "faults.toml").write_text(FAULT + 'code = "adapter-leak"')
    (tmp_path / "m.toml").write_text(f'known_faults = "faults.toml"{MATRIX}[[exclude]]\nformat = "bni"')
    text = cli("run", tmp_path / "m.toml", "--list").text
    assert ("number 2 matches no case" in text, "number 1" in text) == (True, False)
    assert "Did you mean 'adapter-leaked'" in text
    assert known_faults.doubts(known_faults.load(ROOT / "suites" / "known-faults.toml")) == []


def test_a_tilde_is_the_home_folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "m.toml").write_text('models = ["~/model"]\nhistory = "~/nights"\nknown_faults = "~/faults.toml"')
    loaded = matrix.load(tmp_path / "m.toml", {})
    assert (loaded.cases[0].model, loaded.history, loaded.known_faults.parent) == (
        str(model),
        tmp_path / "nights",
        tmp_path,
    )


def test_all_counts_as_its_members_toward_the_limit(tmp_path):
    (tmp_path / "m.toml").write_text(f'models = {["model"] * 300}\nformats = "all"\nscenarios = "all"')
    with pytest.raises(InputError, match="combinations"):
        matrix.load(tmp_path / "m.toml", {})
