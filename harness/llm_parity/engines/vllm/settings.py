"""The arguments and environment that vLLM gets. All of them go into the report."""

from typing import Any

from llm_parity.checkpoints.adapter_keys import largest_rank
from llm_parity.checkpoints.inspection.settings import lacks_processor
from llm_parity.engines.config import NGRAM_SPECULATIVE_TOKENS
from llm_parity.engines.kv_cache import cache_bytes, context_that_fits
from llm_parity.engines.protocol import Deployment

FREE_GPU_SHARE = 0.2
_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)
NGRAM_DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": NGRAM_SPECULATIVE_TOKENS,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}


def environment(compiled: bool, ranks: int, on_gpu: bool) -> dict[str, str]:
    variables = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # With the scheduler in the same process, a batch is scheduled together, and the same way every time.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    if on_gpu:
        variables |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "TRITON_F32_DEFAULT": "ieee"}
    elif ranks > 1:
        variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    if not compiled:
        variables["TORCHDYNAMO_DISABLE"] = "1"
    return variables


def arguments(deployment: Deployment) -> dict[str, Any]:
    context = deployment.config.context or context_that_fits(deployment)
    chosen: dict[str, Any] = {
        "model": deployment.model.source,
        "dtype": deployment.dtype,
        "enforce_eager": not deployment.compiled,
        "max_model_len": context,
        # With the size of the cache given, the share is only checked to be free.
        "kv_cache_memory_bytes": cache_bytes(deployment, context),
        "gpu_memory_utilization": FREE_GPU_SHARE,
        "worker_extension_cls": "parity_worker.vllm.extension.WorkerExtension",
    }
    if deployment.revision and "hf_config_path" not in deployment.arguments:
        # vLLM looks for this commit in every repository that it reads, and another one does not have it.
        chosen["revision"] = deployment.revision
        if "tokenizer" in deployment.arguments:
            chosen["tokenizer_revision"] = "main"
    if deployment.trust_remote_code:
        chosen["trust_remote_code"] = True
    if deployment.has_tower:
        chosen["skip_mm_profiling"] = True  # With the size of the cache given, it would only take time.
    # Where the processor is missing, leaving the tower out would hide that vLLM cannot start.
    elif deployment.model.layout and deployment.model.layout.towers and not lacks_processor(deployment.model):
        chosen["language_model_only"] = True
    if deployment.quantise_inflight:
        chosen["quantization"] = "bitsandbytes"
    if deployment.chunk_tokens:
        size = deployment.chunk_tokens
        chosen |= {"enable_chunked_prefill": True, "max_num_batched_tokens": size, "max_num_seqs": size}
    if deployment.speculative:
        chosen["speculative_config"] = NGRAM_DRAFTS
    if deployment.adapters:
        rank = max(map(largest_rank, deployment.adapters))
        allowed = next((size for size in _LORA_RANKS if size >= rank), rank)
        chosen |= {"enable_lora": True, "max_loras": deployment.adapters_at_once, "max_lora_rank": allowed}
    return chosen | deployment.arguments
