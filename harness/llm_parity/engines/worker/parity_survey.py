"""Tells the harness what the engine is made of, and what happens at each tap in one short step."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch
from parity_host import Host, Undo, unwrapped
from parity_points import Sink, attach, floating

_ADAPTERS_OWN = re.compile(r"\.(base_layer|lora_\w+|original_module|modules_to_save)(\.|$)")


def tree(host: Host, tensors: list[str]) -> dict[str, Any]:
    modules = {}
    for name, outer in host.model.named_modules(remove_duplicate=False):
        if not _ADAPTERS_OWN.search(name):
            module = getattr(outer, "original_module", unwrapped(outer))
            held = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            length = len(module) if isinstance(module, torch.nn.ModuleList) else None
            modules[name] = {"tensors": [leaf for leaf, _ in held], "length": length, **host.describe(module)}
    return {"modules": modules, **host.naming(tensors)}


class Survey(Sink):
    """It looks at how modules are called, and never at whether their numbers are right."""

    def __init__(self, host: Host, taps: list[dict[str, Any]]) -> None:
        super().__init__()
        self._host, self._seen = host, dict[str, dict[str, Any]]()
        self._last_output: torch.Tensor | None = None
        self._with_residual: dict[str, tuple[Any, torch.Tensor]] = {}
        self._undo: list[Undo] = [host.watch_steps(partial(self.guarded, self._begin_step))]
        self._kernels = 0
        self._undo += filter(None, [host.watch_truncating_kernels(self._count_kernel)])
        for tap in taps:
            self.guarded(self._attach, tap)

    def _count_kernel(self) -> None:
        self._kernels += 1

    def _attach(self, tap: dict[str, Any]) -> None:
        self._undo += attach(self._host, tap, self)
        if tap["part"] == "stream":
            module, hook = self._host.model.get_submodule(tap["module"]), partial(self._note_call, tap["key"])
            self._undo.append(module.register_forward_pre_hook(self.hook(hook), with_kwargs=True).remove)

    def _begin_step(self, step: Any) -> None:
        self.count = 0 if self._seen else sum(count for _, _, count, _ in step())

    def note(self, key: str, rows: torch.Tensor) -> None:
        width = rows[0].numel() if rows.ndim > 1 and len(rows) >= self.count else 0
        heads = rows.shape[1] if rows.ndim == 3 else 0
        self._seen.setdefault(key, {"calls": 0, "width": width, "heads": heads, "kernels": self._kernels})["calls"] += 1
        if key.endswith(":output"):
            self._last_output = rows.nan_to_num()

    def _note_call(self, key: str, module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        given, last = floating(args, options), self._last_output
        if given and last is not None:
            self._seen[key]["gets_last_output"] = self.rows_of(given[0]).nan_to_num().equal(last)
        if len(given) == 2 and given[0].shape == given[1].shape and "norm" in type(module).__name__.lower():
            self._with_residual[key] = module, torch.ones_like(given[0])

    def _note_sum(self, key: str, norm: Any, ones: torch.Tensor) -> None:
        """Some norms hand the residual back as it came. It is tried on ones, since a faulty block may add nothing."""
        output = norm.forward(ones.clone(), ones.clone())
        self._seen[key]["adds_residual"] = isinstance(output, tuple) and not output[1].equal(ones)

    def finish(self) -> dict[str, Any]:
        """The taps are in the order that they were reached."""
        for undo in reversed(self._undo):
            undo()
        for key, (norm, ones) in self._with_residual.items():
            self.guarded(self._note_sum, key, norm, ones)
        return {"seen": self._seen, "problem": self.problem}
