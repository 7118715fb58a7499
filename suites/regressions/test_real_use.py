"""The engine as it is really used: with drafts, under pressure, in conversation, and with weights that change."""

import pytest


@pytest.mark.parametrize("scenario", ["speculative", "pressure", "multi-turn"])
def test_scenario(check, small, scenario):
    check(small, scenario=scenario)


def test_weight_reload(check, small):
    # Only in float32 does every CPU keep packed copies of the weights, which a reload can leave stale.
    check(small, scenario="weight-reload", dtype="float32")
