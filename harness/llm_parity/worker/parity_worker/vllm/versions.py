"""Where the supported releases of vLLM differ. Each function asks the installed one what it has, not its number."""

import dataclasses
import difflib
import importlib
import importlib.util
import inspect
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..errors import BadArgumentError, UnsupportedError
from ..probes.host import FinishedStep, ReadStep, Span, Undo, wrap

_ONLY_FOR_SPEED = ("language_model_only", "skip_mm_profiling")
_QKV_PIECES = {"q": 0, "k": 1, "v": 2}


def unknown_arguments(arguments: dict[str, Any], user_arguments: list[str]) -> list[str]:
    """Return those of the harness's own that an older release lacks, and can do without. Refuse any other."""
    from vllm import LLM, EngineArgs

    known = {field.name for field in dataclasses.fields(EngineArgs)} | set(inspect.signature(LLM.__init__).parameters)
    unknown = [name for name in arguments if name not in known]
    for name in unknown:
        if name in user_arguments or name not in _ONLY_FOR_SPEED:
            near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
            raise BadArgumentError(f"this vLLM has no argument {name}.{near}")
    return unknown


def limit_cache_of_old_cpu_build(size: int | None) -> dict[str, str]:
    """Return the variable that was set. Such builds ignore kv_cache_memory_bytes, and take half of the memory."""
    from vllm.config import CacheConfig
    from vllm.platforms import current_platform

    if not size or not current_platform.is_cpu() or not hasattr(CacheConfig, "cpu_kvcache_space_bytes"):
        return {}
    return {"VLLM_CPU_KVCACHE_SPACE": os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", str(math.ceil(size / 2**30)))}


def is_compiled(config: Any) -> bool:
    """Return whether steps run as a compiled graph or a CUDA graph. Hooks fire in neither."""
    compilation = config.compilation_config
    has_graphs = config.device_config.device_type != "cpu" and getattr(compilation.cudagraph_mode, "name", "") != "NONE"
    return bool(getattr(compilation, "mode", None) or getattr(compilation, "level", None) or has_graphs)


def compiler_choices(config: Any) -> dict[str, list[str]]:
    """Return the passes and the custom operators that a compiled engine has switched on."""
    if not is_compiled(config):
        return {}
    compilation = config.compilation_config
    passes = [name for name, value in vars(compilation.pass_config).items() if value is True]
    return {"compiler_passes": sorted(passes), "custom_ops": sorted(compilation.enabled_custom_ops)}


def reload_weights(llm: Any, folder: str) -> None:
    try:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    except TypeError as error:
        if "weights_path" in str(error):
            raise UnsupportedError("this vLLM does not support reloading from another folder") from error
        raise


def in_place_adapter(name: str, number: int, folder: str) -> Any:
    from vllm.lora.request import LoRARequest

    if not hasattr(LoRARequest, "load_inplace"):
        raise UnsupportedError("this vLLM does not support loading an adapter in place")
    return LoRARequest(name, number, folder, load_inplace=True)


def forcing_parameters(llm: Any, token: int) -> dict[str, Any]:
    """Old releases widen the logits for adapters' tokens, and then crash on `allowed_token_ids`."""
    if getattr(llm.llm_engine.vllm_config.lora_config, "lora_extra_vocab_size", 0):
        return {"logit_bias": {token: 100.0}}
    return {"allowed_token_ids": [token]}


def mapped_name(mapper: Any, name: str) -> tuple[str, int | None] | None:
    """Return the engine's name for a tensor, and its place among those that are fused there."""
    if not hasattr(mapper, "_map_name_with_shard"):
        return next(((mapped, None) for mapped in mapper.apply_list([name])), None)
    mapped, shard = mapper._map_name_with_shard(name) or (None, None)
    first: Any = shard[0] if isinstance(shard, (list, tuple)) else shard
    return mapped and (mapped, _QKV_PIECES.get(first, first))


def most_images(llm: Any) -> int:
    """Return how many a prompt may have. Without a renderer, a release is too old for the probes of the tower."""
    processor = getattr(getattr(llm, "renderer", None), "mm_processor", None)
    if processor is None or not hasattr(llm.llm_engine, "reset_encoder_cache"):
        return 0
    return int(processor.info.allowed_mm_limits.get("image", 0))


def cpu_operators() -> Any:
    return importlib.import_module("vllm._cpu_ops" if importlib.util.find_spec("vllm._cpu_ops") else "vllm._custom_ops")


def token_buffer(runner: Any) -> torch.Tensor:
    return runner.input_buffers.input_ids if hasattr(runner, "input_buffers") else runner.input_ids.gpu


def why_steps_cannot_be_read(runner: Any) -> str | None:
    states = (getattr(sys.modules[kind.__module__], "ExecuteModelState", None) for kind in type(runner).__mro__)
    if not any(name.startswith("slot_mappings") for state in states for name in getattr(state, "_fields", ())):
        return "this release of vLLM does not keep a step's places in the KV cache"
    if getattr(runner.vllm_config.cache_config, "kv_sharing_fast_prefill", False):
        return "with kv_sharing_fast_prefill, the last layers skip most rows"
    return None


def finished_step(runner: Any) -> FinishedStep:
    state = runner.execute_model_state
    if hasattr(state, "input_batch"):
        batch = state.input_batch
        return FinishedStep(batch.input_ids, batch.positions, state.hidden_states, state.slot_mappings_by_layer)
    count, positions = len(state.hidden_states), getattr(runner.positions, "gpu", runner.positions)
    return FinishedStep(token_buffer(runner)[:count], positions[:count], state.hidden_states, state.slot_mappings)


def watch_steps(runner: Any, see: Callable[[ReadStep], None]) -> Undo:
    """Call `see` before each step. vLLM has two model runners, which keep a step's rows in different places."""
    is_v2 = hasattr(runner, "prepare_inputs")

    def prepare(original: Callable[..., Any], scheduled: Any, *rest: Any, **options: Any) -> Any:
        prepared = original(scheduled, *rest, **options)

        def read_step() -> list[Span]:
            speculative = scheduled.scheduled_spec_decode_tokens
            spans = _spans_of_v2(prepared) if is_v2 else _spans_of_v1(runner.input_batch, scheduled)
            return [Span(name, first, rows, len(speculative.get(name, ()))) for name, first, rows in spans]

        see(read_step)
        return prepared

    return wrap(runner, "prepare_inputs" if is_v2 else "_prepare_inputs", prepare)


def _spans_of_v1(batch: Any, scheduled: Any) -> list[tuple[str, int, int]]:
    return [
        (name, int(batch.num_computed_tokens_cpu[place]), int(scheduled.num_scheduled_tokens[name]))
        for place, name in enumerate(batch.req_ids)
    ]


def _spans_of_v2(batch: Any) -> list[tuple[str, int, int]]:
    starts, positions = batch.query_start_loc_np.tolist(), batch.positions.tolist()
    return [
        (name, positions[starts[place]], starts[place + 1] - starts[place]) for place, name in enumerate(batch.req_ids)
    ]
