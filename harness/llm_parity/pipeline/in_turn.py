"""Runs cases in their order. Where it can, the engine works on the next while the reference measures the last."""

from __future__ import annotations

import contextlib
import shutil
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from llm_parity.engines.protocol import SharesCores
from llm_parity.pipeline.case import conclude_case, preload_references, record_case, run_prepared
from llm_parity.pipeline.engine_holder import engine_key
from llm_parity.pipeline.outcomes import CASE_ERRORS, Finished, not_started
from llm_parity.pipeline.planning.naming import case_id
from llm_parity.pipeline.session import Session
from llm_parity.records.capture import Capture
from llm_parity.records.case import Case
from llm_parity.system import cache
from llm_parity.system.progress import Milestone, Notice

if TYPE_CHECKING:
    from llm_parity.pipeline.planning.prepare import PreparedCase

Prepare = Callable[[Case], "PreparedCase"]


def run_in_turn(session: Session, cases: list[Case], prepare: Prepare) -> Generator[Finished, None, None]:
    """Yield each case's result, in order. Close the iterator where it is not read to its end."""
    for _, places in groupby(range(len(cases)), lambda at: engine_key(cases[at])):
        turns = [_Turn(session, cases, at) for at in places]
        if (engine := _engine_beside_reference(session, turns[0].case)) and len(turns) > 1:
            yield from _overlapped(turns, prepare, engine)
            continue
        while turns:
            turn = turns.pop(0)  # So that a finished case's files are let go.
            turn.announce()
            turn.prepare(prepare)
            yield turn.run()


def _engine_beside_reference(session: Session, case: Case) -> SharesCores | None:
    """Start the engine, and return it if it can run beside the reference, else None."""
    with contextlib.suppress(*CASE_ERRORS):  # The case reports it.
        session.engines.warm_up(case)
        if isinstance(engine := session.engines.get(case), SharesCores) and engine.leaves_a_core():
            return engine
    return None


def _overlapped(turns: list[_Turn], prepare: Prepare, engine: SharesCores) -> Iterator[Finished]:
    with cache.scratch() as scratch, ThreadPoolExecutor(1) as thread:
        try:
            turns[0].begin_recording(prepare, thread, scratch)
            while turns:
                turns[0].announce()
                for following in turns[1:2]:
                    following.begin_recording(prepare, thread, scratch)
                yield turns[0].finish(beside=turns[1].recording if turns[1:] else None)
                del turns[0]
        finally:
            for turn in reversed(turns):
                turn.abandon(engine)


class _Turn:
    def __init__(self, session: Session, cases: list[Case], at: int) -> None:
        self._session, self._at, self.case = session, at, cases[at]
        self._heading = Milestone(f"[{at + 1}/{len(cases)}] {case_id(self.case)}")
        self._is_announced = threading.Event()
        self._prepared: PreparedCase | Exception
        self.recording: Future[Capture] | None = None

    def announce(self) -> None:
        self._session.say(self._heading)
        self._is_announced.set()

    def _say(self, text: str) -> None:
        """Report a step, once the case is announced.

        Until its turn, its steps would seem to be those of the case before it.
        """
        if self._is_announced.is_set() or isinstance(text, Notice):
            self._session.say(text)

    def prepare(self, prepare: Prepare) -> None:
        try:
            self._prepared = prepare(self.case)
        except CASE_ERRORS as error:
            self._prepared = error

    def run(self) -> Finished:
        prepared = self._prepared
        return (
            not_started(self.case, prepared)
            if isinstance(prepared, Exception)
            else run_prepared(self._session, prepared)
        )

    def begin_recording(self, prepare: Prepare, thread: ThreadPoolExecutor, scratch: Path) -> None:
        self.prepare(prepare)
        if not isinstance(self._prepared, Exception):
            self.recording = thread.submit(self._record, self._prepared, scratch / str(self._at))

    def _record(self, prepared: PreparedCase, folder: Path) -> Capture:
        folder.mkdir()
        return record_case(self._session, prepared, folder, say=self._say)

    def finish(self, beside: Future[Capture] | None) -> Finished:
        from llm_parity.reference.threads import on_one_core_until

        if self.recording is None or isinstance(self._prepared, Exception):
            return self.run()
        try:
            with on_one_core_until(self.recording.done), contextlib.suppress(*CASE_ERRORS):
                preload_references(self._session, self._prepared)
            capture = self.recording.result()
            with on_one_core_until(lambda: beside is None or beside.done()):
                result = conclude_case(self._session, self._prepared, capture)
        except CASE_ERRORS as error:
            return not_started(self.case, error)
        shutil.rmtree(capture.folder)
        return Finished(result, capture.log)

    def abandon(self, engine: SharesCores) -> None:
        while self.recording and not self.recording.cancel() and not self.recording.done():
            engine.interrupt()
            wait([self.recording], timeout=0.1)
