"""A GGUF file's tokenizer, against its original's."""

from collections.abc import Iterator
from typing import Any

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.gguf_weights import GgufWeights
from llm_parity.checkpoints.inspection.agreement import chat_templates
from llm_parity.checkpoints.inspection.codes import file_finding
from llm_parity.checkpoints.inspection.settings import id_list, token_text
from llm_parity.records.finding import Finding

_NORMAL = 1
"""The type of a token that llama.cpp does not look for in a text."""
Difference = tuple[str, str]
"""The field, and what is wrong with it."""


def inspect_vocabulary(copy: GgufWeights, original: Checkpoint) -> Iterator[Finding]:
    tokenizer = original.json("tokenizer.json")
    vocabulary = tokenizer.get("model", {}).get("vocab")
    if not isinstance(vocabulary, dict):
        text = "The original has no BPE tokenizer.json, so the vocabulary was not compared."
        yield file_finding("data-not-read", text)
        return
    wanted = {index: token for token, index in vocabulary.items()}
    wanted |= {added["id"]: added["content"] for added in tokenizer.get("added_tokens", [])}
    differences = [*_tokens(copy, original, wanted), *_merges(copy, tokenizer), *_ends(copy, original, wanted)]
    for field, text in differences:
        yield file_finding("conversion-tokenizer", f"{text} Convert it again.", f"tokenizer.ggml.{field}")
    template, own = copy.metadata("tokenizer.chat_template"), next(iter(chat_templates(original).values()), None)
    if own and (template or "").strip() != own:
        text = "The file's chat template is not the original's. Convert it again, or serve it with the original's."
        yield file_finding("files-disagree", text, "tokenizer.chat_template")


def _tokens(copy: GgufWeights, original: Checkpoint, wanted: dict[int, str]) -> Iterator[Difference]:
    # Converters spell the spaces in added tokens either way.
    plain = [token.replace("▁", " ") for token in copy.metadata("tokenizer.ggml.tokens") or []]
    wrong = [i for i, t in wanted.items() if i < original.vocab_size and plain[i : i + 1] != [t.replace("▁", " ")]]
    if wrong:
        yield "tokens", f"{len(wrong)} tokens differ from the original's, such as {wrong[0]} ({wanted[wrong[0]]!r})."
    types = copy.metadata("tokenizer.ggml.token_type") or []
    special = [added["id"] for added in original.json("tokenizer.json").get("added_tokens", []) if added.get("special")]
    if split := [at for at in special if at < len(types) and types[at] == _NORMAL]:
        yield "token_type", f"{wanted[split[0]]!r} is a special token, and the file has it as a normal one."


def _merges(copy: GgufWeights, tokenizer: dict[str, Any]) -> Iterator[Difference]:
    if copy.metadata("tokenizer.ggml.model") != "gpt2":
        return
    merges = copy.metadata("tokenizer.ggml.merges") or []
    wanted = [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"].get("merges", [])]
    if len(merges) != len(wanted):
        yield "merges", f"There are {len(merges)} merges, and the original has {len(wanted)}."
    # Converters write a space within a token otherwise.
    elif wrong := [at for at, pair in enumerate(wanted) if pair.count(" ") == 1 and merges[at] != pair]:
        yield "merges", f"Merge {wrong[0]} is {merges[wrong[0]]!r}, and the original has {wanted[wrong[0]]!r}."


def _ends(copy: GgufWeights, original: Checkpoint, wanted: dict[int, str]) -> Iterator[Difference]:
    def is_named(name: str, token: int) -> bool:
        return wanted.get(token) == token_text(original.json("tokenizer_config.json").get(name))

    stops = id_list(original.json("generation_config.json").get("eos_token_id"))
    stops += id_list(original.config.get("eos_token_id"))
    end = copy.metadata("tokenizer.ggml.eos_token_id")
    if stops and end not in stops and not is_named("eos_token", end):
        yield "eos_token_id", f"The EOS token is {end}, and the original stops at {sorted(set(stops))}."
    before, after = _around_a_text(original.json("tokenizer.json"))
    start, adds_start = (copy.metadata(f"tokenizer.ggml.{name}") for name in ("bos_token_id", "add_bos_token"))
    if before and adds_start is not None and not adds_start:
        yield "add_bos_token", f"The original begins each text with {before[0]!r}, and the file says not to."
    elif before and start is not None and wanted.get(start) != before[0]:
        yield "bos_token_id", f"The BOS token is {wanted.get(start)!r}, and the original has {before[0]!r}."
    settings = original.json("tokenizer_config.json")
    for name, tokens in (("add_bos_token", before), ("add_eos_token", after)):
        if copy.metadata(f"tokenizer.ggml.{name}") and not tokens and not settings.get(name):
            yield name, f"The file has {name}, and the original adds no such token to a text."


def _around_a_text(tokenizer: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the special tokens that go before and after it."""
    steps = tokenizer.get("post_processor") or {}
    single = [part for step in steps.get("processors", [steps]) for part in step.get("single", ())]
    names = [part["SpecialToken"]["id"] if "SpecialToken" in part else None for part in single]
    at = names.index(None) if None in names else 0
    return list(filter(None, names[:at])), list(filter(None, names[at:]))
