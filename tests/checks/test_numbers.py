from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_parity.checks.gibberish import check_gibberish
from llm_parity.checks.layer_logits import check_layer_logits
from llm_parity.checks.layers import check_layers
from llm_parity.checks.limits import Limits
from llm_parity.checks.logits import check_logits, is_wrong_throughout
from llm_parity.checks.result import percent
from llm_parity.checks.tokens import check_tokens
from llm_parity.checks.weights import check_weights
from llm_parity.measure.positions import compare_positions
from llm_parity.measure.scoring import compare_rows
from llm_parity.records.measurements import Block, Depth, Measurements, Rows, Weight
from llm_parity.records.trace import Generated
from llm_parity.records.workload import Request
from suites.findings import said

UNIT, LIMITS = 2**-8, Limits()
seeds, counts = st.integers(0, 2**16), st.integers(1, 80)
sizes = st.floats(1e-4, 1)


def random(seed, count, width=200):
    return 3 * torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def positions(truth, engine, tokens=None, top_only=False, **sampling):
    tokens = engine.argmax(1).tolist() if tokens is None else tokens
    top = engine.log_softmax(-1).topk(5)
    reported = [dict(zip(ids.tolist(), values.tolist(), strict=True)) for values, ids in zip(*top, strict=True)]
    request = Request(token_ids=(1,), max_tokens=len(truth), **sampling)
    places, completion = [(0, at) for at in range(len(truth))], Generated(tokens, top=reported if top_only else [])
    found = compare_positions(places, (request,), [completion], [truth, truth.bfloat16()], None if top_only else engine)
    return Measurements(UNIT, positions=found)


def blocks(truth, engine, decode_from=40):
    at = np.arange(len(truth))
    rows = Rows.unbatched(np.zeros_like(at), at, at >= decode_from)
    return Measurements(
        UNIT, blocks=[Block("model.layers.0.mlp", 0, "mlp", rows, *compare_rows(engine, truth, truth.bfloat16()), UNIT)]
    )


@given(seeds, counts, st.booleans(), st.booleans())
def test_equal_traces_pass(seed, count, as_twin, top_only):
    truth = random(seed, count)
    engine = truth.bfloat16().float() if as_twin else truth
    measured = positions(truth, engine, top_only=top_only)
    outcomes = [check_tokens(measured, LIMITS, str), check_logits(measured, LIMITS), check_gibberish(measured)]
    assert [outcome.state for outcome in [*outcomes, check_layers(blocks(truth, engine), LIMITS)]] == ["passed"] * 4


@given(seeds, counts, sizes, st.floats(1.1, 10))
def test_a_larger_error_never_scores_lower(seed, count, size, factor):
    truth, direction = random(seed, count), random(seed + 1, count)
    for check, measure, names in (
        (check_layers, blocks, ("block_score", "row_score")),
        (check_logits, positions, ("kl_ratio",)),
    ):
        less, more = (check(measure(truth, truth + size * by * direction), LIMITS) for by in (1, factor))
        assert all(more.metrics[name] >= less.metrics[name] for name in names)
        assert less.state == "passed" or more.state == "failed"


def in_requests(gains, slots):
    """A block with a row of `gains`, in rounding units, for each request."""
    request, position = (index.ravel() for index in np.indices(gains.shape))
    never = np.zeros(gains.size, bool)
    rows, gain = Rows(request, position, never, np.array(slots)[request], never), UNIT * gains.ravel()
    block = Block("model.layers.0.mlp", 0, "mlp", rows, np.abs(gain), np.full(gains.size, 2 * UNIT), gain, UNIT)
    return check_layers(Measurements(UNIT, blocks=[block]), LIMITS)


@pytest.mark.parametrize(("repeats", "state"), [(True, "passed"), (False, "failed")])
def test_rows_that_two_requests_repeat_count_once(repeats, state):
    gains = np.random.default_rng(0).normal(0, 0.1, (12, 7))
    gains[:2] += 2.6
    if repeats:
        gains[1] = gains[0]
    assert in_requests(gains, slots=[0, 0, *range(1, 11)]).state == state


@pytest.mark.parametrize(("scatter", "gain", "state"), [(2, 3, "passed"), (2, 6, "failed"), (0.1, 3, "failed")])
def test_a_small_groups_gain_must_stand_out_from_the_scatter_of_rows(scatter, gain, state):
    gains = np.random.default_rng(0).normal(0, scatter, (30, 8))
    gains[0] += gain - np.median(gains[0])
    assert in_requests(gains, slots=[-1] * 30).state == state


