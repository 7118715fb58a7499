import numpy as np
import pytest
import torch

from llm_parity.checks.limits import Limits
from llm_parity.checks.suspects import followed_suspects
from llm_parity.measure.suspects.projecting import Baseline, project
from llm_parity.records.suspects import Suspect, SuspectFit

UNIT, ROWS, WIDTH = 2**-8, 400, 256


def draw(seed, size):
    return size * torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(seed))


def fit(key, effect, errors, control=0.0):
    """`errors` has the engine's error beside its rounding, in each layer."""
    exact, projections = draw(0, 1), []
    for layer, error in enumerate(errors):
        baseline = Baseline(exact, draw(10 + layer, UNIT) + error, None, draw(20 + layer, UNIT) + control, UNIT)
        projections.append(project((f"mlp{layer}", "mlp", None), np.arange(ROWS), baseline, exact + effect, 1))
    return SuspectFit(Suspect("config-misread", key, f"ignores `{key}`"), list(filter(None, projections)))


def named(*fits, faulty=()):
    return [(item.fit.suspect.subject, item.blocks) for item in followed_suspects(list(fits), faulty, Limits())]


TINY, GROSS = draw(1, UNIT / 20), draw(2, 40 * UNIT)
BOTH = ["mlp0", "mlp1"]


def test_an_effect_far_below_rounding_is_named_only_where_the_engine_has_it():
    assert named(fit("cap", TINY, [TINY, TINY])) == [("cap", BOTH)]
    assert named(fit("cap", TINY, [0, 0])) == []


def test_an_effect_that_rounding_has_too_is_not_named():
    assert named(fit("cap", TINY, [TINY, TINY], control=TINY)) == []


def test_a_small_fault_in_one_layer_is_found_there():
    (followed,) = followed_suspects([fit("cap", 4 * TINY, [0, 4 * TINY])], (), Limits())
    assert "in mlp1 only" in followed.finding(is_cause=True).message


@pytest.mark.parametrize(
    "errors", [[GROSS, 0], [GROSS / 2] * 2, [GROSS + draw(3, 10 * UNIT)] * 2], ids=["one layer", "half", "and more"]
)
def test_a_suspect_that_does_not_explain_a_failure_is_not_named(errors):
    assert named(fit("theta", GROSS, errors), faulty=BOTH) == []


def test_a_suspect_is_not_named_for_a_small_share_of_an_error_in_a_block_that_passed():
    assert named(fit("interleave", GROSS, [0, GROSS + draw(3, 150 * UNIT)])) == []


def test_of_two_that_fit_the_better_is_named_and_an_equal_one_is_mentioned():
    errors, near = [GROSS, GROSS], GROSS + draw(3, UNIT)
    assert named(fit("near", near, errors), fit("right", GROSS, errors), faulty=BOTH) == [("right", BOTH)]
    (followed,) = followed_suspects([fit("first", GROSS, errors), fit("second", GROSS, errors)], BOTH, Limits())
    assert "Misreading `second` would have the same effect" in followed.finding(is_cause=True).message


def test_a_kernel_that_truncates_is_not_taken_for_a_small_change_of_scale():
    shrunk = -1.4 * UNIT * draw(0, 1)
    assert named(fit("eps", shrunk, [shrunk, shrunk])) == []


@pytest.mark.parametrize("effect", [0, torch.nan])
def test_no_effect_and_nan_name_nothing(effect):
    assert named(fit("cap", effect, [TINY, TINY]), fit("other", TINY, [torch.nan] * 2)) == []
