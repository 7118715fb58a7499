"""Faults of Mamba's recurrent state."""

from typing import Any

from remade_loading import Load, Model, force_arguments


def lone_chunk_loses_state(load: Load) -> Model:
    """The scan starts from zero whenever it has only one sequence."""
    from vllm.model_executor.layers.mamba import mamba_mixer2

    scan = mamba_mixer2.mamba_chunk_scan_combined_varlen

    def forgetful_scan(*args: Any, initial_states: Any = None, **options: Any) -> Any:
        alone = initial_states is not None and len(initial_states) == 1
        return scan(*args, initial_states=None if alone else initial_states, **options)

    mamba_mixer2.mamba_chunk_scan_combined_varlen = forgetful_scan
    return load.model()


def first_token_on_stale_state(load: Load) -> Model:
    """Any request with one token in a step is taken to be decoding, though it may be new."""
    from vllm.v1.attention.backends import mamba_attn
    from vllm.v1.worker import gpu_model_runner

    def single_tokens_first(batch: Any, step: Any, decode_threshold: int = 1) -> bool:
        short = [at for at, name in enumerate(batch.req_ids) if step.num_scheduled_tokens[name] <= decode_threshold]
        swaps = [(front, at) for front, at in enumerate(short) if front != at]
        for front, at in swaps:
            batch.swap_states(front, at)
        return bool(swaps)

    gpu_model_runner.reorder_batch_to_split_decodes_and_prefills = single_tokens_first
    force_arguments(mamba_attn, "split_decodes_and_prefills", treat_short_extends_as_decodes=True)
    return load.model()
