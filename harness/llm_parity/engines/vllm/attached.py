"""The user's running vLLM, as a loaded engine."""

import functools
from typing import Any

from llm_parity.engines.probed.attached import attached_to
from llm_parity.engines.protocol import Deployment, LoadedEngine
from llm_parity.engines.vllm import environments
from llm_parity.engines.vllm.engine import VllmEngine
from llm_parity.engines.vllm.streams import why_streams_differ
from llm_parity.errors import InputError
from llm_parity.records.report import EngineIdentity
from llm_parity.worker.parity_worker.identity import identify_vllm
from llm_parity.worker.parity_worker.vllm.attached import AttachedModel
from llm_parity.worker.parity_worker.vllm.extension import call_probes

NAME = VllmEngine.traits.name
_NEEDS_EXTENSION = (
    "This vLLM runs in a process of its own, which the probes cannot reach. Start it with "
    'LLM(..., worker_extension_cls="llm_parity.WorkerExtension"), or let your own extension inherit from that class.'
)


def attach(llm: Any, lora_request: Any, deployment: Deployment) -> LoadedEngine:
    model = AttachedModel(llm, _rpc_method(llm), lora_request)
    return attached_to(model, deployment, identity_of(llm), VllmEngine.behaviour, why_streams_differ(deployment))


def tokenizer_of(llm: Any) -> Any:
    return llm.get_tokenizer()


def require_idle(llm: Any) -> None:
    engine = getattr(llm, "llm_engine", None)
    if engine is None or not hasattr(llm, "collective_rpc"):
        problem = f"llm must be a vllm.LLM or an sglang.Engine, and is a {type(llm).__name__}."
        raise InputError(f"{problem} For a server, use `parity check`.")
    if engine.is_sleeping():
        raise InputError("The engine is asleep, and so holds no weights. Call llm.wake_up() first.")
    if engine.has_unfinished_requests():
        raise InputError("The engine is working on other requests. Check it between steps, when those have finished.")


def is_in_this_process(llm: Any) -> bool:
    return hasattr(llm.llm_engine.engine_core, "engine_core")


def _rpc_method(llm: Any) -> Any:
    """Return what `collective_rpc` is to call.

    A function can be handed to a worker in this process only. Others must have the method already.
    """
    from vllm.utils.import_utils import resolve_obj_by_qualname

    parallel = llm.llm_engine.vllm_config.parallel_config
    if parallel.worker_extension_cls and hasattr(resolve_obj_by_qualname(parallel.worker_extension_cls), "parity_call"):
        return "parity_call"
    if not is_in_this_process(llm) or parallel.world_size > 1:
        raise InputError(_NEEDS_EXTENSION)
    return call_probes


def dtype_of(llm: Any) -> str:
    return str(llm.llm_engine.model_config.dtype).removeprefix("torch.")


def arguments_of(llm: Any) -> dict[str, Any]:
    """Return those of its settings that change what is compared, under their names in --engine-arg."""
    config = llm.llm_engine.vllm_config
    if (
        config.parallel_config.distributed_executor_backend == "external_launcher"
        and config.parallel_config.world_size > 1
    ):
        raise InputError("Each process holds only its own rank of this engine. Check one that has a single rank.")
    arguments = {
        "enforce_eager": bool(config.model_config.enforce_eager),
        "max_model_len": config.model_config.max_model_len,
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "pipeline_parallel_size": config.parallel_config.pipeline_parallel_size,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "quantization": config.model_config.quantization,
        "speculative_config": config.speculative_config and {"method": config.speculative_config.method},
    }
    return {name: value for name, value in arguments.items() if value is not None}


@functools.cache
def _build() -> EngineIdentity:
    return environments.identity_of(identify_vllm())


def identity_of(llm: Any) -> EngineIdentity:
    from llm_parity.worker.parity_worker.vllm.versions import is_compiled

    config = llm.llm_engine.vllm_config
    device = config.device_config.device_type
    return _build().but(device=device, compiled=is_compiled(config), settings=arguments_of(llm))
