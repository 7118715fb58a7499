"""Where things are in one rank of SGLang."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..errors import NotApplicableError
from ..probes import sharding
from ..probes.host import FinishedStep, ReadInputs, ReadRows, ReadStep, See, Shard, Span, Undo, unwrapped, wrap
from ..probes.messages import KernelInfo, ModuleInfo, Naming
from . import kv_pool
from .messages import RunnerInfo

_OPERANDS = ("queries", "keys", "values")
_ADD_ONE_TO_NORMS = ("GemmaForCausalLM",)
_RENAMED_ENDINGS = {".router.layer.weight": "gate.weight", ".expert_bias": "e_score_correction_bias"}


class SglangHost:
    def __init__(self, runner: Any) -> None:
        self._runner, self.rank = runner, torch.distributed.get_rank()
        self.model, self.dtype, self.device = runner.model, runner.dtype, torch.device(runner.device)

    def describe_runner(self) -> RunnerInfo:
        runner = self._runner
        runners = runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner
        graphs = [one for one in runners if one is not None and one is not runner.eager_runner]
        dtype = str(self.dtype).removeprefix("torch.")
        return RunnerInfo(self.device.type, dtype, bool(graphs), type(runner.attn_backend).__name__)

    def _before_step(self, see: Callable[[Any], None]) -> Undo:
        def step(forward: Callable[..., Any], batch: Any, *args: Any, **options: Any) -> Any:
            see(batch)
            return forward(batch, *args, **options)

        return wrap(self._runner, "forward", step)

    def _after_step(self, see: Callable[[Any, Any], None]) -> Undo:
        def step(forward: Callable[..., Any], batch: Any, *args: Any, **options: Any) -> Any:
            output = forward(batch, *args, **options)
            with torch.inference_mode():
                see(batch, output.logits_output)
            return output

        return wrap(self._runner, "forward", step)

    def watch_steps(self, see: Callable[[ReadStep], None]) -> Undo:
        return self._before_step(lambda batch: see(lambda: _spans(batch)))

    def watch_inputs(self, see: Callable[[ReadInputs], None]) -> Undo:
        def run(forward: Callable[..., Any], tokens: Any, positions: Any, *args: Any, **options: Any) -> Any:
            see(lambda: (tokens.tolist(), positions.tolist()))
            return forward(tokens, positions, *args, **options)

        return wrap(self.model, "forward", run)  # The runner passes hooks by.

    def watch_step_ends(self, see: Callable[[Callable[[], FinishedStep]], None]) -> Undo:
        return self._after_step(lambda batch, _: see(lambda: kv_pool.finished_step(self._runner, batch)))

    def reader(self, module: Any, part: str) -> ReadRows:
        if part == "final":
            raise NotApplicableError("its graphs do not keep the final hidden state")
        return kv_pool.reader(self._runner, _attention_of(module), part)

    def watch_logits(self, see: See) -> Undo:
        def show(batch: Any, output: Any) -> None:
            if (logits := getattr(output, "next_token_logits", None)) is not None:
                see(logits)

        return self._after_step(show)

    def watch_truncating_kernels(self, see: Callable[[], None]) -> Undo | None:
        return None

    def watch_operand(self, block: Any, part: str, see: See) -> Undo | None:
        """Watch the backend, since some models leave RoPE to `RadixAttention`."""
        if (kernel := _attention_of(block)) is None or part not in _OPERANDS:
            return None

        def attend(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
            if args[3] is kernel and (operand := args[_OPERANDS.index(part)]) is not None:
                see(operand)
            return forward(*args, **options)

        return wrap(self._runner.attn_backend, "forward", attend)

    def watch_choice(self, moe_block: Any, see: See) -> Undo | None:
        if (chooser := _first(moe_block, TopK)) is None or self.routes_in_kernel(moe_block):
            return None
        routed = chooser.topk_config.top_k - chooser.topk_config.num_shared_topk_slots
        return chooser.register_forward_hook(lambda module, args, output: see(output.topk_ids[:, :routed])).remove

    def describe(self, module: Any) -> ModuleInfo:
        return ModuleInfo(
            is_matrix=isinstance(module, (LinearBase, VocabParallelEmbedding, torch.nn.Linear, torch.nn.Embedding)),
            pieces=len(getattr(module, "output_partition_sizes", ())),
            may_be_partial=not getattr(module, "reduce_results", True) and torch.distributed.get_world_size() > 1,
            is_rotary="Rotary" in type(module).__name__ and hasattr(module, "head_size"),
            kernel=self._kernel_of(module),
        )

    def _kernel_of(self, module: Any) -> KernelInfo | None:
        """No kernel declares its arithmetic. The harness may tell that of a matrix from its answers."""
        if isinstance(module, RadixAttention):
            stored = self._runner.kv_cache_dtype
            name = type(self._runner.attn_backend).__name__
            return KernelInfo(name, "unknown", kv_dtype=str(stored)) if stored.itemsize < 2 else None
        name = type(getattr(module, "quant_method", None)).__name__
        if not isinstance(module, (LinearBase, FusedMoE)) or name.startswith("Unquantized"):
            return None
        return KernelInfo(name, "unknown", is_experts=isinstance(module, FusedMoE))

    def naming(self, tensors: list[str]) -> Naming:
        return Naming(getattr(self.model, "packed_modules_mapping", None) or {}, {}, _RENAMED_ENDINGS)

    def columns(self, module: Any) -> tuple[int, int, int]:
        layer = unwrapped(module)
        if isinstance(layer, LinearBase):
            return sharding.columns_of_linear(layer, get_group_rank_size(layer.tp_group)[0])
        width = getattr(layer, "embedding_dim", None) or layer.weight.shape[1]
        return 0, width, width

    def multiply(self, module: Any, rows: torch.Tensor, adapter: int | None) -> torch.Tensor | None:
        layer = unwrapped(module)
        if adapter is not None:
            is_adapted = isinstance(layer, LinearBase) and hasattr(module, "lora_offsets")
            return self._added(module, rows, adapter) if is_adapted else None
        if isinstance(layer, LinearBase):
            return layer.quant_method.apply(layer, rows.to(layer.params_dtype), None)
        return sharding.multiply_by_table(layer, rows)

    def _added(self, module: Any, rows: torch.Tensor, adapter: int) -> torch.Tensor:
        """The pool holds an adapter once a request has used it. Its scale is kept apart from its weights."""
        manager = self._runner.lora_manager
        key = list(manager.lora_refs)[adapter]
        slot, lora = manager.memory_pool.uid_to_buffer_id[key], manager.loras[key]
        downs = module.lora_a[slot].double().split(lora.config.r)
        ups = module.lora_b[slot, :, : lora.config.r].double().tensor_split(list(module.lora_offsets[1:-1]))
        return lora.scaling * torch.cat([rows.double() @ a.T @ b.T for a, b in zip(downs, ups, strict=False)], 1)

    def shards(self, module: Any, outputs: torch.Tensor) -> list[Shard]:
        layer = unwrapped(module)
        if isinstance(layer, VocabParallelEmbedding):
            return sharding.shards_of_embedding(layer, outputs)
        if not isinstance(layer, LinearBase):
            return [Shard(0, outputs)]
        return sharding.shards_of_linear(layer, outputs, *get_group_rank_size(layer.tp_group))

    def inverse_of_loading(self, name_in_files: str, leaf: str) -> Callable[[torch.Tensor], torch.Tensor] | None:
        if type(self.model).__name__ in _ADD_ONE_TO_NORMS and name_in_files.endswith("norm.weight"):
            raise NotApplicableError("it keeps one plus the weight, rounded")
        return None

    def routes_in_kernel(self, moe_block: Any) -> bool:
        chooser = _first(moe_block, TopK)
        if chooser is None or _first(moe_block, FusedMoE) is None:
            return True
        return getattr(chooser.topk_config.output_format, "name", "STANDARD") != "STANDARD"

    def run_experts(self, moe_block: Any, rows: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        experts = _first(moe_block, FusedMoE)
        dispatched = experts.dispatcher.dispatch(
            hidden_states=rows, topk_output=StandardTopKOutput(*sharding.routed_to(chosen, experts.top_k), None)
        )
        # Not through `forward`, which may sum over the ranks.
        return experts.dispatcher.combine(combine_input=experts.run_moe_core(dispatch_output=dispatched))

    def expert_tensors(self, moe_block: Any) -> list[torch.Tensor]:
        experts = _first(moe_block, FusedMoE)
        parameters = experts.named_parameters(recurse=False) if experts else ()
        return [values for name, values in parameters if name.startswith(("w13_", "w2_"))]


def _spans(batch: Any) -> list[Span]:
    mode, lengths = batch.forward_mode, batch.seq_lens.tolist()
    if mode.is_target_verify():
        rows = batch.spec_info.draft_token_num
        return [Span(name, length, rows, rows - 1) for name, length in zip(batch.rids, lengths, strict=False)]
    if mode.is_extend():
        starts, counts = batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
        return [Span(*span, 0) for span in zip(batch.rids, starts, counts, strict=False)]
    return [Span(name, length - 1, 1, 0) for name, length in zip(batch.rids or (), lengths, strict=False)]


def _first(module: Any, kind: type) -> Any:
    return next((inner for inner in module.modules() if isinstance(inner, kind)), None)


def _attention_of(block: Any) -> Any:
    """Return None for latent attention, which has two kernels and chooses between them at each step."""
    kernels = [inner for inner in block.modules() if isinstance(inner, RadixAttention)]
    return kernels[0] if len(kernels) == 1 else None
