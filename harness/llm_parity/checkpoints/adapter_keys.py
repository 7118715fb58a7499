"""What each key in a PEFT adapter's file is."""

import re
from dataclasses import dataclass
from typing import Literal

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.wrapped import without_wrappers

PREFIX = "base_model.model."
_HEAD = "lm_head.weight"
_OF_A_TOWER = "vis(ion|ual)|audio|encoder"
_LORA = re.compile(r"(.+)\.lora_(embedding_)?([AB])(\.(?!weight|bias)\w+)?(\.weight)?")
_ADAPTERS_NAME = re.compile(r"(\.lora_\w+|\.modules_to_save)\.(?!weight|bias)\w+")


@dataclass(frozen=True)
class AdapterKey:
    key: str
    module: str
    kind: Literal["A", "B", "lora-extra", "tokens", "full"]
    """`tokens` is trained rows of an embedding; `full` is a whole tensor of the model."""
    leaf: str = "weight"

    @property
    def tensor(self) -> str:
        return f"{self.module}.{self.leaf}"

    @property
    def is_lora(self) -> bool:
        return self.kind not in ("tokens", "full")


def parse_key(key: str) -> AdapterKey:
    name = key.removeprefix(PREFIX)
    if match := _LORA.fullmatch(name):
        return AdapterKey(key, match[1], "A" if match[3] == "A" else "B")
    if ".lora_" in name:
        return AdapterKey(key, name.split(".lora_")[0], "lora-extra")
    module, _, leaf = re.sub(r"\.(base_layer|token_adapter|original_module|modules_to_save)", "", name).rpartition(".")
    return AdapterKey(key, module, "tokens") if "trainable_tokens" in leaf else AdapterKey(key, module, "full", leaf)


def keys_of(adapter: Checkpoint) -> list[AdapterKey]:
    return [parse_key(key) for key in adapter.tensors]


def modules_of(base: Checkpoint) -> set[str]:
    """Return the base's modules as transformers names them, and as the files do, since PEFT takes either."""
    names = {*base.layout.parameters, *base.layout.parameters.values()} if base.layout else {*base.tensors, _HEAD}
    return {name.rpartition(".")[0] for name in names}


def base_tensor(key: AdapterKey, base: Checkpoint) -> str:
    """Return what the base's files call the tensor that a key adapts or replaces."""
    return base.layout.tensor_of(key.tensor) if base.layout and key.tensor not in base.expected else key.tensor


def is_matched(key: AdapterKey, modules: set[str]) -> bool:
    """Return whether PEFT would load this key."""
    module = key.module.removesuffix(".base_layer")
    return (
        key.key.startswith(PREFIX)
        and not _ADAPTERS_NAME.search(key.key)
        and ".default" not in key.key
        and module in modules
    )


def fixed(key: AdapterKey, base: Checkpoint) -> str | None:
    """Return the key that was meant, where only the path before the layer differs."""
    numbered = re.search(r"\w+\.\d+\..*", without_wrappers(f"{key.module}.").removesuffix("."))
    tail = numbered[0] if numbered else key.module.rpartition(".")[2]
    names = base.layout.parameters.values() if base.layout else {*base.tensors, _HEAD}
    matches = [module for module in {name.rpartition(".")[0] for name in names} if f".{module}".endswith(f".{tail}")]
    if len(matches) > 1:  # A tower has layers too.
        matches = [module for module in matches if not re.search(_OF_A_TOWER, module)]
    if len(matches) != 1 or re.search(_OF_A_TOWER, key.module):
        return None
    return PREFIX + matches[0] + _ADAPTERS_NAME.sub(r"\1", key.key.partition(key.module)[2]).replace(".default", "")


def largest_rank(adapter: Checkpoint) -> int:
    shapes = [adapter.tensors[key.key].shape for key in keys_of(adapter) if key.kind == "A"]
    return max((shape[0] for shape in shapes if shape), default=1)


def vocabulary_tensors(base: Checkpoint) -> tuple[str, str]:
    """Return the embedding and the head, as an adapter's keys name them."""
    if base.layout is None:
        return "model.embed_tokens.weight", _HEAD
    return f"{base.layout.embedding}.weight", f"{base.layout.head}.weight"


def vocabulary_size(adapter: Checkpoint, base: Checkpoint) -> int:
    """Return the size that the model had in training, as far as the adapter shows it."""
    sizes = [base.vocab_size, adapter.token_count]
    embedding, head = vocabulary_tensors(base)
    for key in keys_of(adapter):
        shape = adapter.tensors[key.key].shape
        if key.tensor in (embedding, head) and len(shape) == 2:
            if key.kind == "full" or (key.kind, key.tensor) == ("B", head):
                sizes.append(shape[0])
            elif (key.kind, key.tensor) == ("A", embedding):
                sizes.append(shape[1])
    return max([*sizes, *(token + 1 for token in trained_tokens(adapter))])


def trained_tokens(adapter: Checkpoint) -> set[int]:
    indexes = adapter.config.get("trainable_token_indices") or []
    return {token for group in (indexes.values() if isinstance(indexes, dict) else [indexes]) for token in group}


def changes_base_on_load(adapter: Checkpoint) -> bool:
    """Return whether PEFT rewrites the base's weights, as it does for some ways of initialising."""
    return str(adapter.config.get("init_lora_weights")).lower().startswith(("pissa", "olora", "corda", "loftq"))
