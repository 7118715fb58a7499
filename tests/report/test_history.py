import itertools
from concurrent.futures import ThreadPoolExecutor

import pandas
import pytest

import llm_parity
from llm_parity.records.coverage import Coverage
from llm_parity.report import history
from llm_parity.report.changes import with_changes
from tests.stored import failing, night, passing


@pytest.fixture
def nights(tmp_path):
    """Each argument is one night's cases. Gives the last night's report."""

    numbers = itertools.count(1)

    def run(*every, **changes):
        for cases in every:
            report = night(next(numbers), *cases, **changes)
            rows, frame = history.rows_of(report), history.read(tmp_path)
            report = with_changes(report, history.comparable_runs(frame, rows), owed=history.coverage_owed(frame, rows))
            history.append(tmp_path, rows)
        return report

    return run


GOOD = passing()
BAD = GOOD.but(verdict="diverged", first_fault="model.layers.1.mlp")
KNOWN = BAD.but(known_fault="https://example.invalid/1")
OTHER = GOOD.but(id="other")
STORIES = {
    "unchanged": ([[GOOD], [GOOD]], 0, 0),
    "new": ([[OTHER], [GOOD, OTHER]], 0, 0),
    "newly failing": ([[GOOD], [BAD]], 1, 1),
    "newly failing, in another way": ([[BAD], [BAD.but(first_fault="lm_head")]], 1, 1),
    "newly failing, and known": ([[GOOD], [KNOWN]], 0, 0),
    "still failing": ([[BAD], [BAD]], 1, 0),
    "fixed": ([[GOOD], [BAD], [GOOD]], 0, 0),
    "flaky": ([[GOOD], [BAD], [GOOD], [BAD]], 1, 1),
    "missing": ([[GOOD, OTHER], [OTHER]], 1, 1),
    "drifting": ([[GOOD], [GOOD.but(metrics=GOOD.metrics | {"kl_ratio": 6})]], 0, 0),
    "lost coverage": ([[GOOD], [GOOD.but(checks=GOOD.checks | {"layers": "not-run"})]], 1, 1),
}


@pytest.mark.parametrize("story", STORIES)
def test_each_change_is_told_and_has_its_exit_code(nights, story):
    every, code, code_on_changes_only = STORIES[story]
    report = nights(*every)
    assert next(change.kind for change in report.changes if change.case == GOOD.id) == story.partition(",")[0]
    assert (report.exit_code, report.but(changes_only=True).exit_code) == (code, code_on_changes_only)


@pytest.mark.parametrize(
    "other",
    [BAD.but(hardware=GOOD.hardware.but(gpus=("H100",))), BAD.but(id="fp16", dtype="float16")],
    ids=["hardware", "dtype"],
)
def test_runs_on_other_hardware_or_dtypes_are_not_mixed(nights, other):
    report = nights([GOOD], [other], [GOOD])
    assert (report.baseline, [change.kind for change in report.changes]) == ("night1", ["unchanged"])


def test_writers_at_once_lose_nothing_and_pandas_skips_a_killed_ones_half(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: history.append(tmp_path, history.rows_of(night(number, GOOD))), range(1, 9)))
    (tmp_path / ".night9.parquet.1.partial").write_bytes(b"PAR1")
    assert list(llm_parity.history(tmp_path).run) == [f"night{number}" for number in range(1, 9)]
    assert len(pandas.read_parquet(tmp_path)) == 8


def test_the_command_shows_trends_and_refuses_a_damaged_file(cli, nights, tmp_path):
    nights([GOOD], [BAD], [GOOD, failing()])
    assert f"✓✗✓  {GOOD.id}" in cli("history", tmp_path).text
    (tmp_path / "night2.parquet").write_bytes(b"junk")
    assert "night2.parquet is damaged" in cli("history", tmp_path).text


def test_a_pass_under_other_settings_is_not_a_fix(nights):
    (change,) = nights([BAD], [GOOD.but(settings="other")]).changes
    assert (change.kind, "had other settings in the baseline, where it was diverged" in change.detail) == ("new", True)


DEAD = GOOD.but(verdict="inconclusive", checks=dict.fromkeys(GOOD.checks, "not-run"), coverage=Coverage())
SHALLOW = GOOD.but(checks=GOOD.checks | {"layers": "not-run"}, coverage=GOOD.coverage.but(level="outputs"))
LOSSES = {"a dead engine": [DEAD, OTHER], "lost layers": [SHALLOW, OTHER], "a missing case": [OTHER]}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_stays_red_until_it_is_compared_again(nights, loss):
    assert nights([GOOD, OTHER], *[LOSSES[loss]] * 3, changes_only=True).exit_code == 1
    assert nights([GOOD, OTHER], changes_only=True).exit_code == 0


@pytest.mark.parametrize("loss", LOSSES)
def test_or_until_it_is_accepted(nights, loss):
    nights([GOOD, OTHER], LOSSES[loss])
    assert nights(LOSSES[loss], changes_only=True, loss_accepted=True).exit_code == 0
    assert nights(LOSSES[loss], LOSSES[loss], changes_only=True).exit_code == 0


def test_an_engine_that_never_ran_does_not_turn_green(nights):
    assert nights([DEAD], [DEAD], [DEAD], changes_only=True).exit_code == 125
