"""In torch, the operators with which vLLM's runner for CPUs keeps its books. No arithmetic of a model is here."""

import torch


def _rows(slots, starts):
    """For each row of a step: its request's slot in the runner's state, and its place among that request's rows."""
    counts = starts[: len(slots) + 1].diff().long()
    owners = slots.long().repeat_interleave(counts)
    return owners, torch.arange(len(owners)) - starts[: len(slots)].long().repeat_interleave(counts)


def gather_block_table_cpu(block_table, output, slots, num_blocks, num_reqs_padded):
    output[: len(slots)] = block_table[slots.long()]


def compute_slot_mapping_cpu(block_table, slot_mapping, slots, starts, positions, block_size, is_enabled, pad_slot):
    slot_mapping[:] = pad_slot
    if is_enabled:
        owners, _ = _rows(slots, starts)
        own = positions[: len(owners)].long()
        slot_mapping[: len(owners)] = block_table[owners, own // block_size].long() * block_size + own % block_size


def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, all_tokens, prefill_lengths, computed):
    owners, places = _rows(slots, starts)
    rows = (computed[owners] < prefill_lengths[owners]).nonzero()[:, 0]
    input_ids[rows] = all_tokens[owners[rows], computed[owners[rows]] + places[rows]].to(input_ids.dtype)


def get_prompt_logprobs_token_ids_cpu(num_tokens, starts, slots, computed, all_tokens):
    owners, places = _rows(slots, starts)
    following = all_tokens[owners, (computed[owners] + places + 1).clamp_max(all_tokens.shape[1] - 1)].long()
    return torch.nn.functional.pad(following, (0, num_tokens - len(owners)))


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    owners, places = _rows(slots, starts)
    positions[: len(owners)] = computed[owners] + places
    lengths[len(slots) :] = 0
    lengths[: len(slots)] = computed[slots.long()] + starts[: len(slots) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, starts, lengths, prefill_lengths, *drafts):
    """Without drafts, which the rig cannot run."""
    slots, last_rows = slots.long(), starts[1 : len(slots) + 1].long() - 1
    decodes = lengths[: len(slots)] > prefill_lengths[slots]
    input_ids[last_rows[decodes]] = last_sampled.flatten()[slots[decodes]].to(input_ids.dtype)
    return last_rows


def post_update_cpu(
    slots, computed, last_sampled, bin_counts, sampled, num_sampled, num_rejected, starts, tokens, total
):
    for request in (slots >= 0).nonzero()[:, 0].tolist():
        slot, new = int(slots[request]), sampled[request, : int(num_sampled[request])]
        tokens[slot, int(total[slot]) : int(total[slot]) + len(new)] = new
        total[slot] += len(new)
        if len(new):
            last_sampled[slot] = new[-1]
        if bin_counts is not None:
            bin_counts[slot] += torch.bincount(new, minlength=bin_counts.shape[1]).to(bin_counts.dtype)
        scheduled = 0 if starts is None else starts[request + 1] - starts[request]
        computed[slot] += scheduled - num_rejected[request]


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, applies_temperature, *rest):
    scores = logits.double()
    for row in temperatures[slots.long()].nonzero()[:, 0].tolist():
        generator = torch.Generator().manual_seed((int(seeds[slots[row]]) * 1_000_003 + int(positions[row])) % 2**32)
        if applies_temperature:
            scores[row] /= temperatures[slots[row]]
        scores[row] -= torch.empty_like(scores[row]).exponential_(generator=generator).log()
    return scores.argmax(1)


def apply_logit_bias_cpu(
    logits, slots, positions, num_allowed, allowed, num_biased, biased, biases, min_lengths, num_stops, _, stops, *rest
):
    for row in num_allowed[slots.long()].nonzero()[:, 0].tolist():
        banned = torch.ones(logits.shape[1], dtype=torch.bool)
        banned[allowed[slots[row], : num_allowed[slots[row]]].long()] = False
        logits[row, banned] = -torch.inf
    for row in num_biased[slots.long()].nonzero()[:, 0].tolist():
        count = num_biased[slots[row]]
        logits[row, biased[slots[row], :count].long()] += biases[slots[row], :count]
    for row in (positions + 1 < min_lengths[slots.long()]).nonzero()[:, 0].tolist():
        logits[row, stops[slots[row], : num_stops[slots[row]]].long()] = -torch.inf


def cpu_topk_topp_exact(logits, k, p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits.clone(), k, p))
