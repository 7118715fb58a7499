"""Converts a Llama-family checkpoint to GGUF, one tensor at a time."""

import json
import re
from pathlib import Path
from typing import Any

from llm_parity.checkpoints import gguf_layout
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.weights import is_projection
from llm_parity.errors import InputError

FILE = "model.gguf"
MODEL_TYPES = tuple(gguf_layout.ARCHITECTURES)
_BLOCK = 32
# llama.cpp knows each way of splitting text by a name. These are the marks that tell them apart in tokenizer.json.
_SPLITTERS = (('"Digits"', "smollm"), (r"\\p{N}{1,3}", "llama-bpe"), (r"|\\p{N}|", "qwen2"))


def write(model: Checkpoint, folder: Path, kind: str) -> None:
    import numpy as np

    gguf = gguf_layout.library()
    if model.rope.get("rope_type") not in (None, "default", "linear", "yarn", "llama3"):
        raise InputError(f"GGUF has no place for the RoPE scaling of {model.source}. Give a GGUF file of your own.")
    writer = gguf.GGUFWriter(folder / FILE, gguf_layout.architecture(model))
    writer.add_context_length(model.context)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    for key, value in gguf_layout.metadata(model).items():
        {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)](key, value)
    add_tokenizer(writer, model)

    names = {name: other for name, other in gguf_layout.tensor_names(model).items() if name in model.tensors}
    types = {name: gguf.GGMLQuantizationType[_type_of(model, name, kind)] for name in names}
    for name, other in names.items():
        block, width = gguf.GGML_QUANT_SIZES[types[name]]
        stored = model.tensors[name]
        writer.add_tensor_info(other, stored.shape, np.dtype("f4"), stored.size // block * width, types[name])
    divisors = np.array(gguf_layout.frequency_divisors(model) or [], dtype="f4")
    if divisors.size:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name in names:
        values = gguf_layout.to_gguf_order(model, name, model.read(name)).float().numpy()
        writer.write_tensor_data(gguf.quantize(values, types[name]))
    if divisors.size:
        writer.write_tensor_data(divisors)
    writer.close()


def _type_of(model: Checkpoint, name: str, kind: str) -> str:
    shape = model.tensors[name].shape
    if len(shape) == 1:
        return "F32"
    return kind if is_projection(model, name) and shape[1] % _BLOCK == 0 else "F16"


def add_tokenizer(writer: Any, model: Checkpoint) -> None:
    gguf, tokenizer = gguf_layout.library(), model.json("tokenizer.json")
    if tokenizer.get("model", {}).get("type") != "BPE":
        raise InputError(f"Deriving GGUF needs a BPE tokenizer.json in {model.source}. Give a GGUF file of your own.")
    size, kinds = model.config["vocab_size"], gguf.TokenType
    tokens, types = [f"[PAD{index}]" for index in range(size)], [kinds.UNUSED] * size
    pieces = tokenizer["model"].get("byte_fallback", False)
    for token, index in tokenizer["model"]["vocab"].items():
        is_byte = pieces and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        tokens[index], types[index] = token, kinds.BYTE if is_byte else kinds.NORMAL
    for added in tokenizer.get("added_tokens", []):
        if added["id"] < size:
            tokens[added["id"]] = added["content"]
            types[added["id"]] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    writer.add_tokenizer_model("llama" if pieces else "gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if pieces:
        # SentencePiece's BPE merges by score, and its vocabulary is in that order.
        writer.add_token_scores([-float(index) for index in range(size)])
    else:
        splitter = json.dumps(tokenizer.get("pre_tokenizer"))
        writer.add_tokenizer_pre(next((name for mark, name in _SPLITTERS if mark in splitter), "gpt-2"))
    special = gguf.SpecialVocab(model.folder, load_merges=not pieces, n_vocab=size)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)
