"""The healthy margin, as measured on one kind of hardware."""

from pydantic import Field

from llm_parity.records.base import Record

SCHEMA = 1


class Calibration(Record):
    schema_version: int = Field(default=SCHEMA, alias="schema")
    hardware: str
    measured: str
    engine: str
    cases: int
    peaks: dict[str, float]
    """The highest healthy score, by the name of its limit."""
