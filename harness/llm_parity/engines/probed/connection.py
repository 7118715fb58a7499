"""The harness's handle on one model that a worker has loaded."""

import contextlib
import sys
from functools import cached_property
from typing import Protocol

from llm_parity.engines.probed.pairing import Pairing, tensors_to_pair
from llm_parity.engines.protocol import Deployment, EngineFailure, ProbeFailure
from llm_parity.records.finding import Verdict
from llm_parity.worker.parity_worker.messages import Unload
from llm_parity.worker.parity_worker.probes.messages import Answer, DescribeModules, Failed, NotApplicable, ProbeCall
from llm_parity.worker.parity_worker.wire import Call, Result


class Worker(Protocol):
    alive: bool

    def call(self, call: Call[Result], doing: str, on_failure: Verdict, timeout: float) -> Result:
        """Raise EngineFailure where there is no result. Its message says what the engine was `doing`."""

    def stop(self) -> None: ...


class Connection:
    def __init__(self, worker: Worker, deployment: Deployment) -> None:
        self._worker, self._open = worker, True
        self.deployment, self.timeout = deployment, deployment.timeout

    @property
    def is_open(self) -> bool:
        return self._open and self._worker.alive

    def call(self, call: Call[Result], doing: str) -> Result:
        try:
            return self._worker.call(call, doing, "crashed", self.timeout)
        except EngineFailure:
            self._open = False
            raise

    def probe(self, call: ProbeCall[Result], doing: str) -> list[Result]:
        """Return each rank's answer. Raise ProbeFailure unless all have one."""
        answers = []
        for reply in self.call(call, doing):
            match reply:
                case Answer(value):
                    answers.append(value)
                case Failed(problem) | NotApplicable(problem):
                    raise ProbeFailure(problem)
        if not answers:
            raise ProbeFailure("no rank answered")
        return answers

    @cached_property
    def pairing(self) -> Pairing:
        layout = self.deployment.model.layout
        if layout is None:
            raise ProbeFailure("transformers cannot build the model that the engine got")
        tensors = tensors_to_pair(layout, self.deployment.has_tower)
        return Pairing(layout, self.probe(DescribeModules(tensors), "naming its modules")[0], tensors)

    def close(self) -> None:
        if self.is_open and not isinstance(sys.exception(), KeyboardInterrupt):
            with contextlib.suppress(EngineFailure):
                is_reusable = self._worker.call(Unload(), "shutting down", "crashed", 30)
                if not is_reusable:
                    self._worker.stop()
        elif self._open:
            self._worker.stop()
        self._open = False
