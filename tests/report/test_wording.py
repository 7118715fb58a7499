import pytest

from llm_parity.records.report import PLANTED
from llm_parity.report import diagnosis
from tests.stored import failing, night, passing


@pytest.mark.parametrize(
    ("excuse", "words"), [(None, "diverged"), (PLANTED, "planted fault"), ("https://example.com/1", "known fault")]
)
def test_a_failure_that_a_test_plants_is_not_called_a_known_fault(excuse, words):
    case = failing().but(known_fault=excuse)
    assert diagnosis.tally(night(1, passing(), case)) == f"1 pass, 1 {words}"
    assert words in diagnosis.label(case)
