"""Runs cases side by side on this machine, each on GPUs of its own."""

import multiprocessing
import os
import threading
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.outcomes import Finished, not_started
from llm_parity.pipeline.session import Session
from llm_parity.records.case import Case

_sessions: list[Session] = []


def side_by_side(cases: list[Case], jobs: int) -> Generator[Finished, None, None]:
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), initializer=_start_worker)
    try:
        futures = {pool.submit(_run_in_worker, case): case for case in cases}
        for future in as_completed(futures):
            try:
                yield future.result()
            except BrokenProcessPool:
                yield not_started(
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
        return run_case(_sessions[0], case)
    finally:
        _sessions[0].engines.release()
