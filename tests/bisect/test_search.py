import math

from hypothesis import given
from hypothesis import strategies as st

from llm_parity.bisect.fault import Fault
from llm_parity.bisect.search import boundary, fewest, least
from llm_parity.bisect.workload import Shrinker
from llm_parity.records.finding import error
from llm_parity.records.workload import Request, Workload
from tests.stored import failing, passing


@given(st.integers(1, 500), st.integers(0, 500))
def test_least_finds_the_threshold(threshold, spare):
    assert least(threshold + spare, lambda size: size >= threshold) == threshold


@given(st.sets(st.integers(0, 19), min_size=1))
def test_fewest_keeps_just_what_is_needed(needed):
    assert fewest(range(20), lambda kept: needed <= set(kept)) == sorted(needed)


@given(st.integers(1, 99), st.sets(st.integers(1, 98), max_size=20))
def test_boundary_brackets_the_change_as_tightly_as_skips_allow(change, skips):
    pairs, tried = [(0, 99)], []

    def like_low(index):
        tried.append(index)
        return None if index in skips else index < change

    boundary(0, 99, like_low, lambda *pair: pairs.append(pair))
    low, high = pairs[-1]
    assert low < change <= high
    assert set(range(low + 1, high)) <= skips
    assert len(set(tried) - skips) <= math.ceil(math.log2(99)) + 1


def workload(*adapters):
    return Workload(requests=[Request(token_ids=range(300), max_tokens=32, adapter=adapter) for adapter in adapters])


def test_a_fault_from_some_position_on_shrinks_to_just_past_it():
    (request,) = Shrinker(workload(None, None), lambda _, tried: tried.longest > 201).shrink().requests
    assert (len(request.token_ids), request.max_tokens) == (201, 1)


def test_a_fault_between_two_requests_keeps_both():
    small = Shrinker(
        workload(0, None, 1, 0), lambda _, tried: {None, 1} <= {r.adapter for r in tried.requests}
    ).shrink()
    assert [(request.adapter, len(request.token_ids)) for request in small.requests] == [(None, 1), (1, 1)]


def test_another_kind_of_failure_is_not_a_hit():
    def crashed(ending):
        return failing().but(verdict="crashed", findings=(error("engine", "crashed", "It died.").but(ending=ending),))

    fault, crash = Fault.of(failing()), crashed("KeyError")
    tried = (failing(), passing(), failing().but(first_fault="lm_head"), crash, passing().but(verdict="inconclusive"))
    assert [fault.outcome(result) for result in tried] == ["hit", "clean", "other", "skipped", "skipped"]
    assert [Fault.of(crash).outcome(crashed(ending)) for ending in ("KeyError", "ValueError")] == ["hit", "other"]
