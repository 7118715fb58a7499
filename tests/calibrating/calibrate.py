"""Runs in llm-compressor's environment: MODEL RECIPE FOLDER TEXT..."""

import sys

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def in_4_bits(**weights):
    """Groups of 128 do not divide SmolLM2's matrices."""
    weights |= {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}


RECIPES = {
    "gptq": lambda: [GPTQModifier(**in_4_bits(symmetric=True))],
    "awq": lambda: [AWQModifier(n_grid=6), QuantizationModifier(**in_4_bits(symmetric=False))],
    "smoothquant": lambda: [
        SmoothQuantModifier(smoothing_strength=0.8),
        GPTQModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"]),
    ],
}

if not torch.cuda.is_available():
    torch.Tensor.pin_memory = lambda tensor: tensor  # AWQ asks for pinned memory even with no GPU to pin it for.

source, recipe, folder, *texts = sys.argv[1:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype="auto"), AutoTokenizer.from_pretrained(source)
samples = Dataset.from_dict(dict(tokenizer(texts)))
oneshot(model, processor=tokenizer, dataset=samples, recipe=RECIPES[recipe](), num_calibration_samples=len(texts))
model.save_pretrained(folder, save_compressed=True)
tokenizer.save_pretrained(folder)
