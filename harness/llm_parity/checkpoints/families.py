"""The one table of model families: their modules' names in transformers, and the tensors that they need."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

Shapes = dict[str, tuple[int, ...]]
Config = dict[str, Any]


@dataclass(frozen=True)
class Sublayer:
    """Half a layer: stream + after(block(norm(stream)))."""

    norm: str
    block: str
    last_projection: str
    after: str | None = None


@dataclass(frozen=True)
class Family:
    shapes: Callable[["Family", Config], Shapes]
    body: str = "model"
    layers: str = "model.layers"
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    attention: Sublayer = Sublayer("input_layernorm", "self_attn", "o_proj")
    mlp: Sublayer = Sublayer("post_attention_layernorm", "mlp", "down_proj")
    router: str | None = None
    file_mlp: str = "mlp"
    """What checkpoints, and engines that follow them, call the MLP."""
    tied: bool = False
    """Whether the head is the embedding, where the config does not say."""
    head_size: int | None = None
    fused: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    rotary: bool = True
    transposed: bool = False
    """Projections are stored input first."""
    eager_attention: bool = False
    """SDPA would ignore this family's soft-cap."""

    def is_tied(self, config: Config) -> bool:
        return bool(config.get("tie_word_embeddings", self.tied))

    def tensors(self, config: Config) -> Shapes:
        return self.shapes(self, config)

    def layer_of(self, name: str) -> int | None:
        match = re.match(rf"{re.escape(self.layers)}\.(\d+)", name)
        return int(match[1]) if match else None

    def file_name(self, name: str) -> str:
        return re.sub(r"(?<=\d\.)mlp\b", self.file_mlp, name)

    def module_name(self, name: str) -> str:
        return name.replace(f".{self.file_mlp}", ".mlp")

    def block_of(self, name: str) -> str:
        """The block that a tensor or an inner module belongs to."""
        match = re.match(rf"{re.escape(self.layers)}\.\d+(\.\w+)?", self.module_name(name))
        return match[0] if match else re.sub(r"\.(weight|bias)$", "", name)

    def order(self, block: str) -> tuple[float, int]:
        """Sorts blocks as the data passes through them. A layer's own name stands for its residual sums."""
        layer = self.layer_of(block)
        if layer is None:
            return (float("inf"), int(block == self.head)) if block in (self.final_norm, self.head) else (-1, 0)
        within = [
            name for sublayer in (self.attention, self.mlp) for name in (sublayer.norm, sublayer.block, sublayer.after)
        ]
        leaf = block.rpartition(".")[2]
        return layer, within.index(leaf) if leaf in within else len(within)


def head_size(family: Family, config: Config) -> int:
    return int(config.get("head_dim") or family.head_size or config["hidden_size"] // config["num_attention_heads"])


def _decoder_shapes(family: Family, config: Config) -> Shapes:
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], head_size(family, config)
    query = config["num_attention_heads"] * size
    key = (config.get("num_key_value_heads") or config["num_attention_heads"]) * size
    attention = {"q_proj": query, "k_proj": key, "v_proj": key}
    mlp = {"gate_proj": inner, "up_proj": inner}
    if family.fused:
        attention, mlp = {"qkv_proj": query + 2 * key}, {"gate_up_proj": 2 * inner}
    matrices = {f"self_attn.{name}": (rows, hidden) for name, rows in attention.items()}
    biased = list(matrices) if family.qkv_bias else []
    matrices["self_attn.o_proj"] = (hidden, query)
    if config.get("attention_bias") and not family.qkv_bias:
        biased = list(matrices)
    if family.router:
        experts = config.get("num_local_experts", 8)
        matrices[f"{family.file_mlp}.gate"] = (experts, hidden)
        for expert in range(experts):
            for name, shape in (("w1", (inner, hidden)), ("w2", (hidden, inner)), ("w3", (inner, hidden))):
                matrices[f"{family.file_mlp}.experts.{expert}.{name}"] = shape
    else:
        matrices |= {f"mlp.{name}": (rows, hidden) for name, rows in mlp.items()} | {"mlp.down_proj": (hidden, inner)}
        biased += [name for name in matrices if name.startswith("mlp.") and config.get("mlp_bias")]
    layer: Shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    layer |= {f"{name}.bias": matrices[name][:1] for name in biased}
    layer |= {
        f"{n}.weight": (hidden,)
        for sublayer in (family.attention, family.mlp)
        for n in (sublayer.norm, sublayer.after)
        if n
    }
    if family.qk_norm:
        layer |= {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}
    return _stack(family, config, layer, config["num_hidden_layers"], hidden)


def _gpt2_shapes(family: Family, config: Config) -> Shapes:
    hidden = config["n_embd"]
    inner = config.get("n_inner") or 4 * hidden
    weights: Shapes = {
        "ln_1": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "ln_2": (hidden,),
        "mlp.c_fc": (hidden, inner),
        "mlp.c_proj": (inner, hidden),
    }
    layer = {f"{name}.weight": shape for name, shape in weights.items()}
    layer |= {f"{name}.bias": shape[-1:] for name, shape in weights.items()}
    extra = {"transformer.wpe.weight": (config["n_positions"], hidden), "transformer.ln_f.bias": (hidden,)}
    return _stack(family, config, layer, config["n_layer"], hidden) | extra


def _stack(family: Family, config: Config, layer: Shapes, depth: int, hidden: int) -> Shapes:
    shapes: Shapes = {f"{family.embedding}.weight": (config["vocab_size"], hidden)}
    shapes |= {f"{family.layers}.{index}.{name}": shape for index in range(depth) for name, shape in layer.items()}
    shapes[f"{family.final_norm}.weight"] = (hidden,)
    if not family.is_tied(config):
        shapes[f"{family.head}.weight"] = (config["vocab_size"], hidden)
    return shapes


_LLAMA = Family(_decoder_shapes)
_GEMMA = replace(_LLAMA, tied=True, head_size=256)
_GEMMA2 = replace(
    _GEMMA,
    attention=Sublayer("input_layernorm", "self_attn", "o_proj", "post_attention_layernorm"),
    mlp=Sublayer("pre_feedforward_layernorm", "mlp", "down_proj", "post_feedforward_layernorm"),
    eager_attention=True,
)

FAMILIES: dict[str, Family] = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": replace(_LLAMA, qkv_bias=True),
    "qwen3": replace(_LLAMA, qk_norm=True, head_size=128),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": replace(_GEMMA2, qk_norm=True),
    "phi3": replace(_LLAMA, fused=True),
    "mixtral": replace(_LLAMA, router="gate", file_mlp="block_sparse_moe"),
    "gpt2": Family(
        _gpt2_shapes,
        body="transformer",
        layers="transformer.h",
        embedding="transformer.wte",
        final_norm="transformer.ln_f",
        attention=Sublayer("ln_1", "attn", "c_proj"),
        mlp=Sublayer("ln_2", "mlp", "c_proj"),
        tied=True,
        rotary=False,
        transposed=True,
    ),
}
