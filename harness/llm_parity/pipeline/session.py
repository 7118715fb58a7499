"""What lasts from one case to the next."""

from typing import Self

from llm_parity.pipeline import calibration
from llm_parity.pipeline.engine_holder import EngineHolder
from llm_parity.pipeline.reference_holder import ReferenceHolder
from llm_parity.system.progress import Say, notices_only


class Session:
    """The engine, the references and the limits that the cases of one command share."""

    def __init__(self, say: Say = notices_only) -> None:
        self.say = say
        self.calibration = calibration.of_this_machine()
        self.limits = calibration.limits_of(self.calibration)
        self.references = ReferenceHolder(say)
        self.engines = EngineHolder(say, before_gpus_are_released=self.references.free_gpu_memory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.engines.close()
