"""An engine that runs in the user's own process, and that they go on using."""

from llm_parity.engines.probed.connection import Connection
from llm_parity.engines.probed.runner import ProbedRunner
from llm_parity.engines.probed.taps import ProbedTaps
from llm_parity.engines.probed.weights import ProbedWeights
from llm_parity.engines.protocol import Deployment, EngineFailure, LoadedEngine
from llm_parity.errors import describe
from llm_parity.records.finding import Verdict
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import ApiBehaviour
from llm_parity.worker.parity_worker.errors import is_own
from llm_parity.worker.parity_worker.model import Model
from llm_parity.worker.parity_worker.wire import Call, Result

_PICKED_COLUMNS = 24


class AttachedWorker:
    """It takes the calls that a worker process would."""

    alive = True

    def __init__(self, model: Model) -> None:
        self._model = model

    def call(self, call: Call[Result], doing: str, on_failure: Verdict, timeout: float) -> Result:
        try:
            return self._model.answer(call)
        except Exception as error:
            if is_own(error):
                raise EngineFailure.of_own_code(doing, describe(error)) from error
            raise EngineFailure.judged(on_failure, f"The engine failed while {doing}: {describe(error)}") from error

    def stop(self) -> None:
        """Do nothing: the engine is its owner's to stop."""


def attached_to(
    model: Model,
    deployment: Deployment,
    identity: EngineIdentity,
    behaviour: ApiBehaviour,
    why_streams_differ: str | None = None,
) -> LoadedEngine:
    connection = Connection(AttachedWorker(model), deployment)
    taps = ProbedTaps(connection, why_streams_differ, bool(identity.compiled))
    runner = ProbedRunner(connection, identity, taps, behaviour)
    return LoadedEngine(runner, taps, ProbedWeights(connection, taps, _PICKED_COLUMNS))
