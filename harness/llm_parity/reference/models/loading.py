"""The calls into transformers and PEFT that both ways of running the reference share."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from llm_parity.checkpoints import adapter_keys
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.errors import InputError, describe


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The libraries' warnings are about things that the findings say better."""
    bars, logs = transformers.utils.logging, logging.root.manager.disable
    shown = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logs)
        if shown:
            bars.enable_progress_bar()


def load_config(model: Checkpoint, trust_remote_code: bool) -> Any:
    try:
        with quietly():
            config = transformers.AutoConfig.from_pretrained(model.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "auto_map" in model.config and not trust_remote_code:
            raise InputError(
                f"{model.source} needs its own Python code. Read that code, then allow it with --trust-remote-code."
            ) from None
        raise InputError(
            f"transformers cannot read the config.json of {model.source} ({describe(error, 300)}). Mend it."
        ) from None
    if model.bnb_bits:
        del config.quantization_config  # The reference gets the dequantised values.
    return config


def attach_adapter(model: torch.nn.Module, adapter: Checkpoint) -> tuple[torch.nn.Module, list[str]]:
    """Lets PEFT load the adapter into the model. Also returns the LoRA keys that it skipped in silence."""
    from peft import PeftModel, get_peft_model_state_dict

    # Seeded, so that whatever the file lacks is filled alike in truth and twin.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        wrapped = PeftModel.from_pretrained(
            model, str(adapter.folder), autocast_adapter_dtype=False, torch_device="cpu"
        )
    loaded = get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    pairs = [key.key for key in adapter_keys.keys_of(adapter) if key.kind in ("A", "B")]
    return wrapped.eval().requires_grad_(False), [key for key in pairs if key not in loaded]


def grown(rows: torch.Tensor, size: int) -> torch.Tensor:
    """An embedding with room for new tokens. Their rows are the mean, until an adapter supplies them."""
    mean = rows.float().mean(0, keepdim=True).to(rows.dtype)
    return torch.cat([rows, mean.expand(size - len(rows), -1)])
