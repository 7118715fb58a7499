"""Fuzzes each case into a run folder."""

from functools import partial
from pathlib import Path

from llm_parity.pipeline.case import prepare_case
from llm_parity.pipeline.planning.naming import case_id
from llm_parity.pipeline.run_writer import RunWriter, file_name, require_writable
from llm_parity.pipeline.session import Session
from llm_parity.records import run_folder
from llm_parity.records.case import Case
from llm_parity.records.finding import info
from llm_parity.records.report import Report
from llm_parity.system.files import write_whole


def fuzz_cases(session: Session, cases: list[Case], seed: int, count: int, report: Report, out: Path) -> Report:
    require_writable(out, cases)
    session.engines.warm_up(cases[0])
    from llm_parity.fuzz.campaign import Campaign  # It imports torch, and the engine starts meanwhile.

    campaigns = [Campaign(session, prepare_case(session, case)) for case in cases]
    writer = RunWriter(report.but(pending=tuple(map(case_id, cases))), out, say=session.say)
    try:
        for campaign in campaigns:
            done = campaign.final_run(campaign.search(seed, count))
            examples = f"{run_folder.LOGS}/{file_name(done.result.id)}.examples.jsonl"
            lines = "".join(f"{workload.model_dump_json()}\n" for workload in campaign.examples)
            writer.write(examples, partial(write_whole, out / examples, lines))
            text = f"Fuzzing with seed {seed} ran {len(campaign.examples)} examples, which are kept in {examples}."
            if campaign.unconfirmed:
                text += f" {campaign.unconfirmed} failed once, and not on a fresh engine: the fault may come and go."
            note = info("scenario", "fuzzed", text).but(severity="warning" if campaign.unconfirmed else "info")
            writer.add(done.result.but(findings=(*done.result.findings, note)), done.log)
    finally:
        writer.finish()
    return writer.report
