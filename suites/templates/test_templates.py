"""Each template's messages, through a real `vllm serve` with that family's parsers."""

import pytest

from suites.templates.families import FAMILIES, command_of, model_of


@pytest.mark.parametrize("family", FAMILIES)
def test_the_api_returns_what_the_template_writes(parity, family):
    parity.check(model_of(family), name=family, launch=command_of(family), scenario="tools", max_tokens=4)
