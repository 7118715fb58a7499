"""Settings that a checkpoint states twice. Programs differ in which of the two they read."""

from collections.abc import Iterator
from typing import Any

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.codes import file_finding
from llm_parity.checkpoints.inspection.settings import id_list, token_text
from llm_parity.records.finding import Finding
from llm_parity.system.files import read_text

_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_USUAL_THETA = 10_000


def inspect_agreement(model: Checkpoint) -> Iterator[Finding]:
    for what, first, second in _disagreements(model):
        text = f"{first} and {second} disagree on {what}, and programs differ in which they read. Make them agree."
        yield file_finding("files-disagree", text, first)
    if older := rope_as_before(model.config):
        text = (
            "config.json has RoPE's settings only under rope_parameters. transformers 4, which many engines still "
            f"have, ignores that key and takes its own default. Add {' and '.join(older)} at the top level, as `parity "
            "repair` does."
        )
        yield file_finding("rope-spelling", text, "config.json")


def rope_as_before(config: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that transformers 4 needs and this config lacks."""
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict) or "rope_theta" not in rope:
        return {}
    older = {"rope_theta": rope["rope_theta"]} if rope["rope_theta"] != _USUAL_THETA else {}
    older |= {"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {}
    return {key: value for key, value in older.items() if not config.get(key)}


def chat_templates(model: Checkpoint) -> dict[str, str]:
    """Return each file's, the one that transformers takes first."""
    templates = {_TEMPLATE: read_text(model.folder / _TEMPLATE, limit_mb=8) if _TEMPLATE in model.files else None}
    templates[_SETTINGS] = model.json(_SETTINGS).get("chat_template")
    return {name: text.strip() for name, text in templates.items() if isinstance(text, str) and text.strip()}


def _disagreements(model: Checkpoint) -> Iterator[tuple[str, str, str]]:
    settings, special = model.json(_SETTINGS), model.json("special_tokens_map.json")
    if len({*chat_templates(model).values()}) > 1:
        yield "the chat template", _TEMPLATE, _SETTINGS
    for name in ("bos_token", "eos_token"):
        first, second = token_text(special.get(name)), token_text(settings.get(name))
        if first and second and first != second:
            yield f"{name} ({first!r} and {second!r})", "special_tokens_map.json", _SETTINGS
    added, listed = model.json("tokenizer.json").get("added_tokens", []), settings.get("added_tokens_decoder")
    listed = listed if isinstance(listed, dict) else {}
    for token in added:
        if (other := token_text(listed.get(str(token.get("id"))))) and other != token.get("content"):
            yield f"token {token['id']} ({token.get('content')!r} and {other!r})", "tokenizer.json", _SETTINGS
            break
    first, second = (id_list(file.get("eos_token_id")) for file in (model.config, model.json("generation_config.json")))
    if first and second and not {*first} & {*second}:
        yield f"eos_token_id ({first} and {second})", "config.json", "generation_config.json"
    rope, theta = model.config.get("rope_parameters"), model.config.get("rope_theta")
    if theta and isinstance(rope, dict) and rope.get("rope_theta", theta) != theta:
        yield f"the base of RoPE ({theta} and {rope['rope_theta']})", "rope_theta", "rope_parameters in config.json"
