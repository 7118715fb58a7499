"""Loads transformers' models, and writes the checkpoints that a case derives from the user's."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


def load(source: str, dtype: Any, auto: Any = AutoModelForCausalLM, **options: Any) -> Any:
    return auto.from_pretrained(source, dtype=dtype, attn_implementation="eager", use_kernels=False, **options)


def local_folder(source: str, revision: str | None = None) -> str:
    return source if os.path.isdir(source) else snapshot_download(source, revision=revision)


def bnb_config(bnb_format: str) -> Any:
    if bnb_format == "bnb-int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )


def dequantised(model: Any, dtype: Any) -> Any:
    return model.dequantize().cpu().to(dtype) if getattr(model, "is_quantized", False) else model


def save_as(file_format: str, model: Any, folder: str, source: str, revision: str | None) -> str:
    if file_format == "bin":
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
    else:
        shard_size = model.get_memory_footprint() // 3 if file_format == "sharded" else "1000GB"
        model.save_pretrained(folder, max_shard_size=shard_size)
    AutoTokenizer.from_pretrained(source, revision=revision).save_pretrained(folder)
    return folder


def perturbed_copy(source: str, folder: str) -> str:
    """Write a copy in which each weight is perturbed by up to 20%. The engine starts on it, and then reloads."""
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    for path in Path(source).glob("*.safetensors"):
        tensors = load_file(path)
        for key, values in tensors.items():
            if values.is_floating_point() and values.element_size() > 1:
                tensors[key] = (values * torch.empty(values.shape).uniform_(0.8, 1.2)).to(values.dtype)
        save_file(tensors, Path(folder, path.name), {"format": "pt"})
    return folder
