"""What the worker uses of vLLM, and a search for it in a release's source. Nothing of vLLM is imported."""

import ast
import functools
import re

CLASSES = {
    "entrypoints:LLM": (
        "generate chat supported_tasks collective_rpc llm_engine request_counter reset_prefix_cache "
        "reset_mm_cache renderer get_tokenizer"
    ),
    "entrypoints/pooling:PoolingOfflineMixin": "encode score",
    "engine/arg_utils.py:EngineArgs": (
        "dtype enforce_eager max_model_len kv_cache_memory_bytes gpu_memory_utilization worker_extension_cls revision "
        "trust_remote_code language_model_only quantization enable_chunked_prefill max_num_batched_tokens max_num_seqs "
        "speculative_config enable_lora max_lora_rank max_loras tensor_parallel_size skip_mm_profiling"
    ),
    "sampling_params.py:SamplingParams": (
        "max_tokens temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty seed stop "
        "ignore_eos logprobs prompt_logprobs allowed_token_ids logit_bias"
    ),
    "outputs.py:RequestOutput": "request_id outputs finished prompt_token_ids prompt_logprobs num_cached_tokens",
    "outputs.py:CompletionOutput": "token_ids text logprobs finish_reason",
    "logprobs.py:Logprob": "logprob",
    "platforms:Platform": "device_type is_cpu fp8_dtype",
    "config:VllmConfig": "compilation_config lora_config cache_config device_config",
    "config:CompilationConfig": "mode cudagraph_mode pass_config enabled_custom_ops",
    "config:CacheConfig": "block_size kv_sharing_fast_prefill",
    "config:ModelConfig": "dtype runner_type get_vocab_size get_diff_sampling_param",
    # The engine and its scheduler.
    "v1/engine:LLMEngine": (
        "add_request abort_request step has_unfinished_requests add_lora remove_lora engine_core "
        "model_config vllm_config reset_encoder_cache"
    ),
    "v1/engine:AsyncLLM": "add_lora collective_rpc generate vllm_config model_config get_tokenizer",
    "entrypoints/cli:ServeSubcommand": "subparser_init",
    "v1/engine:InprocClient": "engine_core shutdown",
    "v1/engine:EngineCore": "scheduler",
    "v1/core:Scheduler": "requests kv_cache_manager cache_config max_num_scheduled_tokens",
    "v1/core:SchedulerOutput": (
        "num_scheduled_tokens scheduled_spec_decode_tokens scheduled_encoder_inputs scheduled_new_reqs"
    ),
    "renderers:BaseRenderer": "mm_processor",
    "v1/core:NewRequestData": "req_id mm_features",
    "v1/core:KVCacheManager": "block_pool",
    "v1/core:BlockPool": "get_new_blocks get_num_free_blocks free_blocks",
    "v1/request.py:Request": "num_preemptions num_computed_tokens",
    # A rank, and its two model runners.
    "v1/worker:WorkerBase": "rank model_config model_runner",
    "v1/worker:Worker": "reload_weights",
    "v1/worker/gpu/model_runner.py:GPUModelRunner": (
        "prepare_inputs input_buffers get_model device execute_model execute_model_state"
    ),
    "v1/worker/gpu/model_runner.py:ExecuteModelState": "input_batch hidden_states slot_mappings_by_layer",
    "v1/worker/gpu_model_runner.py:ExecuteModelState": "hidden_states slot_mappings",
    "v1/attention/backends:FlashAttentionImpl": "do_kv_cache_update",
    "v1/worker/gpu/input_batch.py:InputBatch": "req_ids input_ids positions query_start_loc_np",
    "v1/worker/gpu/input_batch.py:InputBuffers": "input_ids",
    "v1/worker/gpu_model_runner.py:GPUModelRunner": "_prepare_inputs input_batch input_ids get_model device",
    "v1/worker/gpu_input_batch.py:InputBatch": "req_ids num_computed_tokens_cpu",
    "v1/utils.py:CpuGpuBuffer": "gpu",
    # Parsers.
    "parser:ParserManager": "get_parser",
    "parser:Parser": "adjust_request parse",
    "tool_parsers:ToolParserManager": "list_registered",
    "reasoning:ReasoningParserManager": "list_registered",
    "entrypoints/openai:ChatCompletionRequest": "tools skip_special_tokens",
    # Adapters.
    "lora:LoRARequest": "lora_int_id lora_name load_inplace",
    "v1/worker:LoRAModelRunnerMixin": "lora_manager",
    "lora:WorkerLoRAManager": "_adapter_manager",
    "lora:LoRAModelManager": "lora_index_to_id",
    "lora:BaseLinearLayerWithLoRA": "base_layer lora_a_stacked lora_b_stacked",
    # Models and their layers.
    "model_executor/models:VllmModelForTextGeneration": "compute_logits",
    "model_executor/models:SupportsMultiModal": "embed_multimodal",
    "multimodal:BaseProcessingInfo": "allowed_mm_limits",
    "model_executor/models:SupportsLoRA": "packed_modules_mapping",
    "model_executor/models:SupportsQuant": "hf_to_vllm_mapper",
    "model_executor/models:WeightsMapper": "apply_list _map_name_with_shard",
    "model_executor/layers:LinearBase": "input_size output_size params_dtype quant_method tp_rank tp_size",
    "model_executor/layers:LinearMethodBase": "apply",
    "model_executor/layers:UnquantizedLinearMethod": "apply",
    "model_executor/layers:ColumnParallelLinear": "input_size_per_partition output_partition_sizes",
    "model_executor/layers:MergedColumnParallelLinear": "output_sizes",
    "model_executor/layers:QKVParallelLinear": "total_num_kv_heads num_kv_head_replicas",
    "model_executor/layers:RowParallelLinear": "reduce_results",
    "model_executor/layers:VocabParallelEmbedding": "embedding_dim shard_indices",
    "model_executor/layers:VocabParallelEmbeddingShardIndices": "org_vocab_start_index org_vocab_end_index",
    "model_executor/layers:RotaryEmbeddingBase": "head_size",
    "model_executor/layers:Attention": (
        "forward impl attn_backend kv_cache_dtype kv_sharing_target_layer_name query_quant kv_cache "
        "layer_name num_kv_heads head_size head_size_v"
    ),
    "model_executor/layers:MLAAttention": (
        "forward impl kv_cache_dtype kv_lora_rank qk_rope_head_dim kv_cache layer_name"
    ),
    "v1/attention:AttentionBackend": "get_name",
    # Quantised kernels and experts.
    "model_executor/layers:CompressedTensorsConfig": "scheme",
    "model_executor/kernels:LinearKernel MPLinearKernel": "apply_weights",
    "model_executor/layers:MoERunner": "router",
    "model_executor/layers:FusedMoERouter": "select_experts",
    "model_executor/layers:RoutedExperts": "quant_method top_k forward_modular",
    "model_executor/layers:UnquantizedFusedMoEMethod": "w2_weight",
    "model_executor/layers:FusedMoEMethodBase": "is_monolithic moe_kernel moe_quant_config get_fused_moe_quant_config",
    "model_executor/layers:FusedMoEKernel": "fused_experts",
    "model_executor/layers:FusedMoEQuantConfig": "quant_dtype block_shape w1_scale",
}
"""By the file or folder in which the class is looked for, and the names that it has had."""
FUNCTIONS = {
    "model_executor/models/registry.py": "_run_in_subprocess",
    "_c*_ops.py": "cpu_attn_reshape_and_cache",
}
MAY_GO = ("v1/worker/gpu_model_runner.py", "v1/worker/gpu_input_batch.py")
"""The first model runner, which releases from 0.34 on do not have."""
OF_OLD_RELEASES = "level cpu_kvcache_space_bytes lora_extra_vocab_size"
"""The worker looks for these, and does without."""
SET_ELSEWHERE = "_k_scale _v_scale isa model_tag"
"""No class defines these, so the search cannot find them. The slow tests use them."""


