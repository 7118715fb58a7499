"""A small model of any architecture, with seeded weights."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from llm_parity.checkpoints.skeleton import quietly
from suites.architectures.settings import settings_for
from suites.architectures.shared import is_multimodal
from suites.variants import built

_SPREAD = 0.06
_MOST_PARAMETERS = 10**8


def seeded(model_type, **overrides):
    """`overrides` replace settings of the config."""
    settings = settings_for(model_type) | overrides
    return built(model_type, lambda folder: write(model_type, settings, folder), settings)


def write(model_type, settings, folder):
    kind = AutoModelForImageTextToText if is_multimodal(model_type) else AutoModelForCausalLM
    with quietly(), torch.no_grad():
        config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
        with torch.device("meta"):
            count = kind.from_config(config).num_parameters()
        if count > _MOST_PARAMETERS:
            raise ValueError(f"A small {model_type} has {count:,} parameters. Add its sizes to settings.py.")
        torch.manual_seed(0)
        model = kind.from_config(config)
        for name, values in model.state_dict().items():
            _fill(name, values)
        model.bfloat16().save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)


def _fill(name, values):
    """Norms and biases are moved off one and zero, where an engine that ignored them would pass."""
    if not values.is_floating_point():
        return
    if values.ndim > 1 and not name.endswith("A_log"):
        values.normal_(std=_SPREAD)
    else:
        values += _SPREAD * torch.randn(values.shape)


def byte_tokenizer(**special):
    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(alphabet)}, [("a", "b")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", **special)
