"""What a release stored opens in every later one. The samples are never edited: a new version adds a folder."""

import json
import shutil

import pandas
import pytest

import llm_parity
from llm_parity.nightly import matrix
from llm_parity.pipeline import calibration
from llm_parity.pipeline.planning.naming import case_id
from llm_parity.pipeline.session import Session
from llm_parity.records import bisection, capture_folder, known_faults
from llm_parity.records.finding import exit_code, worst
from llm_parity.records.identity import settings_digest
from llm_parity.records.workload import Workload
from tests.stored import SAMPLES, passing


def within(stored, loaded):
    if isinstance(stored, dict):
        return all(key in loaded and within(value, loaded[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return all(within(*pair) for pair in zip(stored, loaded, strict=True))
    return stored == loaded


@pytest.mark.parametrize(
    ("file", "load"),
    [
        ("run/report.json", lambda path: llm_parity.load_report(path.parent)),
        ("run/bisect.json", bisection.load),
        ("calibration.json", calibration.read),
        ("fuzz-example.json", lambda path: Workload.model_validate_json(path.read_bytes())),
    ],
)
def test_json_opens_whole(file, load):
    assert within(json.loads((SAMPLES / file).read_text()), load(SAMPLES / file).model_dump(mode="json"))


def test_history_known_faults_and_matrix_open():
    assert set(llm_parity.history(SAMPLES / "history").verdict) == {"pass", "diverged"}
    assert known_faults.load(SAMPLES / "known-faults.toml")[0].code == "adapter-leaked"
    assert len(matrix.load(SAMPLES / "matrix.toml", {}).cases) == 3


def test_a_history_of_every_version_opens_whole(tmp_path):
    folders = (SAMPLES / "history", SAMPLES.with_name("history-v2"), SAMPLES.with_name("history-v3"))
    paths = [shutil.copy(path, tmp_path) for folder in folders for path in sorted(folder.iterdir())]
    frame = llm_parity.history(tmp_path)
    for stored in map(pandas.read_parquet, paths):
        loaded = frame[frame.run == stored.run[0]].reset_index(drop=True)
        pandas.testing.assert_frame_equal(loaded[stored.columns[1:]], stored.drop(columns="schema"))
    assert set(frame.level) == {"blocks"}


@pytest.mark.parametrize(
    "name", ["v1/healthy", "v1/faulty", "v2/experts", "v3/drafts", "v4/adapter", "v5/server", "v6/images", "v6/pooling"]
)
def test_a_capture_opens_whole(name):
    (path,) = (SAMPLES.parent / f"capture-{name}").glob("cases/*/case.json")
    capture = capture_folder.read_case(path.parents[2], path.parent.name)
    assert within(json.loads(path.read_text()), json.loads(json.dumps(capture.model_dump(), default=sorted)))


def test_a_result_of_the_first_release_is_the_same_case_as_todays():
    stored = passing()
    assert (stored.coverage.level, stored.coverage.positions_asked) == ("blocks", None)
    assert (stored.id, stored.settings) == (case_id(stored.case), settings_digest(stored.case))


def test_a_newer_format_is_refused_with_the_way_out(tmp_path):
    (tmp_path / "report.json").write_text('{"schema": 99}')
    with pytest.raises(llm_parity.InputError, match="upgrade"):
        llm_parity.load_report(tmp_path)


@pytest.mark.parametrize(
    ("verdicts", "code"), [(["pass"], 0), (["pass", "unsupported"], 125), (["inconclusive", "crashed"], 1), ([], 125)]
)
def test_any_failure_wins_and_then_no_judgement(verdicts, code):
    assert exit_code(worst(verdicts)) == code


def test_a_calibration_widens_limits_only_so_far_and_later_runs_say_so(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path))
    usual = Session().limits
    calibration.store([passing().but(metrics={"block_score": 2.4, "row_score": 100, "gain_score": 0.1})], "2026-01-01")
    limits = Session().limits
    assert (limits.block, limits.row, limits.gain) == (pytest.approx(3.6), 2 * usual.row, usual.gain)
    findings = llm_parity.check(tiny_model, engine_python="false").cases[0].findings
    assert "calibrated" in [finding.code for finding in findings]
