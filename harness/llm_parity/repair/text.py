"""Fixes how a copy turns text into tokens, and where it stops."""

from pathlib import Path
from typing import Any

from llm_parity.checkpoints.checkpoint import in_folder
from llm_parity.checkpoints.writer import write_json
from llm_parity.reference.text_setup import inspect_text_setup
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.repair.outcome import RefusedError


def repair_text(folder: Path, trust: bool) -> list[str]:
    """Repair the tokenizer's faults, one at a time, since one fault can hide the next."""
    changes: dict[str, str] = {}
    while True:
        tokenizer = ReferenceTokenizer(in_folder(folder, trusted=trust), None, trust)
        finding = next((finding for finding in inspect_text_setup(tokenizer) if finding.mend), None)
        if finding is None:
            return list(changes.values())
        if finding.code in changes:
            raise RefusedError(f"No setting fixes this: {finding.message}")
        changes[finding.code] = _MENDS[finding.code](folder, tokenizer)


def _amend(folder: Path, name: str, **values: Any) -> None:
    write_json(folder / name, in_folder(folder).json(name) | values)


def _generic_class(folder: Path, tokenizer: ReferenceTokenizer) -> str:
    _amend(folder, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return "Set tokenizer_class to PreTrainedTokenizerFast, so that tokenizer.json is followed."


def _no_eos(folder: Path, tokenizer: ReferenceTokenizer) -> str:
    if "add_eos_token" in tokenizer.owner.json("tokenizer_config.json"):
        _amend(folder, "tokenizer_config.json", add_eos_token=False)
    if steps := tokenizer.owner.json("tokenizer.json").get("post_processor"):
        for step in steps.get("processors", [steps]):
            while step.get("single") and "SpecialToken" in step["single"][-1]:
                step["single"].pop()
        _amend(folder, "tokenizer.json", post_processor=steps)
    return "The tokenizer no longer ends a prompt with EOS."


def _whole_special_tokens(folder: Path, tokenizer: ReferenceTokenizer) -> str:
    _amend(folder, "tokenizer_config.json", split_special_tokens=False)
    return "Set split_special_tokens to false."


def _no_truncation(folder: Path, tokenizer: ReferenceTokenizer) -> str:
    _amend(folder, "tokenizer.json", truncation=None, padding=None)
    return "Took training's truncation and padding out of tokenizer.json."


def _stop_at_turn_end(folder: Path, tokenizer: ReferenceTokenizer) -> str:
    stops = sorted(token for token in {*tokenizer.stop_tokens, tokenizer.eos, tokenizer.turn_end} if token is not None)
    _amend(folder, "generation_config.json", eos_token_id=stops, _from_model_config=False)
    return f"Set eos_token_id to {stops} in generation_config.json, so that a reply stops at the end of its turn."


_MENDS = {
    "tokenizer-misread": _generic_class,
    "tokenizer-adds-eos": _no_eos,
    "tokenizer-splits-special": _whole_special_tokens,
    "tokenizer-truncates": _no_truncation,
    "turn-end-not-a-stop": _stop_at_turn_end,
}