@pytest.mark.parametrize(("repeats", "state"), [(True, "passed"), (False, "failed")])
def test_logits_that_two_requests_repeat_count_once(repeats, state):
    truth = random(0, 64)
    measured = positions(truth, truth)
    for at, position in enumerate(measured.positions):
        request, index = divmod(at, 4)
        score = 1 if request > 1 else 7 + (0 if repeats else request / 100)
        measured.positions[at] = replace(
            position, request=request, index=index, slot=(max(request, 1), False), error=score / 10, error_floor=0.1
        )
    assert check_logits(measured, LIMITS).state == state


@pytest.mark.parametrize("top_only", [False, True])
def test_logits_beyond_noise_fail(top_only):
    truth = random(0, 64)
    assert "times the noise floor" in said(
        check_logits(positions(truth, truth + random(1, 64) / 10, top_only=top_only), LIMITS), "logprob-error"
    )


def test_a_few_wrong_positions_are_told_from_a_fault_throughout():
    truth = random(0, 64)
    measured = positions(truth, truth)
    measured.positions[3] = replace(measured.positions[3], error_floor=0.5)
    measured.positions[9] = replace(measured.positions[9], error=0.6)
    assert (check_logits(measured, LIMITS).state, is_wrong_throughout(measured, LIMITS)) == ("failed", False)
    assert is_wrong_throughout(positions(truth, truth + random(1, 64) / 10), LIMITS)


def test_a_score_that_is_not_a_number_never_passes():
    truth = random(0, 8)
    measured, replayed = positions(truth, truth), blocks(truth, truth)
    measured.positions[0] = replace(measured.positions[0], error=np.nan, margin=np.nan)
    measured.depths = [Depth("layer0", 0, 0, np.nan, 0.05, 1)]
    replayed.blocks[0].error[0] = np.nan
    results = [check(measured, LIMITS) for check in (check_logits, check_layer_logits)]
    results += [check_tokens(measured, LIMITS, str), check_gibberish(measured), check_layers(replayed, LIMITS)]
    results.append(check_weights([Weight("a", None, np.nan, UNIT, 0, UNIT, 1.0, 1.0)], [], [], LIMITS))
    assert [result.state for result in results] == ["failed"] * 6


def test_a_near_tie_may_flip_and_a_clear_choice_may_not():
    truth = random(0, 8)
    for margin, state in ((0.01, "passed"), (1.0, "failed")):
        truth[0, :2] = torch.tensor([15.0, 15.0 - margin])
        engine = truth.clone()
        engine[0, 1] = 15.001
        assert check_tokens(positions(truth, engine), LIMITS, str).state == state


def test_a_token_that_is_not_the_engines_own_best_is_the_samplers_fault():
    truth = random(0, 1)
    truth[0, :2] = torch.tensor([15.0, 14.99])
    assert "sampler" in said(check_tokens(positions(truth, truth, tokens=[1]), LIMITS, str), "token-not-greedy")


@pytest.mark.parametrize(
    ("temperature", "top_p", "code"),
    [
        (0.8, 0.95, None),
        (1.0, 0.95, "sampling-distribution"),
        (0.4, 0.95, "sampling-distribution"),
        (0.8, 1, "token-outside-nucleus"),
    ],
)
def test_sampled_tokens_must_come_from_the_right_distribution(temperature, top_p, code):
    truth = random(0, 512)
    ranked = (truth / temperature).softmax(-1).sort(descending=True)
    weights = ranked.values * (ranked.values.cumsum(1) - ranked.values < top_p)
    tokens = ranked.indices.gather(1, weights.multinomial(1, generator=torch.Generator().manual_seed(0)))[:, 0].tolist()
    outcome = check_tokens(positions(truth, truth, tokens, temperature=0.8, top_p=0.95), LIMITS, str)
    assert said(outcome, code) if code else outcome.state == "passed"


def test_noise_and_nan_are_gibberish_and_a_shared_loop_is_not():
    truth = random(0, 32)
    assert said(check_gibberish(positions(truth, random(1, 32))), "unlikely-text")
    assert said(check_gibberish(positions(truth, truth * torch.nan, [0] * 32)), "not-finite")
    truth[:, 7] = 30
    assert check_gibberish(positions(truth, truth)).state == "passed"


def test_nonsense_that_repeats_until_the_truth_predicts_it_is_gibberish():
    truth = random(0, 32)
    truth[0, 7], truth[1:, 7] = -5, 30
    assert check_gibberish(positions(truth, torch.zeros(32, 200).index_fill(1, torch.tensor([7]), 1))).state == "failed"


