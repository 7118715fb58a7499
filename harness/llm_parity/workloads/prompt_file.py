"""Reads --prompts, in whichever form people keep them."""

from itertools import islice
from pathlib import Path

from llm_parity.errors import InputError
from llm_parity.records.case import Prompt
from llm_parity.workloads.prompt_formats import MOST_PROMPTS, entries_in
from llm_parity.workloads.prompt_records import Reader


def read_with_notes(path: Path) -> tuple[tuple[Prompt, ...], tuple[str, ...]]:
    """Return the prompts, and notes on what was read and left aside, where the file holds more than prompts."""
    entries = list(islice(entries_in(path), MOST_PROMPTS + 1))
    if not entries:
        raise InputError(f"{path} holds no prompts. Write one on each line, or leave --prompts out.")
    if len(entries) > MOST_PROMPTS:
        raise InputError(f"{path} has more prompts than the limit of {MOST_PROMPTS:,}. Use a sample of them.")
    reader = Reader(path.parent)
    return tuple(reader.prompt(entry, f"{path}, {place}") for place, entry in entries), reader.notes(path.name)
