"""Faults outside the model, which only one path through vLLM meets. They are planted as the model loads."""

import sys

from planted_images import ON_IMAGES_AND_POOLING


def accepts_every_draft(fault):
    from vllm.v1.sample import rejection_sampler

    sample = rejection_sampler.rejection_sample

    def accept(drafts, counts, longest, ends, probabilities, logits, *rest, **options):
        return sample(
            drafts,
            counts,
            longest,
            ends,
            probabilities,
            logits.scatter(1, drafts[:, None].long(), 1e4),
            *rest,
            **options,
        )

    rejection_sampler.rejection_sample = accept


def resumes_without_recomputing(fault):
    """A preempted request comes back as if its freed blocks still held its keys and values."""
    from vllm.v1.core.sched.scheduler import Scheduler

    preempt = Scheduler._preempt_request

    def forget_to_rewind(scheduler, request, *rest, **options):
        computed = request.num_computed_tokens
        preempt(scheduler, request, *rest, **options)
        request.num_computed_tokens = computed

    Scheduler._preempt_request = forget_to_rewind


def caches_replies_wrongly(fault):
    """The block that a reply completes is spoilt once its request ends, and stays in the prefix cache."""
    from vllm.v1.core.sched.scheduler import Scheduler

    free, runner_class = Scheduler._free_request, _runner_class()
    execute, spoilt = runner_class.execute_model, []

    def note_block(scheduler, request, *rest, **options):
        at = request.num_prompt_tokens // scheduler.cache_config.block_size
        if request.num_computed_tokens >= (at + 1) * scheduler.cache_config.block_size:
            spoilt.append(scheduler.kv_cache_manager.get_block_ids(request.request_id)[0][at])
        return free(scheduler, request, *rest, **options)

    def spoil(runner, *args, **options):
        import torch

        with torch.inference_mode():
            while spoilt:
                runner.kv_caches[1][spoilt.pop()].mul_(0.5)
        return execute(runner, *args, **options)

    Scheduler._free_request, runner_class.execute_model = note_block, spoil


def _runner_class():
    return sys.modules["vllm.v1.worker.gpu_model_runner"].GPUModelRunner


def _around_reload(around):
    reload = _runner_class().reload_weights
    _runner_class().reload_weights = lambda runner, **options: around(runner, lambda: reload(runner, **options))


def reload_skips(fault):
    def without_tensor(runner, reload):
        model = runner.get_model()
        load = model.load_weights
        model.load_weights = lambda weights: load((name, values) for name, values in weights if name != fault["tensor"])
        reload()

    _around_reload(without_tensor)


def reset_keeps_prefixes(fault):
    from vllm.v1.core.block_pool import BlockPool

    BlockPool.reset_prefix_cache = lambda pool: True


# No faults: these mend real ones of vLLM 0.32.0 on a CPU, so that the rest of the path can be seen to pass.


def mends_draft_temperature(fault):
    from vllm.v1.sample import rejection_sampler

    def expand(values, ends, count, replace_from=0, replace_to=0):
        each = values.repeat_interleave(ends.diff(prepend=ends.new_zeros(1)))
        return each.masked_fill(each == replace_from, replace_to)

    rejection_sampler.expand_batch_to_tokens = expand


def mends_tied_head(fault):
    def repacking(runner, reload):
        reload()
        head = runner.get_model().lm_head
        head.quant_method.process_weights_after_loading(head)

    _around_reload(repacking)


# No faults either: as GPUs do it, for the kernels of `planted_kernels`.


def queries_in_fp8(fault):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    TritonAttentionImpl.supports_quant_query_input = property(lambda kernel: True, lambda kernel, value: None)


def scales_in_powers_of_two(fault):
    """As for DeepGEMM, by vLLM's own functions."""
    from vllm.model_executor.kernels.linear.scaled_mm.triton import TritonFp8BlockScaledMMKernel
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

    process = TritonFp8BlockScaledMMKernel.process_weights_after_loading

    def requantise(kernel, layer):
        process(kernel, layer)
        kernel.quant_fp8.use_ue8m0 = True
        requant_weight_ue8m0_inplace(layer.weight.data, layer.weight_scale.data)

    TritonFp8BlockScaledMMKernel.process_weights_after_loading = requantise


def kernels_renamed(fault):
    from vllm.model_executor.kernels import linear

    for kernel in (value for value in vars(linear).values() if hasattr(value, "apply_weights")):
        kernel.__name__ = "Unheard"


ON_PATHS = {
    plant.__name__: plant
    for plant in (
        accepts_every_draft,
        resumes_without_recomputing,
        caches_replies_wrongly,
        reload_skips,
        reset_keeps_prefixes,
        mends_draft_temperature,
        mends_tied_head,
        queries_in_fp8,
        kernels_renamed,
        scales_in_powers_of_two,
        *ON_IMAGES_AND_POOLING,
    )
}


def plant_on_paths(faults):
    for kind in faults.keys() & ON_PATHS.keys():
        ON_PATHS[kind](faults[kind])
