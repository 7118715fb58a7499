"""Keeps the references of one case for the next case that has the same."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llm_parity.records.case import Case
from llm_parity.records.coverage import Kernel
from llm_parity.system.progress import Say

if TYPE_CHECKING:
    from llm_parity.measure.references import References
    from llm_parity.reference.case_files import CaseFiles


class ReferenceHolder:
    """It imports torch only when it is first used, so that the engine starts meanwhile."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self._last: References | None = None

    def get(
        self,
        case: Case,
        files: CaseFiles,
        kernels: tuple[Kernel, ...] | None,
        engine_on_gpu: bool,
        gpus: tuple[str, ...] = (),
    ) -> References:
        """Return references that copy these kernels. Unless the case names a device, they may take one of `gpus`."""
        from llm_parity.measure.reference_plan import decide
        from llm_parity.measure.references import references_for

        plan = decide(case, files, engine_on_gpu, self._say, kernels)
        self._last = references_for(plan, case.reference_device, gpus, self._last)
        return self._last

    def free_gpu_memory(self) -> None:
        from llm_parity.reference.device import free_gpu_memory

        self._last = None
        free_gpu_memory()
