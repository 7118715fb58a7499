"""Seeded models of a few kilobytes, for tests that need files or the reference and no engine."""

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from llm_parity.checkpoints.skeleton import quietly

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256, "tie_word_embeddings": True}
TYPES = ("llama", "gpt2", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "mixtral", "granite")
SPECIAL = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "mixtral": SIZES | {"num_local_experts": 4, "tie_word_embeddings": False},
    "mistral": SIZES | {"sliding_window": 8},
    "gemma2": SIZES | {"sliding_window": 8, "attn_logit_softcapping": 1.0},
    "gemma3_text": SIZES | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
}


def write(model_type, folder, **changes):
    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(alphabet)}, [("a", "b")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    ids = {"vocab_size": len(alphabet), "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0}
    with quietly(), torch.no_grad():
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **SPECIAL.get(model_type, SIZES) | ids | changes)
        model = AutoModelForCausalLM.from_config(config)
        for values in model.parameters():
            values += 0.1 * torch.randn(values.shape)
        model.bfloat16().save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    return folder


def with_byte_fallback(folder):
    """A tokenizer like Llama 2's: "." is a token and a byte, a space is part of the next word, and BOS is added."""
    letters = [*"abcdefghijklmnopqrstuvwxyz.,"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters]
    pieces += [f"▁{letter}" for letter in letters]
    merges = [("▁", letter) for letter in letters]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    write("llama", folder, vocab_size=len(pieces), bos_token_id=1, eos_token_id=2, tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][:259] = 0  # As a trained model does, it prefers a piece to the byte that reads alike.
    weights["lm_head.weight"] *= 3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    template = "{{ bos_token }}{% for turn in messages %}[{{ turn.role }}] {{ turn.content }}{% endfor %}[assistant]"
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special).save_pretrained(folder)
    return folder
