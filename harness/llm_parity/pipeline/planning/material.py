"""Gathers what scenarios are made from: the prompts as tokens, and what the model, the engine and the machine allow."""

import math
import re
import shutil

import numpy as np

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.settings import takes_images
from llm_parity.checkpoints.sources import Sources
from llm_parity.engines.protocol import Traits
from llm_parity.engines.registry import config_of
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.sources import require_fit
from llm_parity.records.case import Case, Prompt
from llm_parity.reference.images import processor_for
from llm_parity.reference.lengths import bidirectional_setting, lengths_named_by
from llm_parity.reference.spec import are_plain_lora, streamed_layout
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.system import cache, hardware
from llm_parity.workloads.api.material import ApiMaterial
from llm_parity.workloads.chats import default_chats
from llm_parity.workloads.default_prompts import DEFAULT_CHATS, DEFAULT_PROMPTS, PASSAGE
from llm_parity.workloads.images import ImageMaterial
from llm_parity.workloads.material import Ability, Ids, Material
from llm_parity.workloads.passages import prose
from llm_parity.workloads.pooling import PoolingMaterial

_LONGEST_UNASKED = 2**14 + 256
_LONGEST_FOR_POOLING = 2**13
"""Every row of such a text is replayed."""
_MOST_WORK_ON_CPU = 6e12
"""Parameters times tokens: about three minutes of the engine's on two cores."""
_MOST_TRACE_BYTES = 12 * 2**30
_BYTES_OF_A_LAYER = 16
"""That a row takes in the trace, for each element of the stream."""
_MOST_ADDED_TOKENS = 320
_VOCABULARY_PADDING = 64
_PLACEHOLDER = re.compile(r"(image|video|audio|vision).*token_(id|index)$")


def abilities_of(traits: Traits, sources: Sources) -> frozenset[Ability]:
    """Return all that may be hoped for. A server shows only once it runs which of them it has."""
    model = sources.original
    has_images = traits.takes_images and takes_images(model) and not sources.model.gguf
    has_images = has_images and streamed_layout(model) is not None and are_plain_lora(sources.adapters)
    has: dict[Ability, bool] = {
        "images": has_images,
        "two-images": has_images,
        "truncation": model.task != "generate",
        "scheduler": traits.scheduler,
        "concurrency": not traits.one_at_a_time,
        # Another reference stands for the adapter, and says nothing of the base.
        "base-requests": sources.reference_model is None,
        "other-adapters": traits.is_server,
        "token-ids": True,
        "known-context": True,
        "api": traits.is_server,
        "forced-replies": traits.is_server and "weights" in traits.inside_checks,
    }
    return frozenset(ability for ability, is_there in has.items() if is_there)


def material(
    case: Case,
    sources: Sources,
    tokenizer: ReferenceTokenizer,
    with_adapter: bool,
    context: int,
    abilities: frozenset[Ability] = frozenset(),
) -> Material:
    def encode(prompt: Prompt) -> Ids:
        if prompt.messages:
            return tuple(tokenizer.encode_chat(list(prompt.messages), **prompt.chat_options))
        return prompt.token_ids or tuple(tokenizer.encode(prompt.prompt or ""))

    prompts = [encode(prompt) for prompt in case.text_prompts]
    require_fit([len(ids) for ids in prompts], case.max_tokens, context)
    size = max(sources.original.vocab_size, tokenizer.size)
    for number, ids in enumerate(prompts, 1):
        if not ids or max(ids) >= size:
            problem = f"has token {max(ids)}, and the model has {size:,} tokens" if ids else "gives no tokens"
            raise InputError(f"Prompt {number} {problem}. Fix or remove it.")
    usual_chats = [ids for _, ids in default_chats(tokenizer) if len(ids) + case.max_tokens <= context]
    chats = []
    if tokenizer.has_chat_template and case.scenario in ("chat", "stop"):
        asked = [
            p if p.messages else Prompt(messages=({"role": "user", "content": p.prompt},))
            for p in case.text_prompts
            if not p.token_ids
        ]
        # Where no default chat will do, this raises the reason.
        chats = list(map(encode, asked)) or usual_chats or [encode(DEFAULT_CHATS[0])]
        require_fit([len(ids) for ids in chats], case.max_tokens, context)
    step_lengths = filter(None, [config_of(case).step_tokens])
    usual = [encode(prompt)[: max(1, context - case.max_tokens)] for prompt in DEFAULT_PROMPTS]
    usual = [ids for ids in usual if ids]  # A tokenizer may drop a whole script.
    adapter = 0 if with_adapter else None
    api = ApiMaterial(tokenizer, case.text_prompts, case.max_tokens, context, adapter, "forced-replies" in abilities)
    images = _images(case, sources, adapter, context, abilities)
    return Material(
        images=images,
        needs_images=bool(images and bidirectional_setting(sources.original, case.trust_remote_code)),
        prompts=prompts or usual,
        chats=chats,
        filler=encode(Prompt(prompt=PASSAGE)),
        max_tokens=case.max_tokens,
        adapter=adapter,
        context=context,
        prose=lambda length: encode(Prompt(prompt=prose(length)))[:length],
        named_lengths=(*lengths_named_by(sources.original, case.trust_remote_code).values(), *step_lengths),
        affordable_length=_affordable_length(sources.original),
        default_prompts=tuple(usual),
        default_chats=tuple(usual_chats),
        rare_tokens=_rare_tokens(sources, tokenizer, config_of(case).ranks),
        adapter_count=len(sources.adapters),
        abilities=abilities,
        api=api if "api" in abilities else None,
    )


