"""Tells the harness what the engine is made of, and what happens at each tap in one short step."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .host import Host, ReadStep, Undo, unwrapped
from .messages import ModuleTree, ProbeReply, TapCalls, TapPoint
from .replies import reply_of
from .taps import Sink, attach, float_inputs

_PART_OF_ADAPTER = re.compile(r"\.(base_layer|lora_\w+|original_module|modules_to_save)(\.|$)")


def describe_modules(host: Host, tensors: list[str]) -> ModuleTree:
    modules = {}
    for name, outer in host.model.named_modules(remove_duplicate=False):
        if not _PART_OF_ADAPTER.search(name):
            module = getattr(outer, "original_module", unwrapped(outer))
            held = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            length = len(module) if isinstance(module, torch.nn.ModuleList) else None
            modules[name] = replace(host.describe(module), tensors=[leaf for leaf, _ in held], length=length)
    return ModuleTree(modules, host.naming(tensors))


def check_readers(host: Host, taps: list[TapPoint]) -> list[ProbeReply[None]]:
    def check(tap: TapPoint) -> None:
        host.reader(host.model.get_submodule(tap.module), tap.part)

    return [reply_of(partial(check, tap)) for tap in taps]


class Surveyor(Sink):
    """It looks at how modules are called, and never at whether their numbers are right."""

    def __init__(self, host: Host, taps: list[TapPoint]) -> None:
        super().__init__()
        self._host = host
        self._calls: dict[str, TapCalls] = {}
        self._last_output: torch.Tensor | None = None
        self._norms_with_residual: dict[str, tuple[Any, torch.Tensor]] = {}
        self._kernels = 0
        self._undo: list[Undo] = [host.watch_steps(partial(self.guarded, self._begin_step))]
        self._undo += filter(None, [host.watch_truncating_kernels(self._count_kernel)])
        for tap in taps:
            self.guarded(self._attach, tap)

    def _count_kernel(self) -> None:
        self._kernels += 1

    def _attach(self, tap: TapPoint) -> None:
        self._undo += attach(self._host, tap, self)
        if tap.part == "stream":
            module, hook = self._host.model.get_submodule(tap.module), partial(self._note_call, tap.key)
            self._undo.append(module.register_forward_pre_hook(self.hook(hook), with_kwargs=True).remove)

    def _begin_step(self, read_step: ReadStep) -> None:
        rows = sum(span.rows for span in read_step())
        self.row_count = 0 if self._calls or rows == 1 else rows  # In a server, another client may be decoding.

    def note(self, key: str, rows: torch.Tensor) -> None:
        width = rows[0].numel() if rows.ndim > 1 and len(rows) >= self.row_count else 0
        heads = rows.shape[1] if rows.ndim == 3 else 0
        self._calls.setdefault(key, TapCalls(width=width, heads=heads, kernels_before=self._kernels)).count += 1
        if key.endswith(":output"):
            self._last_output = rows.nan_to_num()

    def _note_call(self, key: str, module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        inputs = float_inputs(args, options)
        if inputs and self._last_output is not None:
            self._calls[key].gets_last_output = self.rows_of(inputs[0]).nan_to_num().equal(self._last_output)
        if len(inputs) == 2 and inputs[0].shape == inputs[1].shape and "norm" in type(module).__name__.lower():
            self._norms_with_residual[key] = module, torch.ones_like(inputs[0])

    def _note_sum(self, key: str, norm: Any, ones: torch.Tensor) -> None:
        """Some norms hand the residual back as it came. It is tried on ones, since a faulty block may add nothing."""
        output = norm.forward(ones.clone(), ones.clone())
        self._calls[key].adds_residual = isinstance(output, tuple) and not output[1].equal(ones)

    def finish(self) -> dict[str, TapCalls]:
        for undo in reversed(self._undo):
            undo()
        for key, (norm, ones) in self._norms_with_residual.items():
            self.guarded(self._note_sum, key, norm, ones)
        if self.problem:
            raise RuntimeError(self.problem)
        return self._calls