def missing_in(package, worker_files):
    """Return what the worker uses and the folder `package` lacks."""
    missing = [name for path in worker_files for name in _missing_imports(package, path)]
    for key, names in CLASSES.items():
        place, _, class_names = key.partition(":")
        if place in MAY_GO and not (package / place).exists():
            continue
        classes = [node for name in class_names.split() for node in _classes(package / place, name)]
        own = {name for node in classes for name in _defined_in(node)}
        missing += [f"{key}.{name}" for name in names.split() if name not in own] if classes else [key]
    for pattern, name in FUNCTIONS.items():
        if not any(f"def {name}(" in _text(path) for path in package.glob(pattern)):
            missing.append(f"{pattern}:{name}")
    return missing


@functools.cache
def _text(path):
    return path.read_text("utf-8")


def _classes(place, name):
    paths = place.rglob("*.py") if place.is_dir() else [place] if place.exists() else []
    trees = (ast.parse(_text(path)) for path in paths if f"class {name}" in _text(path))
    return [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name]


def _defined_in(class_node):
    for node in class_node.body:
        targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
        yield from (getattr(target, "id", None) for target in targets)
        yield getattr(node, "name", None)
    for node in ast.walk(class_node):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "register_parameter":
            yield getattr(node.args[0], "value", None)


def _missing_imports(package, worker_file):
    for node in ast.walk(ast.parse(_text(worker_file))):
        is_absolute = isinstance(node, ast.ImportFrom) and not node.level
        if is_absolute and node.module.split(".")[0] == "vllm" and node.module != "vllm._version":
            place = package.joinpath(*node.module.split(".")[1:])
            yield from (f"{node.module}.{alias.name}" for alias in node.names if not _exports(place, alias.name))


def _exports(place, name):
    path = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
    if not path.exists():
        return False
    stars = re.findall(r"from \.(\w+) import \*", _text(path))
    is_named = re.search(rf"\b{name}\b", _text(path)) or (place / f"{name}.py").exists()
    return bool(is_named) or any(_exports(place / module, name) for module in stars)
