"""Where things are in one rank of vLLM."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from ..errors import NotApplicableError
from ..probes import sharding
from ..probes.host import (
    FinishedStep,
    ImageKey,
    ReadInputs,
    ReadRows,
    ReadStep,
    See,
    Shard,
    TowerWatcher,
    Undo,
    unwrapped,
    wrap,
)
from ..probes.messages import ModuleInfo, Naming
from . import kv_cache, versions
from .kernels import CompiledKernels, build_truncates, is_routed_experts, kernel_of

_KERNELS = {"Attention": ("queries", "keys", "values"), "MLAAttention": ("queries", None, "shared-keys")}
_RENAMED_ENDINGS = {".A_log": "A", ".router.layer.weight": "gate.weight", ".expert_bias": "e_score_correction_bias"}


class VllmHost:
    def __init__(self, worker: Any) -> None:
        self._runner, self.rank = worker.model_runner, worker.rank
        self.model, self.dtype, self.device = self._runner.get_model(), worker.model_config.dtype, self._runner.device

    def watch_steps(self, see: Callable[[ReadStep], None]) -> Undo:
        return versions.watch_steps(self._runner, see)

    def watch_inputs(self, see: Callable[[ReadInputs], None]) -> Undo:
        def read(inputs: dict[str, Any]) -> tuple[list[int], list[int]]:
            # A model that may get images is given embeddings, and may have a position for each of their axes.
            tokens = versions.token_buffer(self._runner) if inputs.get("input_ids") is None else inputs["input_ids"]
            return tokens.tolist(), torch.atleast_2d(inputs["positions"])[0].tolist()

        def run(forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
            see(lambda: read(inputs))
            return forward(*args, **inputs)

        return wrap(self.model, "forward", run)  # A class that can be compiled passes hooks by.

    def watch_step_ends(self, see: Callable[[Callable[[], FinishedStep]], None]) -> Undo:
        def run(execute: Callable[..., Any], *args: Any, **options: Any) -> Any:
            output = execute(*args, **options)
            if self._runner.execute_model_state is not None:
                with torch.inference_mode():
                    see(lambda: versions.finished_step(self._runner))
            return output

        return wrap(self._runner, "execute_model", run)

    def reader(self, module: Any, part: str) -> ReadRows:
        if reason := versions.why_steps_cannot_be_read(self._runner):
            raise NotApplicableError(reason)
        if part == "final":
            return lambda step, rows: step.hidden_states[rows]
        return kv_cache.reader(module, part, self.dtype)

    def watch_truncating_kernels(self, see: Callable[[], None]) -> Undo | None:
        if not build_truncates(self.dtype, self.device):
            return None

        def run(forward: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
            with CompiledKernels(see):
                return forward(*args, **inputs)

        return wrap(self.model, "forward", run)

    def watch_logits(self, see: See) -> Undo:
        def compute(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
            if (logits := original(*args, **options)) is not None:
                see(logits)
            return logits

        return wrap(self.model, "compute_logits", compute) if hasattr(self.model, "compute_logits") else lambda: None

    def watch_tower(self, watcher: TowerWatcher) -> list[Undo]:
        waiting: list[ImageKey] = []

        def execute(original: Callable[..., Any], scheduled: Any, *rest: Any, **options: Any) -> Any:
            waiting[:] = [(name, at) for name, numbers in scheduled.scheduled_encoder_inputs.items() for at in numbers]
            for request in scheduled.scheduled_new_reqs:
                for at, feature in enumerate(request.mm_features or ()):
                    tensors = [item.data for item in (feature.data or {}).values() if torch.is_tensor(item.data)]
                    if tensors:
                        watcher.note_pixels((request.req_id, at), max(tensors, key=torch.numel))
            return original(scheduled, *rest, **options)

        def embed(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
            watcher.begin_call()
            embeddings = original(*args, **options)
            watcher.end_call(waiting[: len(embeddings)])
            del waiting[: len(embeddings)]
            return embeddings

        return [wrap(self._runner, "execute_model", execute), wrap(self.model, "embed_multimodal", embed)]

    def watch_operand(self, block: Any, part: str, see: See) -> Undo | None:
        kernels = [(inner, parts) for inner in block.modules() if inner is not block and (parts := _operands_of(inner))]
        if len(kernels) != 1 or part not in kernels[0][1]:
            return None
        kernel, at = kernels[0][0], kernels[0][1].index(part)
        if at and getattr(kernel, "kv_sharing_target_layer_name", None):
            return None  # It reads another layer's cache, whatever it is given.

        def attend(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
            if at < len(args) and args[at] is not None:
                see(args[at])
            return forward(*args, **options)

        return wrap(kernel, "forward", attend)  # The transformers backend passes hooks by.

    def watch_choice(self, moe_block: Any, see: See) -> Undo | None:
        def select(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
            chosen = original(*args, **options)
            see(chosen[1])
            return chosen

        experts = next(filter(_runs_experts, moe_block.modules()), None)
        return None if experts is None else wrap(experts.router, "select_experts", select)

    def describe(self, module: Any) -> ModuleInfo:
        return ModuleInfo(
            is_matrix=isinstance(module, (LinearBase, VocabParallelEmbedding, torch.nn.Linear, torch.nn.Embedding)),
            pieces=len(getattr(module, "output_partition_sizes", ())),
            is_partial=not getattr(module, "reduce_results", True) and getattr(module, "tp_size", 1) > 1,
            runs_experts=_runs_experts(module),
            is_rotary="Rotary" in type(module).__name__ and hasattr(module, "head_size"),
            kernel=kernel_of(module),
        )

    def naming(self, tensors: list[str]) -> Naming:
        packed: dict[str, list[str]] = {}
        for owner in (*map(type, self.model.modules()), self.model):
            packed |= getattr(owner, "packed_modules_mapping", None) or {}  # It can be None in older releases.
        mapper = getattr(self.model, "hf_to_vllm_mapper", None)
        mapped = {name: versions.mapped_name(mapper, name) for name in tensors} if mapper else {}
        return Naming(packed, mapped, _RENAMED_ENDINGS)

    def columns(self, module: Any) -> tuple[int, int, int]:
        layer = unwrapped(module)
        if not isinstance(layer, LinearBase):
            width = getattr(layer, "embedding_dim", None) or layer.weight.shape[1]
            return 0, width, width
        return sharding.columns_of_linear(layer, getattr(layer, "tp_rank", 0))

    def multiply(self, module: Any, rows: torch.Tensor, adapter: int | None) -> torch.Tensor | None:
        layer = unwrapped(module)
        if adapter is not None:
            return self._added(module, rows, adapter) if isinstance(layer, LinearBase) and module is not layer else None
        if isinstance(layer, (LinearBase, ParallelLMHead)):
            return layer.quant_method.apply(layer, rows.to(getattr(layer, "params_dtype", rows.dtype)), None)
        return sharding.multiply_by_table(layer, rows)

    def _added(self, module: Any, rows: torch.Tensor, adapter: int) -> torch.Tensor:
        slot = self._runner.lora_manager._adapter_manager.lora_index_to_id.index(adapter + 1)
        pairs = zip(module.lora_a_stacked, module.lora_b_stacked, strict=True)
        return torch.cat([rows.double() @ down[slot, 0].double().T @ up[slot, 0].double().T for down, up in pairs], 1)

    def shards(self, module: Any, outputs: torch.Tensor) -> list[Shard]:
        layer = unwrapped(module)
        if isinstance(layer, VocabParallelEmbedding):
            return sharding.shards_of_embedding(layer, outputs)
        if not isinstance(layer, LinearBase):
            return [Shard(0, outputs)]
        return sharding.shards_of_linear(layer, outputs, getattr(layer, "tp_rank", 0), getattr(layer, "tp_size", 1))

    def inverse_of_loading(self, name_in_files: str, leaf: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        """Mamba's files have the logarithm of the decay, and vLLM keeps the decay itself."""
        return (lambda decay: (-decay).log()) if name_in_files.endswith(".A_log") and leaf == "A" else None

    def routes_in_kernel(self, moe_block: Any) -> bool:
        return bool(getattr(_routed_experts(moe_block).quant_method, "is_monolithic", True))

    def run_experts(self, moe_block: Any, rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        experts = _routed_experts(moe_block)
        return experts.forward_modular(rows, *sharding.routed_to(chosen, experts.top_k))

    def expert_tensors(self, moe_block: Any) -> list[torch.Tensor]:
        parameters = _routed_experts(moe_block).named_parameters(recurse=False)
        return [values for name, values in parameters if name.startswith(("w13_", "w2_"))]


def _routed_experts(moe_block: Any) -> Any:
    for module in moe_block.modules():
        if is_routed_experts(module):
            return module
    raise LookupError(f"no module of {type(moe_block).__name__} holds the experts")


def _operands_of(module: Any) -> tuple[str | None, ...] | None:
    classes = (kind.__name__ for kind in type(module).__mro__ if kind.__module__.startswith("vllm."))
    return next((_KERNELS[name] for name in classes if name in _KERNELS), None)


def _runs_experts(module: Any) -> bool:
    return hasattr(getattr(module, "router", None), "select_experts")
