"""A quantised or converted checkpoint, against its original."""

from collections.abc import Iterator

from llm_parity.checkpoints import gguf_layout
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.gguf_weights import GgufWeights
from llm_parity.checkpoints.inspection.codes import abridged, found
from llm_parity.checkpoints.inspection.settings import id_list
from llm_parity.checkpoints.weights import FileWeights, Weights, is_transposed
from llm_parity.records.finding import Finding, listing

_AGAIN = "Convert it again."
# The most that honest rounding changes a tensor, relative to its size. Unrelated values differ by 1.4.
_UNQUANTISED, _BNB = 2**-8, {"bnb-4bit": 0.3, "bnb-int8": 0.1}


def _allowed(kind: str | None) -> float:
    if kind is None or kind in _BNB:
        return _BNB.get(kind or "", _UNQUANTISED)
    gguf = gguf_layout.library()
    block, width = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.removeprefix("gguf-")]]
    # Each bit halves the error. The factor is a block in which one weight dwarfs the rest.
    return min(0.8, 8 * 2 ** (-8 * width / block))


def inspect_values(copy: Weights, intended: Weights, original: Checkpoint) -> list[Finding]:
    findings = []
    for name in original.expected:
        wanted, values = intended.get(name), copy.get(name)
        if wanted is None:
            continue
        label = f"{name} ({copy.names.get(name)})" if isinstance(copy, GgufWeights) else name
        if values is not None and is_transposed(original, name) and copy.quantisation(name):
            values = values.T  # BNB stores GPT-2's projections output first.
        if values is None or values.shape != wanted.shape:
            problem = "is missing" if values is None else f"has shape {list(values.shape)}, not {list(wanted.shape)}"
            findings.append(found("conversion-tensor", f"{label} {problem}. {_AGAIN}", name))
            continue
        wanted, limit = wanted.float(), _allowed(copy.quantisation(name))
        size = wanted.norm().clamp_min(1e-30)
        if (distance := float((values - wanted).norm() / size)) <= limit:
            continue
        problem = f"differs from the original by {distance:.1%}, and its type explains {limit:.1%}"
        if isinstance(copy, GgufWeights) and (copy.raw(copy.names[name]) - wanted).norm() / size <= limit:
            problem = "has its rows in transformers' order: they were not permuted for llama.cpp's rotary embedding"
        findings.append(found("conversion-tensor", f"{label} {problem}. {_AGAIN}", name))
    return abridged(findings)


def inspect_gguf(file: Checkpoint, original: Checkpoint) -> Iterator[Finding]:
    if original.config["model_type"] not in gguf_layout.ARCHITECTURES:
        yield found("layout-unknown", f"GGUF's layout for {original.config['model_type']} is not known.")
        return
    copy = GgufWeights(file, original)
    yield from _metadata(copy, original)
    yield from _tokenizer(copy, original)
    if not original.has_data:
        yield found("data-not-read", "The original's weights were not downloaded, so no tensor was compared.")
        return
    yield from inspect_values(copy, FileWeights(original), original)
    if extra := sorted(copy.stored.keys() - {*copy.names.values(), "output.weight", "rope_freqs.weight"}):
        yield found("tensor-unexpected", f"{listing(extra)} is in no module of the original. {_AGAIN}", extra[0])


def _metadata(copy: GgufWeights, original: Checkpoint) -> Iterator[Finding]:
    architecture = gguf_layout.architecture(original)
    size = original.config["hidden_size"] // original.config["num_attention_heads"]
    # What llama.cpp assumes where a key is absent.
    defaults = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size)
    defaults |= {"rope.freq_base": 10000, "attention.head_count_kv": original.config["num_attention_heads"]}
    defaults["rope.dimension_count"] = copy.metadata(f"{architecture}.attention.key_length") or size
    for key, wanted in {"general.architecture": architecture, **gguf_layout.metadata(original)}.items():
        held = copy.metadata(key)
        held = defaults.get(key.partition(".")[2]) if held is None else held
        close = isinstance(wanted, float) and isinstance(held, (int, float)) and abs(held - wanted) <= 1e-6 * wanted
        if held != wanted and not close:
            yield found("conversion-metadata", f"{key} is {held}, and the original has {wanted}. {_AGAIN}", key)
    if gguf_layout.frequency_divisors(original) and "rope_freqs.weight" not in copy.stored:
        yield found("conversion-metadata", f"rope_freqs.weight is missing: RoPE is not scaled. {_AGAIN}")


def _tokenizer(copy: GgufWeights, original: Checkpoint) -> Iterator[Finding]:
    tokenizer, tokens = original.json("tokenizer.json"), copy.metadata("tokenizer.ggml.tokens") or []
    vocabulary = tokenizer.get("model", {}).get("vocab")
    if not isinstance(vocabulary, dict):
        yield found("data-not-read", "The original has no BPE tokenizer.json, so the vocabulary was not compared.")
        return
    wanted = {index: token for token, index in vocabulary.items()}
    wanted |= {added["id"]: added["content"] for added in tokenizer.get("added_tokens", [])}
    # Converters spell the spaces in added tokens either way.
    plain = [token.replace("▁", " ") for token in tokens]
    wrong = [i for i, t in wanted.items() if i < original.vocab_size and plain[i : i + 1] != [t.replace("▁", " ")]]
    if wrong:
        text = f"{len(wrong)} tokens differ from the original's, such as {wrong[0]} ({wanted[wrong[0]]!r}). {_AGAIN}"
        yield found("conversion-tokenizer", text, "tokenizer.ggml.tokens")
    merges, wanted_merges = copy.metadata("tokenizer.ggml.merges"), tokenizer["model"].get("merges", [])
    if copy.metadata("tokenizer.ggml.model") == "gpt2" and len(merges or []) != len(wanted_merges):
        text = f"There are {len(merges or [])} merges, and the original has {len(wanted_merges)}. {_AGAIN}"
        yield found("conversion-tokenizer", text, "tokenizer.ggml.merges")
    stops = id_list(original.json("generation_config.json").get("eos_token_id"))
    stops += id_list(original.config.get("eos_token_id"))
    end = copy.metadata("tokenizer.ggml.eos_token_id")
    named = original.json("tokenizer_config.json").get("eos_token")
    if stops and end not in stops and wanted.get(end) != (named.get("content") if isinstance(named, dict) else named):
        text = f"The EOS token is {end}, and the original stops at {sorted(set(stops))}. {_AGAIN}"
        yield found("conversion-tokenizer", text, "tokenizer.ggml.eos_token_id")
