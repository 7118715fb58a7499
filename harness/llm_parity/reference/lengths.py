"""The lengths that a checkpoint's config names, with transformers' defaults filled in."""

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.context import named_lengths
from llm_parity.checkpoints.skeleton import load_config


def lengths_named_by(model: Checkpoint, trust_remote_code: bool) -> dict[str, int]:
    return named_lengths(load_config(model, trust_remote_code).get_text_config().to_dict())
