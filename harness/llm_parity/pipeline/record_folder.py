"""`parity record`: runs cases on the engine, and keeps their captures."""

import shutil
from collections.abc import Callable
from pathlib import Path

from llm_parity.pipeline.case import record_case
from llm_parity.pipeline.machine import versions
from llm_parity.pipeline.outcomes import unstarted_capture
from llm_parity.pipeline.planning.naming import case_id, model_name
from llm_parity.pipeline.run import prepare_all
from llm_parity.pipeline.run_writer import file_name, require_outside_checkpoints
from llm_parity.pipeline.session import Session
from llm_parity.records import capture_folder
from llm_parity.records.capture import Capture
from llm_parity.records.capture_folder import Index
from llm_parity.records.case import Case
from llm_parity.system import cache
from llm_parity.system.files import FolderLock
from llm_parity.system.progress import Milestone


def record_cases(session: Session, cases: list[Case], out: Path, on_capture: Callable[[Capture], None]) -> None:
    capture_folder.require_replaceable(out)
    require_outside_checkpoints(out, cases)
    by_id = prepare_all(session, cases, needs_reference=False)
    index = Index(title=model_name(cases[0]), versions=versions(), pending=tuple(map(case_id, cases)))
    with FolderLock(out):
        capture_folder.start(out, index)
        for number, case in enumerate(cases, 1):
            prepared = by_id[case_id(case)]
            session.say(Milestone(f"[{number}/{len(cases)}] {case_id(case)}"))
            # The engine writes into the cache, which a container around it has mounted.
            with cache.scratch() as folder:
                if isinstance(prepared, Exception):
                    capture = unstarted_capture(case, prepared).but(folder=folder)
                else:
                    # Another machine might not draw the very same values, so seeded adapters go along.
                    seeded = prepared.files.engine_adapters[len(prepared.files.sources.adapters) :]
                    for at, adapter in enumerate(seeded):
                        shutil.copytree(adapter.folder, folder / capture_folder.ADAPTERS / str(at))
                    capture = record_case(session, prepared, folder)
                name = file_name(case_id(case))
                capture_folder.write_case(capture, out / capture_folder.CASES / name)
            index = index.but(cases=(*index.cases, name), pending=index.pending[1:])
            capture_folder.write_index(out, index)
            on_capture(capture)
