"""The engine as it is really used: with drafts, under pressure, in conversation, and with weights that change."""

import pytest


@pytest.mark.parametrize("scenario", ["speculative", "pressure", "multi-turn", "weight-reload"])
def test_scenario(check, small, scenario):
    check(small, scenario=scenario)
