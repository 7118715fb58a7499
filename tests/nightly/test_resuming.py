"""A run that goes on keeps only the results that the same files would give on the same engine."""

import shutil

import pytest

from llm_parity.nightly import matrix
from llm_parity.nightly.job import Job
from llm_parity.pipeline.engine_holder import EngineHolder
from llm_parity.pipeline.machine import this_machine
from llm_parity.pipeline.planning.naming import case_id
from llm_parity.pipeline.planning.sources import resolve
from llm_parity.pipeline.run_writer import RunWriter, new_report
from llm_parity.pipeline.session import Session
from llm_parity.records.identity import settings_digest
from suites.variants import edit_json
from tests.stored import passing

ENGINE = passing().engine


@pytest.fixture
def kept(model, tmp_path, monkeypatch):
    """An unfinished run has one pass. Gives the verdicts that going on keeps."""
    (tmp_path / "m.toml").write_text('models = ["model"]')
    (case,) = matrix.load(tmp_path / "m.toml", {}).cases
    result = passing().but(id=case_id(case), case=case, settings=settings_digest(case), hardware=this_machine())
    result = result.but(checkpoints=resolve(case).provenance(), log=None)
    RunWriter(new_report("m", []).but(cases=(result,), unfinished=True), tmp_path / "out").finish()

    def go_on(engine=ENGINE, **overrides):
        monkeypatch.setattr(EngineHolder, "identify", lambda self, case: engine)
        writer = Job(matrix.load(tmp_path / "m.toml", overrides), tmp_path / "history").open(
            Session(), tmp_path / "out"
        )
        assert len(writer.report.cases) + len(writer.report.pending) == 1
        return [case.verdict for case in writer.finish().cases]

    return go_on


def test_with_nothing_changed_the_result_is_kept(kept):
    assert kept() == ["pass"]


def test_a_changed_checkpoint_runs_again(kept, model):
    edit_json(model / "config.json", rms_norm_eps=1e-3)
    assert kept() == []


@pytest.mark.parametrize(
    "change", [{"version": "0.33.0"}, {"code_hash": "other"}, {"plugins": ()}, {"code_hash": None}]
)
def test_a_changed_engine_runs_again_and_so_does_one_that_does_not_tell(kept, change):
    assert kept(ENGINE.but(**change)) == []


def test_other_settings_run_again(kept):
    assert kept(engine_arg={"max_num_seqs": 1}) == []


def test_folders_of_one_name_keep_their_ids_whatever_the_options(model, tmp_path):
    for run in "ab":
        shutil.copytree(model, tmp_path / run / "checkpoint-500")
    (tmp_path / "m.toml").write_text('models = ["a/checkpoint-500", "b/checkpoint-500"]')
    for options in ({}, {"timeout": 5}, {"engine_arg": {"max_num_seqs": 1}}):
        names = [case_id(case).partition("/")[0] for case in matrix.load(tmp_path / "m.toml", options).cases]
        assert names == ["checkpoint-500", "checkpoint-500~b"]
