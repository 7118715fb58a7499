"""A checkpoint or an adapter, as its files describe it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llm_parity.checkpoints.config_source import CONFIG
from llm_parity.checkpoints.context import STRETCHING, context_in, length_in, rope_in
from llm_parity.checkpoints.layout import Layout, Shapes
from llm_parity.checkpoints.layout_cache import cached_layout
from llm_parity.checkpoints.schemes import declared, keys
from llm_parity.checkpoints.schemes.declared import Declared, UnknownSchemeError
from llm_parity.checkpoints.tasks import module_folders, task_of
from llm_parity.checkpoints.tensor_files import TensorInfo, list_tensors, read_tensor, refuse_pointer
from llm_parity.errors import InputError
from llm_parity.records.pooling import Task
from llm_parity.system import cache
from llm_parity.system.files import read_json

if TYPE_CHECKING:
    import torch

ADAPTER_CONFIG = "adapter_config.json"
SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_VOCABULARY_FILE = re.compile(
    r"tokenizer\.json|vocab\.(json|txt)|(tokenizer|tiktoken|spiece|sentencepiece.*)\.model|.*\.tiktoken"
)
_WITHOUT_VOCABULARY = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")
_READ_BY_LOADERS = re.compile(
    r"((adapter|generation|tokenizer|processor|preprocessor)_)?config\.json|(tokenizer|tiktoken|spiece)\.\w+|.*\.py|"
    r"(special_tokens_map|added_tokens|params|.*\.index)\.json|(vocab|merges|chat_template)\.\w+|"
    r".*\.safetensors|(pytorch|adapter)_model.*\.bin"
)
_SIZES = re.compile(
    r"(hidden|intermediate|vocab)_size|num_(hidden_layers|attention_heads|local_experts)|n_(layer|embd)"
)
_MOST_LAYERS = 2048
_OF_EXPERTS = re.compile(r"\.(experts|router|\w+_moe)\.")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    source: str
    """The hub id or the path, as an engine is given it."""
    folder: Path
    files: tuple[str, ...]
    revision: str | None = None
    remote_tensors: dict[str, dict[str, TensorInfo]] = field(default_factory=dict)
    """Headers of weight files that were not downloaded."""
    gguf: str | None = None
    renamed: dict[str, TensorInfo] | None = None
    """The tensors under the names that they were meant to have."""
    remote_sizes: dict[str, int] = field(default_factory=dict)
    """Of the weight files that were not downloaded, in bytes."""
    trusted: bool = False
    """Its own Python code may run."""

    @property
    def is_on_hub(self) -> bool:
        return not self.gguf and self.source != str(self.folder)

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files

    @property
    def has_tokenizer(self) -> bool:
        if any(map(_VOCABULARY_FILE.fullmatch, self.files)):
            return True
        return self.json("tokenizer_config.json").get("tokenizer_class") in _WITHOUT_VOCABULARY

    @cached_property
    def config(self) -> dict[str, Any]:
        name = ADAPTER_CONFIG if self.is_adapter else CONFIG
        config, needed = self.json(name), "peft_type" if self.is_adapter else "model_type"
        if not isinstance(config.get(needed), str):
            raise InputError(f"{self.folder / name} has no {needed}. Export it again with save_pretrained.")
        inner = config.get("text_config")
        for key, value in [*config.items(), *(inner.items() if isinstance(inner, dict) else ())]:
            most = _MOST_LAYERS if re.search("layer|experts", key) else 2**24
            if _SIZES.fullmatch(key) and isinstance(value, (str, float, int)) and not _is_size(value, most):
                if value == 0 and "experts" in key:  # A dense model of a kind that may have experts.
                    continue
                raise InputError(f"{self.folder / name}: {key} is {value!r}. It must be a whole number, 1 to {most}.")
        return config

    def json(self, name: str) -> dict[str, Any]:
        """Read a JSON file. The result is empty where there is no such file."""
        if name not in self.files:
            return {}
        refuse_pointer(self.folder / name)
        return read_json(self.folder / name, limit_mb=256)

    @cached_property
    def task(self) -> Task:
        return "generate" if self.is_adapter or self.gguf else task_of(self.folder, self.config)

    @cached_property
    def module_files(self) -> list[str]:
        """The files of sentence-transformers' pooling and dense layers, which lie in folders of their own."""
        folders = [] if self.gguf else module_folders(self.folder)
        paths = (path for name in folders for path in sorted((self.folder / name).glob("*")) if path.is_file())
        return [path.relative_to(self.folder).as_posix() for path in paths]

    @cached_property
    def layout(self) -> Layout | None:
        """None where transformers cannot tell it."""
        return None if self.is_adapter or self.gguf else cached_layout(self, self.plain_shapes)

    @property
    def plain_shapes(self) -> Shapes:
        """What the files hold, under the keys that an unquantised checkpoint would have."""
        parts = ((keys.split(key) if self.declared else (key, None), info) for key, info in self.stored.items())
        return {tensor: info.shape for (tensor, part), info in parts if part is None}

    @property
    def expected(self) -> Shapes:
        """The tensors that the config calls for. Empty where the layout is not known."""
        return self.layout.expected if self.layout else {}

    @property
    def text_config(self) -> dict[str, Any]:
        """That of the language model, which a multimodal checkpoint keeps apart."""
        inner = self.config.get("text_config")
        return inner if isinstance(inner, dict) else self.config

    @property
    def quantisation(self) -> dict[str, Any]:
        settings = self.config.get("quantization_config")
        return settings if isinstance(settings, dict) else {}

    @property
    def bnb_bits(self) -> int | None:
        return 4 if self.quantisation.get("load_in_4bit") else 8 if self.quantisation.get("load_in_8bit") else None

    @cached_property
    def _declaration(self) -> Declared | str | None:
        if self.gguf or not self.quantisation or self.bnb_bits:
            return None
        try:
            return declared.read(self.quantisation)
        except UnknownSchemeError as unknown:
            return str(unknown)

    @property
    def declared(self) -> Declared | None:
        """Its schemes, where it is quantised in a known way other than BNB's or GGUF's."""
        return self._declaration if isinstance(self._declaration, Declared) else None

    @property
    def is_decodable(self) -> bool:
        return bool(self.bnb_bits or self.declared)

    @property
    def unknown_quantisation(self) -> str | None:
        return self._declaration if isinstance(self._declaration, str) else None

    @property
    def rope(self) -> dict[str, Any]:
        """The scaling of RoPE that all layers share, as AutoConfig reads it."""
        return self.layout.rope if self.layout else rope_in(self.text_config)

    @property
    def stated_context(self) -> int | None:
        """The length that config.json names. The context is no shorter, and this needs no import of transformers."""
        return length_in(self.text_config)

    @property
    def context(self) -> int:
        """The longest sequence that the model is meant for."""
        if self.stated_context and rope_in(self.text_config).get("rope_type") not in STRETCHING:
            return self.stated_context
        return self.layout.context if self.layout else context_in(self.text_config)

    @property
    def has_experts(self) -> bool:
        """By its tensors, since configs have many names for the number of experts."""
        return any(_OF_EXPERTS.search(name) for name in self.stored)

    @property
    def vocab_size(self) -> int:
        return int(self.text_config.get("vocab_size") or self.token_count)

    @cached_property
    def token_count(self) -> int:
        """One more than the tokenizer's largest id. Zero where its files do not say."""
        tokenizer = self.json("tokenizer.json")
        try:
            vocabulary = tokenizer.get("model", {}).get("vocab") or self.json("vocab.json")
            ids = list(vocabulary.values()) if isinstance(vocabulary, dict) else [len(vocabulary) - 1]
            ids += [token["id"] for token in tokenizer.get("added_tokens", [])]
            ids += [*self.json("added_tokens.json").values()]
            ids += map(int, self.json("tokenizer_config.json").get("added_tokens_decoder", {}))
            return int(max(ids, default=-1)) + 1
        except (TypeError, ValueError, KeyError, AttributeError):
            raise InputError(f"The tokenizer files in {self.source} are broken. Export them again.") from None

    @cached_property
    def index_file(self) -> str | None:
        return next((name for name in self._entry_points if name.endswith(".json")), None)

    @cached_property
    def _entry_points(self) -> list[str]:
        """The file that transformers or PEFT would start from."""
        stems = ("adapter_model",) * 2 if self.is_adapter else ("model", "pytorch_model")
        singles = (f"{stems[0]}.safetensors", f"{stems[1]}.bin")
        return [name for single in singles for name in (single, f"{single}.index.json") if name in self.files][:1]

    @cached_property
    def weight_map(self) -> dict[str, str]:
        if not self.index_file:
            return {}
        files = self.json(self.index_file).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) and f == Path(f).name for f in files.values()):
            raise InputError(
                f"{self.folder / self.index_file} must map each tensor to a file in its own folder. Export it again."
            )
        return files

    @cached_property
    def weight_files(self) -> list[str]:
        """The files that transformers reads."""
        if self.index_file:
            return sorted(set(self.weight_map.values()) & set(self.files))
        shards = [name for name in self.files if re.fullmatch(r"model-\d+-of-\d+\.safetensors", name)]
        shards = shards or [name for name in self.files if re.fullmatch(r"pytorch_model-\d+-of-\d+\.bin", name)]
        return self._entry_points or shards

    @cached_property
    def _headers(self) -> dict[str, dict[str, TensorInfo]]:
        return dict(self.remote_tensors)

    def tensors_in(self, file: str) -> dict[str, TensorInfo]:
        if file not in self._headers:
            self._headers[file] = list_tensors(self.folder / file)
        return self._headers[file]

    @cached_property
    def stored(self) -> dict[str, TensorInfo]:
        """By their keys in the files."""
        if self.renamed is not None:
            return self.renamed
        return {key: info for file in self.weight_files for key, info in self.tensors_in(file).items()}

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """By their usual names. Files may have others: GPT-2's lack the prefix of the model's body."""
        aliases = self.layout.aliases if self.layout else {}

        def usual(key: str) -> str:
            if self.declared:
                tensor, part = keys.split(key)
                return keys.part_of(aliases.get(tensor, tensor), part)
            module, weight, state = key.replace(".SCB", ".weight.SCB").partition(".weight.")
            if not weight:
                return aliases.get(key, key)
            # What is stored beside a quantised weight goes with it.
            return f"{aliases.get(f'{module}.weight', f'{module}.weight')}.{state}".replace(".weight.SCB", ".SCB")

        return {usual(key): info for key, info in self.stored.items()}

    @property
    def has_data(self) -> bool:
        return not self.remote_tensors

    @property
    def weight_bytes(self) -> int:
        names = [self.gguf] if self.gguf else self.weight_files
        here = [name for name in names if name not in self.remote_sizes]
        return sum(self.remote_sizes.values()) + sum((self.folder / name).stat().st_size for name in here)

    def read(self, name: str) -> torch.Tensor:
        return read_tensor(self.folder, self.tensors[name])

    @property
    def dtype(self) -> str:
        """The dtype that the config declares."""
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "float32")

    @property
    def small_files(self) -> list[str]:
        """Configs, tokenizer and code."""
        return [name for name in self.files if name.endswith(SMALL_SUFFIXES) and not name.endswith(".index.json")]

    @cached_property
    def hashes(self) -> dict[str, str]:
        names = [self.gguf] if self.gguf else [*self.small_files, *filter(None, [self.index_file]), *self.weight_files]
        return {name: cache.file_sha256(self.folder / name) for name in sorted([*names, *self.module_files])}

    @property
    def fingerprint(self) -> str:
        return cache.digest(self.hashes)


def _is_size(value: object, most: int) -> bool:
    return type(value) is int and 0 < value <= most


def is_read_by_loaders(name: str) -> bool:
    """Return whether a loader reads this file. A trainer's folder has many other files, whose state does not matter."""
    return bool(_READ_BY_LOADERS.fullmatch(name))


def in_folder(folder: Path, revision: str | None = None, trusted: bool = False) -> Checkpoint:
    # A link that leads nowhere is listed if a loader would follow it, so that reading it names the cause.
    paths = (path for path in folder.iterdir() if not path.is_dir())
    files = tuple(sorted(path.name for path in paths if path.is_file() or is_read_by_loaders(path.name)))
    return Checkpoint(str(folder), folder, files, revision, trusted=trusted)
