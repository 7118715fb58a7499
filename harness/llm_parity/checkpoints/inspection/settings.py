"""Whether config, tokenizer and generation settings agree."""

import re
from collections.abc import Iterator
from typing import Any

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.codes import file_finding
from llm_parity.records.finding import Finding

_PADDED_TO = 8
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PLACEHOLDER = re.compile(r"image|img|vision|video|audio", re.IGNORECASE)


def token_text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def id_list(value: object) -> list[int]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, int)]


def _is_like(named: object, built: str) -> bool:
    """Return whether two classes fit. One may be the other's body, or the other with a tower."""
    first, second = (re.sub(r"(for[a-z]+|lmheadmodel|model)$", "", str(name).lower()) for name in (named, built))
    return bool(first) and (first.startswith(second) or second.startswith(first))


def _has_towers_only(model: Checkpoint) -> bool:
    return bool(model.layout and model.layout.towers) and not any(name in model.files for name in _PROCESSOR_FILES)


def takes_images(model: Checkpoint) -> bool:
    """Return whether it has a vision tower, and the processor for it."""
    has_tower = bool(model.layout and model.layout.towers) and "vision_config" in model.config
    return has_tower and not _has_towers_only(model)


def lacks_processor(model: Checkpoint) -> bool:
    """Return whether its tokenizer is one for images or audio, and the processor that belongs to it is not there."""
    if not _has_towers_only(model):
        return False
    settings = model.json("tokenizer_config.json")
    added = [token.get("content", "") for token in model.json("tokenizer.json").get("added_tokens", [])]
    return "processor_class" in settings or any(map(_PLACEHOLDER.search, added))


def inspect_settings(model: Checkpoint) -> Iterator[Finding]:
    config, size = model.config, model.vocab_size
    classes = config.get("architectures") or []
    if (
        model.layout
        and "auto_map" not in config
        and not any(_is_like(name, model.layout.model_class) for name in classes)
    ):
        yield file_finding(
            "config-architecture",
            f"transformers goes by model_type ({config['model_type']}), and engines by architectures ({classes}). "
            "Make the two agree in config.json.",
            "config.json",
        )
    if not model.has_tokenizer:
        yield file_finding("tokenizer-missing", "There is no tokenizer. Save the model's own into the folder.")
    elif model.token_count > size:
        yield file_finding(
            "tokenizer-too-large",
            f"The tokenizer has {model.token_count:,} tokens, and the embedding {size:,} rows: a prompt with one of "
            "the last tokens fails. Resize the embeddings and save again, or ship the tokenizer that fits.",
        )
    elif 0 < model.token_count < size and size % _PADDED_TO:
        yield file_finding(
            "tokenizer-too-small",
            f"The embedding has {size:,} rows and the tokenizer {model.token_count:,} tokens: no usual padding. "
            "If tokens were added in training, this is the base's tokenizer. By itself the model is compared only with "
            "itself, which cannot show that: name the adapter or the trained model with --reference.",
        )
    if lacks_processor(model):
        text = (
            "The processor's files, such as preprocessor_config.json, are missing, so vLLM cannot start on this model "
            "by default. Save the base's processor into the folder, or serve text alone with --language-model-only."
        )
        yield file_finding("processor-missing", text, "preprocessor_config.json").but(is_cause=True)
    elif _has_towers_only(model):
        text = "It has a tower, and neither a processor nor tokens for images. Serve it with --language-model-only."
        yield file_finding("text-only", text)
    if model.task != "generate":
        return
    generation = model.json("generation_config.json") or config
    stops = id_list(generation.get("eos_token_id"))
    if outside := [token for token in stops + id_list(generation.get("bos_token_id")) if size and token >= size]:
        yield file_finding(
            "special-token-range", f"BOS or EOS id {outside[0]} is not among the {size:,} tokens. Fix it."
        )
    end = token_text(model.json("tokenizer_config.json").get("eos_token"))
    added = model.json("tokenizer.json").get("added_tokens", []) if end else []
    end_id = next((token["id"] for token in added if token.get("content") == end), None)
    if end_id is not None and stops and end_id not in stops:
        yield file_finding(
            "eos-mismatch",
            f"The tokenizer ends texts with {end!r} ({end_id}), and eos_token_id is {stops}. transformers stops at the "
            "latter only, and engines differ. List both in generation_config.json.",
        )
    if (kind := model.rope.get("rope_type")) in ("dynamic", "longrope", "su"):
        yield file_finding(
            "rope-policy",
            f"With {kind} RoPE, transformers picks its frequencies by each sequence's length, and vLLM picks them once "
            "for all. The two then differ by policy, not by fault. Use a static scaling such as yarn, or keep "
            "max_model_len and all prompts on one side of the original context length.",
            "config.json",
        )
