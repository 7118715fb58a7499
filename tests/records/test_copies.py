import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from llm_parity.records.case import Case

CASE = Case(model="model")


def test_a_changed_copy_is_validated():
    assert CASE.but(max_tokens=4).max_tokens == 4
    with pytest.raises(TypeError, match="no field dtpye"):
        CASE.but(dtpye="float32")
    with pytest.raises(ValidationError, match="max_tokens"):
        CASE.but(max_tokens=-1)


@pytest.mark.slow
def test_mypy_refuses_an_unknown_field_and_a_wrong_type(tmp_path):
    calls = ['dtype="float32"', 'dtpye="float32"', 'max_tokens="4"']
    lines = ["from llm_parity.records.case import Case", *(f'Case(model="m").but({call})' for call in calls)]
    (tmp_path / "use.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path / "cache", tmp_path / "use.py"]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    assert [f"use.py:{line}: error" in output for line in (2, 3, 4)] == [False, True, True], output
