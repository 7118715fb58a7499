"""The lengths that a checkpoint's config names, with transformers' defaults filled in."""

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.context import named_lengths
from llm_parity.checkpoints.skeleton import load_config


def lengths_named_by(model: Checkpoint, trust_remote_code: bool) -> dict[str, int]:
    return named_lengths(load_config(model, trust_remote_code).get_text_config().to_dict())


def bidirectional_setting(model: Checkpoint, trust_remote_code: bool) -> str | None:
    """Return the key by which a prompt's tokens see later ones. Without its processor, no mask says where that ends."""
    text = load_config(model, trust_remote_code).get_text_config()
    names = ("use_bidirectional_attention", "prefix_lm")
    return next((name for name in names if getattr(text, name, None) in (True, "all")), None)
