import pytest

from suites.variants import shallow

SHORT = ["Bread rises in a warm kitchen because", "def median(values):\n    ordered ="]


@pytest.fixture(scope="session")
def small():
    """Four of SmolLM2's trained layers: enough for faults of loading and of settings, and quick."""
    return shallow()


@pytest.fixture
def check(parity, request):
    """A check on two short prompts, named after the test."""

    def run(model, **options):
        return parity.check(
            model, name=request.node.name.removeprefix("test_"), **{"prompts": SHORT, "max_tokens": 8, **options}
        )

    return run
