"""SGLang's arguments: those that the user gives, and those that the harness does. All go into the report."""

import os
from typing import Any

from llm_parity.checkpoints.adapter_keys import largest_rank
from llm_parity.engines.config import NGRAM_SPECULATIVE_TOKENS, EngineConfig, positive
from llm_parity.engines.kv_cache import cache_tokens, context_that_fits
from llm_parity.engines.protocol import Deployment
from llm_parity.engines.servers.command import LOOPBACK

FREE_GPU_SHARE = 0.2
WITHOUT_GRAPHS = {"cuda_graph_backend_decode": "disabled", "cuda_graph_backend_prefill": "disabled"}
_UNQUANTISED_CACHES = ("auto", "bf16", "bfloat16")
_SHRINK_WEIGHTS = {"cpu_offload_gb", "offload_group_size", "quantization", "json_model_override_args"}
_NAME_ADAPTERS = {"enable_lora", "lora_paths", "lora_modules"}
_MOST_REQUESTS = 128
_ONE_CHAIN_OF_DRAFTS = {
    "speculative_algorithm": "NGRAM",
    "speculative_num_draft_tokens": NGRAM_SPECULATIVE_TOKENS + 1,
    "speculative_ngram_max_bfs_breadth": 1,
}


def read_config(arguments: dict[str, Any]) -> EngineConfig:
    """Read the flags. A value of the wrong type counts as not given, and SGLang refuses it later."""
    ranks, stages, replicas = (positive(arguments.get(f"{kind}_size")) or 1 for kind in ("tp", "pp", "dp"))
    quantisation, kv_dtype = arguments.get("quantization"), arguments.get("kv_cache_dtype", "auto")
    share, method = arguments.get("mem_fraction_static"), arguments.get("speculative_algorithm")
    return EngineConfig(
        ranks=ranks,
        replicas=replicas,
        gpu_count=ranks * stages * replicas,
        compiled=_has_graphs(arguments),
        context=positive(arguments.get("context_length")),
        step_tokens=positive(arguments.get("chunked_prefill_size")),
        quantisation=None if quantisation in (None, "bitsandbytes") else str(quantisation),
        bnb_inflight=quantisation == "bitsandbytes",
        quantised_kv_dtype=None if kv_dtype in _UNQUANTISED_CACHES else str(kv_dtype),
        speculative_method=str(method).upper() if method else None,
        speculative_tokens=positive(arguments.get("speculative_num_draft_tokens")) or 0,
        gpu_memory_share=share if isinstance(share, float) else None,
        may_shrink_weights=bool(_SHRINK_WEIGHTS & arguments.keys()),
        pools=bool(arguments.get("is_embedding")),
        lora_flags={name: value for name, value in arguments.items() if "lora" in name and name not in _NAME_ADAPTERS},
    )


def _has_graphs(arguments: dict[str, Any]) -> bool | None:
    if "disable_cuda_graph" in arguments:
        return not arguments["disable_cuda_graph"]
    return True if arguments.get("enable_torch_compile") else None


def environment(compiled: bool, ranks: int, on_gpu: bool) -> dict[str, str]:
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "SGLANG_HOST_IP": LOOPBACK}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if on_gpu:
        variables |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "TRITON_F32_DEFAULT": "ieee"}
    else:
        variables["SGLANG_USE_CPU_ENGINE"] = "1"
    if ranks > 1 and not on_gpu:  # Or it wants a NUMA node for each.
        cores = sorted(os.sched_getaffinity(0))
        shares = (cores[rank::ranks] or cores for rank in range(ranks))
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(",".join(map(str, share)) for share in shares)
        variables["OMP_NUM_THREADS"] = str(max(1, len(cores) // ranks))
    return variables if compiled else variables | {"TORCHDYNAMO_DISABLE": "1"}


def arguments(deployment: Deployment, on_fallbacks: bool) -> dict[str, Any]:
    context = deployment.config.context or context_that_fits(deployment)
    chosen: dict[str, Any] = {
        "model_path": deployment.model.source,
        "dtype": deployment.dtype,
        "disable_cuda_graph": not deployment.compiled,
        "max_total_tokens": cache_tokens(deployment, context),
        "max_running_requests": _MOST_REQUESTS,
        "sleep_on_idle": True,  # Or it would keep a core busy while the reference computes.
    }
    if not deployment.gpus:
        chosen |= {"device": "cpu"} | ({"enable_torch_compile": True} if deployment.compiled else {})
    if on_fallbacks:
        chosen["attention_backend"] = "torch_native"
    if deployment.revision:
        chosen["revision"] = deployment.revision
    if deployment.trust_remote_code:
        chosen["trust_remote_code"] = True
    if deployment.quantise_inflight:
        chosen["quantization"] = "bitsandbytes"
    if deployment.chunk_tokens:
        chosen["chunked_prefill_size"] = deployment.chunk_tokens
    if deployment.speculative:
        chosen |= _ONE_CHAIN_OF_DRAFTS
    if deployment.adapters:
        chosen |= {"enable_lora": True, "max_lora_rank": max(map(largest_rank, deployment.adapters))}
        chosen |= {"lora_backend": "torch_native"} if on_fallbacks else {}
    return chosen | deployment.arguments
