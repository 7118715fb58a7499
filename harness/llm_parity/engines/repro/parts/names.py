"""The names that the statements of repro.py may use, on any engine."""
# ruff: noqa: F401

import sys
from functools import partial
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from llm_parity.checkpoints.schemes.scheme import Activations, Grid, Scheme
from llm_parity.engines.repro.parts.adapters import seeded_adapter, with_adapter, with_adapter_of
from llm_parity.engines.repro.parts.environment import start_with
from llm_parity.engines.repro.parts.judging import Reference, choice_faults, logprob_faults
from llm_parity.engines.repro.parts.loading import (
    bnb_config,
    dequantised,
    load,
    local_folder,
    perturbed_copy,
    save_as,
)
from llm_parity.engines.repro.parts.quantised import in_layers, load_decoded, quantise_in_place
from llm_parity.engines.repro.parts.replaying import Recording, module_faults
from llm_parity.engines.repro.parts.serving import Server, send, serve, served_text_faults
