"""Finds a case's checkpoints and refuses bad input. It is quick, and runs before any engine starts."""

from typing import Any

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find, find_base, require_known_task, require_weights
from llm_parity.checkpoints.inspection.files import inspect_encoding
from llm_parity.checkpoints.inspection.settings import takes_images
from llm_parity.checkpoints.sources import Sources
from llm_parity.engines.config import positive
from llm_parity.engines.registry import config_of
from llm_parity.errors import InputError
from llm_parity.records.case import Case
from llm_parity.report.next_step import repair_command

_PIECE, _MOST_CHARACTERS = 2**17, 64
_LEAST_CONTEXT = 512


def resolve(case: Case, download: bool = True) -> Sources:
    """Find the case's checkpoints. Without `download`, weights on the hub stay there."""
    named, adapters = (
        find(case.model, case.revision, download),
        [find(source, weights=download) for source in case.adapters],
    )
    if full := next((adapter for adapter in adapters if not adapter.is_adapter), None):
        raise InputError(f"--adapter {full.source} has no adapter_config.json. Give a full model as MODEL.")
    reference = find(case.reference, weights=download) if case.reference else None
    reference_adapter = reference if reference and reference.is_adapter else None
    sources = Sources(
        find_base(named, case.base, download) if named.is_adapter else named,
        (named, *adapters) if named.is_adapter else tuple(adapters),
        named.is_adapter,
        find_base(reference_adapter, case.base, download) if reference_adapter else reference,
        reference_adapter,
    )
    if case.base and not named.is_adapter and not reference_adapter:
        raise InputError("--base names the base of an adapter, and MODEL is a full model. Leave --base out.")
    if sources.original.gguf:
        raise InputError("A GGUF file is checked against the model that it was made from. Name that with --reference.")
    _require_task(case, sources)
    for checkpoint in sources.all:
        if checkpoint.has_data:
            require_weights(checkpoint)
        if not checkpoint.gguf and (marked := next(inspect_encoding(checkpoint), None)):
            raise InputError(f"{checkpoint.source}: {marked.message}\nNext: {repair_command((checkpoint.source,))}")
    formats.require_derivable(case.format, sources.model)
    if case.reference_format and not (case.reference_format == "bnb-nf4" and sources.original.bnb_bits == 4):
        formats.require_derivable(case.reference_format, sources.original)
    return sources.trusted() if case.trust_remote_code else sources


def _require_task(case: Case, sources: Sources) -> None:
    model = sources.original
    if not sources.model.gguf:
        require_known_task(sources.model)
        if sources.model.task != model.task:
            raise InputError(
                f"{sources.model.source} is a model to {sources.model.task}, and the reference one to {model.task}."
            )
    if model.task == "generate" and config_of(case).pools:
        raise InputError(
            f"The engine is told to pool, and {model.source} is a model that generates. Save it with "
            "sentence-transformers, or as a model for sequence classification, so that there is a reference."
        )
    if model.task != "generate" and (sources.adapters or sources.reference_adapter):
        raise InputError("Adapters are checked on models that generate. Merge this one, and check the merged model.")


def require_fit(lengths: list[int], max_tokens: int, context: int) -> None:
    for number, length in enumerate(lengths, 1):
        if length + max_tokens > context:
            raise InputError(
                f"Prompt {number} has {length:,} tokens. With {max_tokens:,} to generate, that is longer than the "
                f"context of {context:,}. Shorten it, or lower --max-tokens."
            )


def context_of(case: Case, sources: Sources) -> int:
    model = sources.original
    if model.task == "generate":
        return config_of(case).context or model.context
    stated = model.json("sentence_bert_config.json").get("max_seq_length")
    limit = positive(stated) or positive(model.json("tokenizer_config.json").get("model_max_length")) or model.context
    return min(limit, config_of(case).context or model.context)


def require_prompts_fit(case: Case, sources: Sources) -> None:
    """Refuse prompts that are too long, by tokenizer.json alone, which needs no slow import.

    Preparing checks again, exactly.
    """
    model = sources.original
    if len(case.text_prompts) < len(case.prompts) and not takes_images(model):
        raise InputError(
            f"The prompts have images, and {model.source} has no vision tower and processor. Leave them out."
        )
    if model.task != "generate":
        return  # Its texts are cut to the limit.
    lengths = [len(prompt.token_ids or ()) for prompt in case.prompts]
    chats = (() if prompt.has_images else prompt.messages or () for prompt in case.prompts)
    texts = [
        p.prompt or "".join(str(said.get("content")) for said in chat)
        for p, chat in zip(case.prompts, chats, strict=True)
    ]
    most = max([0, *lengths, *(len(text.encode()) for text in texts)]) + case.max_tokens
    if config_of(case).context is None and most < (model.stated_context or _LEAST_CONTEXT):
        return
    context = context_of(case, sources)
    if case.max_tokens >= context:
        raise InputError(f"--max-tokens {case.max_tokens:,} leaves no room in the context of {context:,}. Lower it.")
    has_file = "tokenizer.json" in model.files and model.token_count
    if has_file and any(len(text.encode()) + case.max_tokens > context for text in texts):
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(model.folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        lengths = [
            length or _token_count(tokenizer, text, context) for length, text in zip(lengths, texts, strict=True)
        ]
    elif not has_file:
        lengths = [length or len(text) // _MOST_CHARACTERS for length, text in zip(lengths, texts, strict=True)]
    require_fit(lengths, case.max_tokens, context)


def _token_count(tokenizer: Any, text: str, context: int) -> int:
    """Count tokens in pieces, since tokenising takes a hundred times a text's size.

    Far past the context, the rest is estimated.
    """
    count = 0
    for start in range(0, len(text), _PIECE):
        if count > 2 * context:
            return count * len(text) // start
        count += len(tokenizer.encode(text[start : start + _PIECE]))
    return count
