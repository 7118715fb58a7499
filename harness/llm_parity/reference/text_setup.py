"""Faults in how text becomes tokens that transformers and engines share, so that comparing the two cannot show them."""

from collections.abc import Iterator

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.codes import file_finding, repairable_at
from llm_parity.records.finding import Finding
from llm_parity.reference.tokenizer import ReferenceTokenizer

_ORDINARY = (
    "The capital of France is Paris.",
    "It's 1234 miles, isn't it?",
    "def median(values):\n    return sorted(values)[0]",
    "Question: Why does the moon have phases?\nAnswer:",
    "Im Frühling öffnen die Cafés.",
)


def inspect_text_setup(tokenizer: ReferenceTokenizer) -> list[Finding]:
    owner = tokenizer.owner
    findings = [*_against_the_file(tokenizer), *_stored_settings(tokenizer, owner), *_turn_end(tokenizer)]
    return repairable_at(findings, owner.source)


def _against_the_file(tokenizer: ReferenceTokenizer) -> Iterator[Finding]:
    """Compare the tokenizer with tokenizer.json.

    A class of transformers may differ from the file in a few odd places. Here it loses text, or differs in most.
    """
    differing, lost = [], []
    for text in _ORDINARY:
        ids, by_file = tokenizer.encode(text, special=False), tokenizer.encode_by_file(text, special=False)
        back = tokenizer.decode(ids).strip()
        is_kept_by_file = by_file is not None and (tokenizer.decode_by_file(by_file) or "").strip() == text
        if back != text and is_kept_by_file:
            yield _misread(tokenizer, f"{text!r} comes back as {back!r}")
            return
        differing += [text] if by_file is not None and ids != by_file else []
        lost += [(text, back)] if back != text and text.isascii() and "\n" not in text else []
    if len(differing) >= len(_ORDINARY) - 1:
        yield _misread(tokenizer, f"{differing[0]!r} gets other tokens than the file gives it, as most texts do")
    elif lost:
        text = f"The tokenizer changes text: {lost[0][0]!r} comes back as {lost[0][1]!r}. Was the model trained so?"
        yield file_finding("tokenizer-round-trip", text)


def _misread(tokenizer: ReferenceTokenizer, how: str) -> Finding:
    named = tokenizer.owner.json("tokenizer_config.json").get("tokenizer_class") or tokenizer.class_name
    text = (
        f"The tokenizer's class, {named}, overrides tokenizer.json with rules of its own: {how}. Whatever loads it "
        "through transformers misreads prompts alike. Set tokenizer_class to PreTrainedTokenizerFast."
    )
    return file_finding("tokenizer-misread", text, "tokenizer_config.json")


def _stored_settings(tokenizer: ReferenceTokenizer, owner: Checkpoint) -> Iterator[Finding]:
    """Report what training set on the tokenizer, which saving keeps."""
    bare, whole = tokenizer.encode("a", special=False), tokenizer.encode("a")
    if whole[-1:] == [tokenizer.eos] != bare[-1:]:
        text = (
            f"The tokenizer ends every prompt with {tokenizer.decode(whole[-1:])!r}, as it was set to for training. "
            "So the model takes each prompt as finished, and goes on with something else."
        )
        yield file_finding("tokenizer-adds-eos", text, "tokenizer.json")
    if tokenizer.has_chat_template and owner.json("tokenizer_config.json").get("split_special_tokens"):
        text = "The tokenizer has split_special_tokens set, so the chat template's special tokens are read as text."
        yield file_finding("tokenizer-splits-special", text, "tokenizer_config.json")
    stored = owner.json("tokenizer.json")
    if names := [name for name in ("truncation", "padding") if stored.get(name)]:
        text = (
            f"tokenizer.json still has the {' and '.join(names)} that training set. transformers overrides that, and a "
            "server that reads the file by itself may apply it to prompts."
        )
        yield file_finding("tokenizer-truncates", text, "tokenizer.json")


def _turn_end(tokenizer: ReferenceTokenizer) -> Iterator[Finding]:
    token, stops = tokenizer.turn_end, tokenizer.stop_tokens | {tokenizer.eos}
    if token is not None and token not in stops:
        text = (
            f"The chat template ends a turn with {tokenizer.added_tokens[token]!r} (token {token}), which is no stop "
            f"token, so a reply runs on past its end. List {token} in eos_token_id, in generation_config.json."
        )
        yield file_finding("turn-end-not-a-stop", text, "generation_config.json")
