import json

import pytest

from llm_parity.measure.alignment import Alignment
from llm_parity.records.trace import RankTrace
from llm_parity.records.workload import Request, Workload
from llm_parity.reference.models.batch import Batch, Sequence

SEQUENCES = [Sequence(0, [7, 8], 2), Sequence(1, [7, 9], 2)]


def aligned(folder, rows, adapters=(None, None), steps=None):
    """Each row is a request, a position and a token."""
    steps = steps or [[(request, position, 1)] for request, position, _ in rows]
    index = {"rank": 0, "taps": {}, "problem": None, "logit_rows": [], "steps": steps}
    (folder / "index.json").write_text(json.dumps(index | {"rows": [(r, at, 0, token) for r, at, token in rows]}))
    requests = [Request(token_ids=s.tokens, max_tokens=1, adapter=a) for s, a in zip(SEQUENCES, adapters, strict=True)]
    return Alignment([RankTrace(folder)], [], Workload(requests=requests), SEQUENCES)


def test_rows_are_found_in_any_order_and_a_repeated_row_counts_once(tmp_path):
    alignment = aligned(tmp_path, [(1, 1, 9), (0, 0, 7), (1, 0, 7), (0, 1, 8), (0, 0, 7)])
    assert alignment.rows(Batch(SEQUENCES)).tolist() == [4, 3, 2, 0]


def test_a_row_with_the_wrong_token_stops_replay(tmp_path):
    alignment = aligned(tmp_path, [(0, 0, 7), (0, 1, 9), (1, 0, 7), (1, 1, 8)])
    assert "other tokens" in alignment.problem
    assert not any(map(alignment.covers, SEQUENCES))


def test_cached_rows_come_from_a_request_with_the_same_start_and_adapter(tmp_path):
    rows = [(0, 0, 7), (0, 1, 8), (1, 1, 9)]
    assert aligned(tmp_path, rows).rows(Batch(SEQUENCES)).tolist() == [0, 1, 0, 2]
    assert not aligned(tmp_path, rows, adapters=(None, 0)).covers(SEQUENCES[1])


def test_a_row_that_was_computed_and_not_recorded_is_not_taken_for_a_cached_one(tmp_path):
    alignment = aligned(tmp_path, [(0, 0, 7), (0, 1, 8), (1, 1, 9)], steps=[[(0, 0, 2), (1, 0, 2)]])
    assert "not recorded" in alignment.problem


def test_a_wrong_token_is_not_excused_by_a_later_row_at_its_position(tmp_path):
    rows = [(0, 0, 7), (0, 1, 9), (0, 1, 8), (1, 0, 7), (1, 1, 9)]
    assert "other tokens" in aligned(tmp_path, rows).problem


@pytest.mark.parametrize(("second_step", "is_sound"), [((8, 5), True), ((5, 5), False)], ids=["draft", "no draft"])
def test_only_a_draft_may_hold_another_token(tmp_path, second_step, is_sound):
    rows = [(0, 0, 0, 7), (0, 1, 1, second_step[0]), (0, 2, 1, second_step[1]), (0, 1, 2, 8), (0, 2, 2, 9)]
    steps = [[(0, 0, 1)], [(0, 1, 2)], [(0, 1, 2)]]
    index = {"rank": 0, "taps": {}, "problem": None, "logit_rows": [], "steps": steps, "rows": rows}
    (tmp_path / "index.json").write_text(json.dumps(index))
    workload = Workload(requests=[Request(token_ids=[7], max_tokens=3)])
    assert (Alignment([RankTrace(tmp_path)], [], workload, [Sequence(0, [7, 8, 9], 1)]).problem is None) == is_sound
