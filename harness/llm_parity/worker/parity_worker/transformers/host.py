"""Where things are in a transformers model that generates for one request at a time."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from ..errors import NotApplicableError
from ..probes.host import FinishedStep, ReadInputs, ReadRows, ReadStep, See, Shard, Span, Undo, unwrapped, wrap
from ..probes.messages import ModuleInfo, Naming

_OPERANDS = ("queries", "keys", "values")

_HAS_HOOKS = "it runs eagerly, and is read through hooks"


class TransformersHost:
    rank = 0

    def __init__(self, model: Any) -> None:
        self.model, self.dtype, self.device = model, model.dtype, model.device
        self._request, self._start, self._count, self._prompt_length = "", 0, 0, 0
        self._watchers: dict[Any, dict[int, See]] = defaultdict(dict)
        model.register_forward_pre_hook(self._advance, with_kwargs=True)
        if hasattr(ALL_ATTENTION_FUNCTIONS, "get_interface"):
            wrap(ALL_ATTENTION_FUNCTIONS, "get_interface", lambda get, *names, **how: self._watched(get(*names, **how)))
        else:  # Before transformers 5, a model looks its kernel up by name. Eager attention is then not seen.
            for name in list(ALL_ATTENTION_FUNCTIONS):
                ALL_ATTENTION_FUNCTIONS[name] = self._watched(ALL_ATTENTION_FUNCTIONS[name])

    def begin(self, request: str, prompt_length: int) -> None:
        self._request, self._start, self._count, self._prompt_length = request, 0, 0, prompt_length

    def _advance(self, model: Any, args: Any, inputs: dict[str, Any]) -> None:
        self._start += self._count
        tokens = inputs.get("input_ids")  # An adapter that learns a prompt gives embeddings.
        self._count = max(1, self._prompt_length - self._start) if tokens is None else tokens.shape[1]

    def _before_model(self, call: Callable[[dict[str, Any]], None]) -> Undo:
        handle = self.model.register_forward_pre_hook(lambda model, args, inputs: call(inputs), with_kwargs=True)
        return handle.remove

    def watch_steps(self, see: Callable[[ReadStep], None]) -> Undo:
        return self._before_model(lambda inputs: see(lambda: [Span(self._request, self._start, self._count, 0)]))

    def watch_inputs(self, see: Callable[[ReadInputs], None]) -> Undo:
        def read(inputs: dict[str, Any]) -> tuple[list[int], list[int]]:
            positions, planned = inputs.get("position_ids"), range(self._start, self._start + self._count)
            tokens = inputs["input_ids"][0].tolist()
            return tokens, [*planned] if positions is None else positions.flatten(0, -2)[0].tolist()

        return self._before_model(lambda inputs: see(lambda: read(inputs)))

    def watch_logits(self, see: See) -> Undo:
        handle = self.model.register_forward_hook(lambda model, args, output: see(output.logits[:, -1]))
        return handle.remove

    def _watched(self, kernel: Callable[..., Any]) -> Callable[..., Any]:

        def attend(module: Any, *operands: Any, **settings: Any) -> Any:
            for at, see in self._watchers[module].items():
                # Keys and values come out of the cache. A static one has room after them, and a sliding one forgets.
                end = min(operands[at].shape[2], self._start + self._count)
                see(operands[at][0, :, end - self._count : end].transpose(0, 1))
            return kernel(module, *operands, **settings)

        return attend

    def watch_operand(self, block: Any, part: str, see: See) -> Undo | None:
        if part not in _OPERANDS:
            return None
        at, watchers = _OPERANDS.index(part), [self._watchers[module] for module in block.modules()]
        for by_operand in watchers:
            by_operand[at] = see

        def undo() -> None:
            for by_operand in watchers:
                by_operand.pop(at, None)

        return undo

    def watch_choice(self, moe_block: Any, see: See) -> Undo | None:
        def hook(module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
            tensors = (value for value in (*args, *options.values()) if isinstance(value, torch.Tensor))
            if (chosen := next((tensor for tensor in tensors if not tensor.is_floating_point()), None)) is not None:
                see(chosen)

        experts = getattr(moe_block, "experts", None)
        return None if experts is None else experts.register_forward_pre_hook(hook, with_kwargs=True).remove

    def describe(self, module: Any) -> ModuleInfo:
        return ModuleInfo(is_matrix=isinstance(module, (torch.nn.Linear, torch.nn.Embedding, Conv1D)))

    def naming(self, tensors: list[str]) -> Naming:
        return Naming()

    def columns(self, module: Any) -> tuple[int, int, int]:
        layer = unwrapped(module)
        width = getattr(layer, "in_features", None) or layer.weight.shape[0 if isinstance(layer, Conv1D) else 1]
        return 0, width, width

    def multiply(self, module: Any, rows: torch.Tensor, adapter: int | None) -> torch.Tensor | None:
        if adapter is not None:
            return _added(module, rows, f"adapter{adapter}")
        layer = unwrapped(module)
        if hasattr(layer, "quant_state") or hasattr(layer, "state"):  # bitsandbytes has packed it.
            bias, layer.bias = layer.bias, None
            try:
                return layer(rows)
            finally:
                layer.bias = bias
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        return torch.cat([rows.float() @ part.float().T for part in weight.split(4096)], 1)

    def shards(self, module: Any, outputs: torch.Tensor) -> list[Shard]:
        return [Shard(0, outputs)]

    def inverse_of_loading(self, name_in_files: str, leaf: str) -> None:
        return None

    def routes_in_kernel(self, moe_block: Any) -> bool:
        return False

    def run_experts(self, moe_block: Any, rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        return moe_block.experts(rows, chosen[:, None], torch.ones_like(rows[:, :1]))

    def expert_tensors(self, moe_block: Any) -> list[torch.Tensor]:
        return list(moe_block.experts.parameters())

    def watch_step_ends(self, see: Callable[[Callable[[], FinishedStep]], None]) -> Undo:
        raise NotApplicableError(_HAS_HOOKS)

    def reader(self, module: Any, part: str) -> ReadRows:
        raise NotApplicableError(_HAS_HOOKS)

    def watch_truncating_kernels(self, see: Callable[[], None]) -> Undo | None:
        return None


def _added(module: Any, rows: torch.Tensor, name: str) -> torch.Tensor | None:
    if name not in getattr(module, "lora_A", ()):
        return None
    down, up = module.lora_A[name].weight.double(), module.lora_B[name].weight.double()
    return rows.double() @ down.T @ up.T * module.scaling[name]
