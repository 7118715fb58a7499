"""Checkpoints and adapters derived from trained ones, each with one trait. They are built once, into the cache."""

import inspect
import json
import shutil
import sys
from pathlib import Path

from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.writer import copy_small_files, stored_tensors, write_json, write_tensors
from llm_parity.system import cache

SMOL, INSTRUCT, GPT2 = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def built(name, build, *parts):
    recipe = inspect.getsource(sys.modules[build.__module__])
    key = cache.digest(recipe, *(find(part).fingerprint if isinstance(part, Path) else part for part in parts))
    return cache.entry("checkpoints", f"variant-{name}-{key}", lambda folder: _build_in(folder / name, build)) / name


def _build_in(folder, build):
    folder.mkdir()
    build(folder)


def edit_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def rewrite(source, folder, tensors=None, config=None, file="model.safetensors", **options):
    """A copy. `tensors` changes the table of tensors in place."""
    checkpoint = find(str(source))
    folder.mkdir(exist_ok=True)
    copy_small_files(checkpoint, folder)
    table = {key: tensor.clone() for key, tensor in stored_tensors(checkpoint)}
    if tensors:
        tensors(table)
    write_tensors(folder, table.items(), "adapter_model.safetensors" if checkpoint.is_adapter else file, **options)
    edit_json(folder / ("adapter_config.json" if checkpoint.is_adapter else "config.json"), **(config or {}))
    return folder


def add_head(table):
    table["lm_head.weight"] = table["model.embed_tokens.weight"].clone()


def shallow(source=SMOL, layers=(0, 1, 2, 29)):
    """Some of a model's trained layers. Its text is poor, but its numbers are a real model's, and it is quick."""
    marker, depth = ("h.", "n_layer") if "gpt2" in source else ("model.layers.", "num_hidden_layers")

    def keep(table):
        for key in sorted(table):
            if key.startswith(marker):
                number, _, rest = key.removeprefix(marker).partition(".")
                tensor = table.pop(key)
                if int(number) in layers:
                    table[f"kept.{layers.index(int(number))}.{rest}"] = tensor
        for key in [key for key in table if key.startswith("kept.")]:
            table[key.replace("kept.", marker)] = table.pop(key)

    def build(folder):
        rewrite(source, folder, keep, {depth: len(layers)})

    return built(f"{Path(source).name}-{len(layers)}L", build, find(source).fingerprint, layers)


def with_files(source, folder):
    """A copy whose weights are links, for tests that change only the small files."""
    checkpoint = find(str(source))
    folder.mkdir(exist_ok=True)
    for name in checkpoint.files:
        if name in checkpoint.weight_files:
            (folder / name).symlink_to((checkpoint.folder / name).resolve())
        elif (checkpoint.folder / name).is_file():
            shutil.copyfile(checkpoint.folder / name, folder / name)
    return folder


def add_consolidated(folder):
    """Mistral's own file, with its key names, beside the usual weights."""
    names = {
        "model.embed_tokens": "tok_embeddings",
        "model.": "",
        "self_attn.": "attention.w",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
        "_proj": "",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    }

    def renamed(key):
        for old, new in names.items():
            key = key.replace(old, new)
        return key

    tensors = [(renamed(key), tensor) for key, tensor in stored_tensors(find(str(folder)))]
    write_tensors(folder, tensors, "consolidated.safetensors")
    return folder


def train_adapter(
    base, folder, new_tokens=0, change_rows=False, save_embeddings="auto", targets=("q_proj", "v_proj"), **lora
):
    """An adapter that PEFT itself saves, with seeded values in place of training."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoTokenizer

    from llm_parity.checkpoints.skeleton import auto_class, quietly

    with quietly(), torch.no_grad():
        torch.manual_seed(0)
        model = auto_class(AutoConfig.from_pretrained(base)).from_pretrained(base, dtype=torch.float32)
        if new_tokens:
            tokenizer = AutoTokenizer.from_pretrained(base)
            tokenizer.add_special_tokens({"extra_special_tokens": [f"<|new{n}|>" for n in range(new_tokens)]})
            tokenizer.save_pretrained(folder)
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        if change_rows:
            rows = model.get_input_embeddings().weight
            rows += 0.2 * rows.std() * torch.randn(rows.shape)
        model = get_peft_model(model, LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": list(targets), **lora}))
        for name, values in model.named_parameters():
            if "lora_B" in name or "lora_embedding_A" in name:
                values.normal_(std=0.002 if "embed" in name or "lm_head" in name else 0.05)
            elif "trainable_tokens_delta" in name or "magnitude" in name:
                values *= 1 + 0.05 * torch.randn(values.shape)
        model.save_pretrained(folder, save_embedding_layers=save_embeddings)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return folder
