"""A checkpoint's model as transformers builds it, with no weights yet."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from llm_parity.checkpoints.config_source import ConfigSource
from llm_parity.errors import InputError, describe
from llm_parity.records.pooling import Task

_MULTIMODAL = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence the libraries' warnings, which are about things that the findings say better."""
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


def load_config(model: ConfigSource, trust_remote_code: bool) -> Any:
    try:
        with quietly():
            config = transformers.AutoConfig.from_pretrained(model.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "auto_map" in model.config and not trust_remote_code:
            raise InputError(
                f"{model.source} needs its own Python code. Read that code, then allow it with --trust-remote-code."
            ) from None
        raise InputError(
            f"transformers cannot read the config.json of {model.source} ({describe(error, 300)}). Fix it."
        ) from None
    if model.is_decodable:
        del config.quantization_config  # The reference gets the dequantised values.
    return config


def auto_class(config: Any, task: Task = "generate") -> Any:
    """Return the Auto class for a config. Most multimodal models are not among transformers' causal language models."""
    if task != "generate":
        return transformers.AutoModel if task == "embed" else transformers.AutoModelForSequenceClassification
    is_wrapped = config.get_text_config() is not config
    return AutoModelForImageTextToText if is_wrapped and type(config) in _MULTIMODAL else AutoModelForCausalLM
