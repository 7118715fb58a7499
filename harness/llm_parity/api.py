"""The Python interface."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_parity.errors import InputError, did_you_mean
from llm_parity.pipeline.planning.options import Location, Options
from llm_parity.records import run_folder
from llm_parity.records.report import Report

if TYPE_CHECKING:
    import pandas


def check(model: Location | None = None, *, out: Location | None = None, **options: Any) -> Report:
    """Do what `parity check` does. Options have the flags' names, with underscores.

    A run folder is written only where `out` names one. Bad input raises InputError; all else is a verdict.
    """
    from llm_parity.pipeline.planning.cases import plan
    from llm_parity.pipeline.planning.naming import model_name
    from llm_parity.pipeline.run import run_cases
    from llm_parity.pipeline.run_writer import new_report
    from llm_parity.pipeline.session import Session

    for name in options.keys() - Options.__dataclass_fields__.keys():
        raise InputError(f"check has no option {name!r}.{did_you_mean(name, Options.__dataclass_fields__)}")
    cases = plan(model, Options(**options))
    with Session() as session:
        return run_cases(session, cases, new_report(model_name(cases[0]), []), None if out is None else Path(out))


def check_live(
    model: Any,
    llm: Any,
    *,
    tokenizer: Any = None,
    prompts: Location | Iterable[str] | None = None,
    max_tokens: int | None = None,
    lora_request: Any = None,
    out: Location | None = None,
) -> Report:
    """Check that this running `vllm.LLM` or `SglangEngine` serves this transformers or PEFT model, as it is now.

    A PEFT model's adapter is looked for under `lora_request`, or else merged into the engine's weights.
    The model, the engine's weights and the random state stay as they are.
    """
    from llm_parity.live import checking
    from llm_parity.pipeline.run_writer import RunWriter, new_report, require_writable

    folder = None if out is None else Path(out)
    if folder:
        require_writable(folder, [])
    result = checking.check(model, llm, tokenizer, prompts, max_tokens, lora_request, explain=folder is not None)
    writer = RunWriter(new_report(result.model, [result.id]), folder)
    writer.add(result, "")
    return writer.finish()


def load_report(run_dir: Location) -> Report:
    """Return the report in a run folder."""
    return run_folder.load(Path(run_dir))


def history(folder: Location = "reports/history") -> pandas.DataFrame:
    """Return one row for each case of each run, oldest first."""
    from llm_parity.report.history import read

    return read(Path(folder))
