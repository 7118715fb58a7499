"""Checkpoints with the trait that a report of vLLM turns on. They are built once, into the cache."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.formats import quantised
from llm_parity.checkpoints.writer import write_json
from suites.architectures.seeded import seeded
from suites.architectures.with_images import with_images
from suites.variants import EMBEDDER, built, edit_json, rewrite, train_adapter

_SPREAD = 0.06
Tensors = dict[str, torch.Tensor]


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def _name_tokenizer_for_transformers_4(folder: Path) -> None:
    """Old releases of vLLM have transformers 4, which does not know the name that 5 writes."""
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")


def wrapper_with_own_head() -> Path:
    """Only `text_config` says that the head is not tied. The outer config has its default, which says that it is."""
    source = with_images("internvl")

    def add_head(table: Tensors) -> None:
        shape = table["language_model.model.embed_tokens.weight"].shape
        table["language_model.lm_head.weight"] = _SPREAD * _noise(*shape)

    def build(folder: Path) -> None:
        config = json.loads((rewrite(source, folder, add_head) / "config.json").read_text())
        del config["tie_word_embeddings"]
        write_json(folder / "config.json", config)

    return built("wrapper-with-own-head", build, source)


def tied_head_with_bias() -> Path:
    """The bias has the spread that the report gives."""
    source = seeded("phi", tie_word_embeddings=True)

    def widen_bias(table: Tensors) -> None:
        table["lm_head.bias"] = 1.1 * _noise(*table["lm_head.bias"].shape)

    def build(folder: Path) -> None:
        _name_tokenizer_for_transformers_4(rewrite(source, folder, widen_bias))

    return built("tied-head-with-bias", build, source)


def gemma4_adapter() -> Path:
    base = seeded("gemma4_text")
    return built("gemma4-adapter", lambda folder: train_adapter(base, folder), base, str(base))


def static_asymmetric_w8a8() -> Path:
    """Each projection's input has one scale and one zero point, from its range on random tokens."""
    source = seeded("llama")

    def calibrate(table: Tensors) -> None:
        def record(name: str, module: Any, inputs: tuple[torch.Tensor]) -> None:
            low, high = inputs[0].aminmax()
            scale = ((high - low) / 255).reshape(1)
            table[f"{name}.input_scale"] = scale
            table[f"{name}.input_zero_point"] = (-128 - low / scale).round().to(torch.int8)

        model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        for name, module in model.named_modules():
            if name.endswith("_proj"):
                module.register_forward_pre_hook(partial(record, name))
        with torch.no_grad():
            model(torch.randint(model.config.vocab_size, (8, 128), generator=torch.Generator().manual_seed(0)))

    def build(folder: Path) -> None:
        quantised.write(find(str(source)), folder, "w8a8")
        settings = json.loads((folder / "config.json").read_text())["quantization_config"]
        inputs = settings["config_groups"]["group_0"]["input_activations"]
        inputs |= {"strategy": "tensor", "dynamic": False, "symmetric": False}
        dynamic = folder.rename(folder.with_name("dynamic"))
        rewrite(dynamic, folder, calibrate, {"quantization_config": settings})

    return built("static-asymmetric-w8a8", build, source)


def thinking_with_python_tokenizer() -> Path:
    """As in Kimi K2, the tokenizer is written in Python, and the marks of thinking are added but not special."""
    tokenizer = hf.ByT5Tokenizer(extra_ids=0)
    marks = ["<think>", "</think>"]
    tokenizer.add_tokens(marks)
    source = seeded("llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)

    def favour_marks(table: Tensors) -> None:
        """A thinking model writes them in every reply, and a seeded one would hardly ever."""
        table["lm_head.weight"][tokenizer.convert_tokens_to_ids(marks)] *= 2

    def build(folder: Path) -> None:
        (rewrite(source, folder, favour_marks) / "tokenizer.json").unlink()
        tokenizer.save_pretrained(folder)

    return built("python-tokenizer", build, source)


def llava_for_transformers_4() -> Path:
    """With the entries that the published LLaVA 1.5 has, and that old releases of vLLM need."""
    source = with_images("llava")

    def build(folder: Path) -> None:
        text = json.loads((source / "config.json").read_text())["text_config"] | {"architectures": ["LlamaForCausalLM"]}
        _name_tokenizer_for_transformers_4(rewrite(source, folder, config={"text_config": text}))
        edit_json(folder / "tokenizer_config.json", extra_special_tokens={"image_token": "<image>"})

    return built("llava-for-transformers-4", build, source)


def embedder_saved_again() -> Path:
    """sentence-transformers writes other module paths, and a `pooling_mode`, from 5.4 on."""

    def build(folder: Path) -> None:
        from sentence_transformers import SentenceTransformer

        SentenceTransformer(EMBEDDER, device="cpu").save(str(folder), create_model_card=False)

    return built("embedder-saved-again", build, find(EMBEDDER).fingerprint)


def _write_modernbert(kind: Any, folder: Path, **settings: Any) -> None:
    """Seeded, with ModernBERT's own window and rotary bases, and MiniLM's tokenizer."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 101, "cls_token_id": 101, "eos_token_id": 102, "sep_token_id": 102}
    torch.manual_seed(0)
    model = kind(hf.ModernBertConfig(vocab_size=30522, max_position_embeddings=512, **sizes, **ids, **settings))
    for values in model.state_dict().values():
        if values.ndim > 1:
            values.normal_(std=_SPREAD)
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]  # Spelt as it is published, which transformers 4 reads too.
    published = {"global_rope_theta": 160000.0, "local_rope_theta": 10000.0, "global_attn_every_n_layers": 3}
    write_json(folder / "config.json", config | published)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(find(EMBEDDER).folder / name, folder / name)
    _name_tokenizer_for_transformers_4(folder)
    edit_json(folder / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])


def modernbert_embedder() -> Path:
    def build(folder: Path) -> None:
        _write_modernbert(hf.ModernBertModel, folder)
        (folder / "1_Pooling").mkdir()
        for name in ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"):
            shutil.copyfile(find(EMBEDDER).folder / name, folder / name)
        edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=128)
        edit_json(folder / "sentence_bert_config.json", max_seq_length=512)

    return built("modernbert-embedder", build, find(EMBEDDER).fingerprint)


def modernbert_reranker() -> Path:
    def build(folder: Path) -> None:
        _write_modernbert(hf.ModernBertForSequenceClassification, folder, num_labels=1, classifier_pooling="cls")

    return built("modernbert-reranker", build, find(EMBEDDER).fingerprint)