def _images(
    case: Case, sources: Sources, adapter: int | None, context: int, abilities: frozenset[Ability]
) -> ImageMaterial | None:
    own = tuple(prompt.messages or () for prompt in case.prompts if prompt.has_images)
    if "images" not in abilities:
        if own:
            raise InputError("The prompts have images, and this engine takes none, as it was started. Leave them out.")
        return None
    if not own and case.scenario not in ("standard", "images"):
        return None
    processor = processor_for(sources.original, case.trust_remote_code)
    images = ImageMaterial(processor, own, adapter, "two-images" in abilities, "scheduler" in abilities)
    require_fit([len(request.token_ids) for request in images.users_requests(1)], case.max_tokens, context)
    return images


def pooling_material(
    case: Case, model: Checkpoint, tokenizer: ReferenceTokenizer, limit: int, abilities: frozenset[Ability]
) -> PoolingMaterial:
    affordable = min(_affordable_length(model), _LONGEST_FOR_POOLING)
    return PoolingMaterial(
        case.prompts, model.task == "score", tokenizer.count, limit, affordable, "truncation" in abilities
    )


def _affordable_length(model: Checkpoint) -> int:
    limits: list[float] = [_LONGEST_UNASKED]
    if not hardware.gpus():
        limits.append(_MOST_WORK_ON_CPU / parameter_count(model))
    if model.layout:
        room = min(_MOST_TRACE_BYTES, shutil.disk_usage(cache.area("tmp")).free // 4)
        limits.append(room / (model.layout.depth * model.layout.width * _BYTES_OF_A_LAYER))
    return int(min(limits))


def parameter_count(model: Checkpoint) -> int:
    return max(1, sum(map(math.prod, model.expected.values())) or model.weight_bytes // 2)


def _rare_tokens(sources: Sources, tokenizer: ReferenceTokenizer, ranks: int) -> Ids:
    """Return the added tokens, and the first and last ids of the vocabulary and of each rank's shard.

    Ids that either model lacks are left to the inspection of the files, and an image's placeholder needs an image.
    """
    model = sources.original
    size = min(model.vocab_size, model.vocab_size if sources.model.gguf else sources.model.vocab_size)
    shard = math.ceil(size / _VOCABULARY_PADDING) * _VOCABULARY_PADDING // ranks
    last = min(size, tokenizer.size) - 1
    edges = {0, last, *(rank * shard + step for rank in range(1, ranks) for step in (-1, 0))}
    added = sorted(tokenizer.added_tokens)
    chosen = np.linspace(0, len(added) - 1, min(len(added), _MOST_ADDED_TOKENS)).round().astype(int)
    placeholders = [value for key, value in model.config.items() if _PLACEHOLDER.search(key)]
    return tuple(
        token
        for token in sorted({*edges, *(added[at] for at in chosen)})
        if token <= last and token not in placeholders
    )