@pytest.mark.parametrize(
    ("rows", "by", "words"),
    [
        (slice(None), 1.01, "1.0% too large"),
        (slice(400, None), 1.05, "decode steps only"),
        (slice(17, 18), 1.1, "at position 17"),
    ],
)
def test_a_block_fails_on_a_change_of_scale_in_decode_alone_and_in_one_row(rows, by, words):
    truth = random(0, 464)
    engine = truth.clone()
    engine[rows] *= by
    assert words in said(check_layers(blocks(truth, engine, decode_from=400), LIMITS), "mlp-error")


@pytest.mark.parametrize(("share", "shown"), [(4.3e-6, "0.00043%"), (0.0075, "0.75%"), (0.28, "28.0%")])
def test_a_small_share_does_not_read_as_zero(share, shown):
    assert percent(share) == shown


def test_a_kernel_that_truncates_in_every_layer_is_no_fault_and_hides_none():
    truth = random(0, 128)

    def outcome(*scales):
        every = [replace(blocks(truth, truth * by).blocks[0], name=f"layer{at}") for at, by in enumerate(scales)]
        return check_layers(Measurements(UNIT, blocks=every), LIMITS)

    assert outcome(0.993, 0.993, 0.993).state == "passed"
    assert [found.where for found in outcome(0.993, 1.003, 0.993).findings] == ["layer1"]
    assert outcome(0.98, 0.98, 0.98).state == "failed"


def test_logits_per_layer_say_where_hidden_states_part():
    measured = positions(random(0, 64), random(0, 64))
    measured.depths = [Depth(f"layer{at}", 1e-3, 1e-3, 0.05, 0.05, 1) for at in range(3)]
    assert check_layer_logits(measured, LIMITS).state == "passed"
    measured.depths[2] = replace(measured.depths[2], error=1)
    assert "after layer2" in said(check_layer_logits(measured, LIMITS), "hidden-states-part")


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"error": 0.02, "scale": 1.02}, "weight-altered"),
        ({"worst_row_error": 1.0}, "weight-altered"),
        ({"error": 1.0, "similarity": 0.0}, "weight-not-loaded"),
        ({"error": 1.4, "similarity": 0.0, "equals": "b"}, "weight-swapped"),
    ],
)
def test_each_way_that_a_weight_is_wrong_has_its_code(changes, code):
    sound = [Weight(name, None, UNIT / 2, UNIT, 0, UNIT, 1.0, 1.0) for name in "abc"]
    assert check_weights(sound, [], [], LIMITS).state == "passed"
    assert said(check_weights([replace(sound[0], **changes), *sound[1:]], [], [], LIMITS), code)


def test_a_kernel_may_shrink_all_experts_a_little_and_no_more():
    def state(*shrinks):
        experts = [
            Weight(str(at), None, np.hypot(1.5, by) * UNIT, UNIT, -1, 0, 1.0, 1 - by * UNIT, is_expert=True)
            for at, by in enumerate(shrinks)
        ]
        return check_weights(experts, [], [], LIMITS).state

    assert state(1.44, 1.44, 1.44) == "passed"
    assert state(0, 0, 1.44) == state(1.44, 1.44, 4) == state(4, 4, 4) == state(-1.44, -1.44, -1.44) == "failed"


def test_a_fault_is_said_to_start_late_only_where_earlier_rows_were_compared():
    truth = random(0, 64)
    late = blocks(truth, torch.cat([truth[:30], 2 * truth[30:]]), decode_from=64)
    assert "starts at position 30" in said(check_layers(late, LIMITS), "mlp-error")
    (block,) = blocks(truth, 2 * truth, decode_from=64).blocks
    only_late = replace(block, rows=replace(block.rows, position=block.rows.position + 30))
    assert "starts at" not in said(check_layers(Measurements(UNIT, blocks=[only_late]), LIMITS), "mlp-error")


def test_queries_that_are_scaled_at_later_positions_are_not_called_wrongly_rotated():
    truth = random(0, 64)

    def finding(later_rows):
        (block,) = blocks(truth, torch.cat([truth[:1], later_rows])).blocks
        return said(
            check_layers(Measurements(UNIT, blocks=[replace(block, kind="queries")]), LIMITS), "attention-error"
        )

    assert "rotation" in finding(truth[1:].roll(1, 1))
    assert "rotation" not in finding(0.9 * truth[1:])
