"""The references of a case, kept for the next case that has the same."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from llm_parity.measure.reference_plan import ReferencePlan
from llm_parity.reference.device import choose_device
from llm_parity.reference.models.reference import Reference
from llm_parity.system import cache

Value = TypeVar("Value")


@dataclass(frozen=True)
class References:
    plan: ReferencePlan
    fp32: Reference
    unquantised: Reference | None
    key: str
    """Equal for two that compute the same."""
    _memory: dict[str, tuple[str, Any]] = field(default_factory=dict)

    def remembered(self, work: Callable[[], Value], topic: str, *inputs: object) -> Value:
        """Do the work, or recall it. The last result of each topic is kept."""
        key = cache.digest(*inputs)
        if topic not in self._memory or self._memory[topic][0] != key:
            self._memory[topic] = (key, work())
        result: Value = self._memory[topic][1]
        return result

    def forget(self) -> None:
        self._memory.clear()


def references_for(
    plan: ReferencePlan, device: str | None, gpus: tuple[str, ...], last: References | None
) -> References:
    """Return the references for a plan.

    Nothing is loaded until it is used. Without `device`, the first of `gpus` is taken if it has room.
    """
    device = device or choose_device(plan.fp32.model, plan.fp32.dtype, gpus)
    key = cache.digest(plan.fp32.key, [adapter and adapter.fingerprint for adapter in plan.adapters], device)
    if last and last.key == key:
        return replace(last, plan=plan)
    unquantised = None
    if plan.unquantised:
        unquantised = Reference(replace(plan.unquantised, device=device), plan.adapters, same_dtype=False)
    return References(plan, Reference(replace(plan.fp32, device=device), plan.adapters), unquantised, key)
