"""Reaches the rows at a tap. Engines call their modules in a few ways, and each is known by its signs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .host import Host, See, Undo, unwrapped, wrap
from .messages import TapPoint

OPERANDS = ("queries", "keys", "values", "shared-keys")
_PRODUCTS = (torch.nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)


class Sink:
    """Takes the rows of each step. A probe that fails is noted as a problem, and never fails the engine."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self.row_count = 0
        """How many rows the step has. It is zero outside of the steps that are watched."""

    def note(self, key: str, rows: torch.Tensor) -> None:
        raise NotImplementedError

    def replace(self, key: str, rows: torch.Tensor) -> list[int]:
        """Change rows in place, and return their places."""
        return []

    def guarded(self, probe: Callable[..., None], *args: Any) -> None:
        try:
            probe(*args)
        except Exception as error:
            self.problem = self.problem or f"a probe failed with {type(error).__name__}: {error}"

    def hook(self, probe: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: self.guarded(probe, *args) if self.row_count else None

    def rows_of(self, values: torch.Tensor) -> torch.Tensor:
        """Return a view without the batch dimension, which transformers' modules have."""
        return values[0] if len(values) == 1 and self.row_count > 1 else values


def attach(host: Host, tap: TapPoint, sink: Sink) -> list[Undo]:
    module, part = host.model.get_submodule(tap.module), tap.part
    hooks = _TapHooks(tap, sink)
    undo: list[Undo | None]
    if part in OPERANDS:
        undo = [host.watch_operand(module, part, sink.hook(hooks.note))]
    elif part in ("positions", "token_type_ids"):
        undo = [_watch_argument(module, part, sink.hook(lambda rows: sink.note(tap.key, rows)))]
    elif part == "choice":
        undo = [host.watch_choice(module, sink.hook(lambda chosen: hooks.note(chosen.float())))]
    elif part == "logits" and not _gives_logits(host, module):
        undo = [_watch_product(module, sink.hook(hooks.note))]
    elif part in ("output", "logits"):
        undo = [module.register_forward_hook(sink.hook(hooks.after), with_kwargs=True).remove, *_defer_residual(module)]
    elif tap.adds_residual:
        undo = [
            module.register_forward_pre_hook(sink.hook(hooks.before_sum), with_kwargs=True).remove,
            module.register_forward_hook(sink.hook(lambda module, args, output: hooks.note(output[1]))).remove,
        ]
    else:
        undo = [module.register_forward_pre_hook(sink.hook(hooks.before), with_kwargs=True).remove]
    return list(filter(None, undo))


def float_inputs(args: tuple[Any, ...], options: dict[str, Any]) -> list[torch.Tensor]:
    """Return a module's rows first. A norm may get the residual stream after them."""
    inputs = (options.get("hidden_states"), *args, *options.values())
    tensors = {id(value): value for value in inputs if isinstance(value, torch.Tensor) and value.is_floating_point()}
    return list(tensors.values())


class _TapHooks:
    def __init__(self, tap: TapPoint, sink: Sink) -> None:
        self._key, self._piece, self._sink = tap.key, tap.piece, sink

    def note(self, values: torch.Tensor) -> None:
        self._sink.note(self._key, self._sink.rows_of(values))

    def _replace(self, values: torch.Tensor) -> list[int]:
        return self._sink.replace(self._key, self._sink.rows_of(values))

    def before(self, module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        for rows in float_inputs(args, options)[:1]:
            self._replace(rows)
            self.note(rows)

    def before_sum(self, module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        rows, residual = float_inputs(args, options)[:2]
        if replaced := self._replace(rows):
            self._sink.rows_of(residual)[replaced] = 0

    def after(self, module: Any, args: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        if output is None:  # It fills a tensor that it is given.
            output = inspect.signature(module.forward).bind(*args, **options).arguments.get("output")
        rows, *rest = output if isinstance(output, tuple) else (output,)
        if not isinstance(rows, torch.Tensor):
            return
        if self._piece is not None:
            rows = rows.split(unwrapped(module).output_partition_sizes, -1)[self._piece]
        replaced = self._replace(rows)
        if rest and isinstance(rest[0], torch.nn.Parameter):  # A bias that it leaves its caller to add.
            self._sink.rows_of(rows)[replaced] -= rest[0]
            rows = rows + rest[0]
        self.note(rows)


def _watch_argument(model: Any, name: str, see: See) -> Undo:
    """For a number for each token, or one for each axis of M-RoPE."""

    def run(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if options.get(name) is not None:
            see(torch.stack(torch.atleast_2d(options[name]).unbind(), dim=1).float())
        return forward(*args, **options)

    return wrap(model, "forward", run)


def _gives_logits(host: Host, router: Any) -> bool:
    """transformers' own routers go on to choose, even those that are matrices."""
    return host.describe(unwrapped(router)).is_matrix and not type(router).__module__.startswith("transformers")


def _defer_residual(block: Any) -> list[Undo]:
    """A few of transformers' blocks add the residual themselves. That is put off until their own output is seen."""
    names = list(inspect.signature(block.forward).parameters)
    if names[1:2] != ["residual"] or not type(block).__module__.startswith("transformers"):
        return []
    held: list[torch.Tensor] = []

    def withhold(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        held.extend(args[1:2])
        return (args[0], torch.zeros_like(args[1]), *args[2:]) if held else args

    def add(module: Any, args: tuple[Any, ...], output: Any) -> None:
        if held:
            (output[0] if isinstance(output, tuple) else output).add_(held.pop())

    return [block.register_forward_pre_hook(withhold).remove, block.register_forward_hook(add).remove]


class _FirstProduct(TorchFunctionMode):
    def __init__(self, see: See) -> None:
        super().__init__()
        self._see: See | None = see

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self._see and function in _PRODUCTS:
            self._see(result)
            self._see = None
        return result


def _watch_product(router: Any, see: See) -> Undo:
    """For a router that multiplies by its matrix itself, and returns only what it has chosen."""

    def route(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with _FirstProduct(see):
            return forward(*args, **options)

    return wrap(router, "forward", route)
