"""Runs cases on this machine: one after another, or side by side with each on GPUs of its own."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

from llm_parity.records.case import Case
from llm_parity.runner.planning.naming import case_id
from llm_parity.runner.session import Finished, Session, refused
from llm_parity.system.progress import Milestone

_sessions: list[Session] = []


def one_by_one(session: Session, cases: list[Case]) -> Iterator[Finished]:
    for number, case in enumerate(cases, 1):
        session.say(Milestone(f"[{number}/{len(cases)}] {case_id(case)}"))
        yield session.run(case)


def side_by_side(cases: list[Case], jobs: int) -> Iterator[Finished]:
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), initializer=_start_worker)
    try:
        futures = {pool.submit(_run_in_worker, case): case for case in cases}
        for future in as_completed(futures):
            try:
                yield future.result()
            except BrokenProcessPool:
                yield refused(
                    futures[future], "A process of the harness died, perhaps for lack of memory. Lower --jobs."
                )
    finally:
        workers = list((pool._processes or {}).values())
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.terminate()


def _start_worker() -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    _sessions.append(Session())


def _run_in_worker(case: Case) -> Finished:
    try:
        return _sessions[0].run(case)
    finally:
        _sessions[0].release()
