"""What `quantization_config` says of each module."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from llm_parity.checkpoints.schemes.scheme import CACHES, Activations, Grid, Scheme, Storage

_Size = Annotated[int, Field(gt=0, lt=2**24)]
_GroupSize = _Size | Literal[-1]


class UnknownSchemeError(Exception):
    """Its text names the scheme."""


@dataclass(frozen=True)
class Declared:
    rules: tuple[tuple[re.Pattern[str], Scheme | None], ...]
    """The first that matches a module's name holds."""
    of_linears: Scheme | None
    """For the layers' other linear modules."""
    exceptions_key: str
    """The setting that lists unquantised modules."""
    cache: Grid | None = None

    def scheme_for(self, names: Sequence[str]) -> Scheme | None:
        """Return the scheme of the linear module that has these names."""
        return next((scheme for rule, scheme in self.rules if any(map(rule.match, names))), self.of_linears)

    @property
    def schemes(self) -> list[Scheme]:
        return list(filter(None, (self.of_linears, *(scheme for _, scheme in self.rules))))


class _Numbers(BaseModel):
    num_bits: Literal[2, 4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "token", "group", "tensor_group", "block"] | None = None
    group_size: _GroupSize | None = None
    block_structure: tuple[_Size, _Size] | None = None
    dynamic: bool | Literal["local"] = False

    @property
    def grid(self) -> Grid:
        kind: Any = "int" if self.type == "int" else "e4m3" if self.num_bits == 8 else "e2m1"
        is_whole = self.strategy == "tensor" or not (self.strategy or self.group_size)
        rows, columns = self.block_structure or (0 if is_whole else 1, max(self.group_size or 0, 0))
        return Grid(kind, self.num_bits, rows, columns, self.symmetric)


class _Group(BaseModel):
    targets: list[str]
    weights: _Numbers
    input_activations: _Numbers | None = None
    format: str | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class _Transform(BaseModel):
    location: Literal["weight_input", "weight_output"]
    """Those are folded into the weights. Any other runs in the engine."""


class _Transforms(BaseModel):
    apply: list[_Transform] = []


class _TransformConfig(BaseModel):
    config_groups: dict[str, _Transforms] = {}


class _CompressedTensors(BaseModel):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: _Numbers | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _TransformConfig | None = None


_STORAGE: dict[str | None, Storage] = {
    **dict.fromkeys(("int-quantized", "float-quantized", "naive-quantized"), "codes"),
    **dict.fromkeys(("nvfp4-pack-quantized", "mxfp4-pack-quantized"), "fp4"),
    "pack-quantized": "packed",
}


def _compressed_tensors(settings: dict[str, Any]) -> Declared:
    config, cache = _CompressedTensors(**settings), None
    targets: dict[str, Scheme] = {}
    for group in (config.config_groups or {}).values():
        if (stored_as := group.format or config.format) not in _STORAGE:
            raise UnknownSchemeError(f"compressed-tensors in the format {stored_as}")
        inputs = group.input_activations
        activations = Activations(inputs.grid, is_static=not inputs.dynamic) if inputs else None
        targets |= dict.fromkeys(group.targets, Scheme(_STORAGE[stored_as], group.weights.grid, activations))
    if config.kv_cache_scheme:
        if config.kv_cache_scheme.grid != Grid("e4m3", 8, rows=0):
            raise UnknownSchemeError("a KV cache that is not in FP8 with one scale for each layer")
        cache = CACHES["fp8"]

    def pattern(target: str) -> re.Pattern[str]:
        return re.compile(target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$")

    named = sorted(targets, key=lambda target: (target.startswith("re:"), target))
    rules = [
        *((pattern(target), None) for target in config.ignore or ()),
        *((pattern(target), targets[target]) for target in named),
    ]
    return Declared(tuple(rules), targets.get("Linear"), "ignore", cache)


def _left_out(names: list[str] | None) -> list[tuple[re.Pattern[str], Scheme | None]]:
    """Return rules for unquantised modules. A name may be any run of a module's path, with `*` for one step of it."""
    runs = (re.escape(name).replace(r"\*", "[^.]*") for name in names or ())
    return [(re.compile(rf"(.*\.)?{run}(\.|$)"), None) for run in runs]


class _Listing(BaseModel):
    modules_to_not_convert: list[str] | None = None


class _Fp8(_Listing):
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[_Size, _Size] | None = None
    ignored_layers: list[str] | None = None
    fmt: Literal["e4m3"] = "e4m3"
    scale_fmt: None = None


def _fp8(settings: dict[str, Any]) -> Declared:
    config = _Fp8(**settings)
    rows, columns = config.weight_block_size or (0, 0)
    activations = Activations(Grid("e4m3", 8, columns=columns), is_static=config.activation_scheme == "static")
    rules = _left_out(config.ignored_layers or config.modules_to_not_convert)
    return Declared(tuple(rules), Scheme("codes", Grid("e4m3", 8, rows, columns), activations), "ignored_layers")


class _Awq(_Listing):
    bits: Literal[4] = 4
    group_size: _GroupSize = 128
    zero_point: Literal[True] = True
    version: Literal["gemm", "GEMM"] = "gemm"


def _awq(settings: dict[str, Any]) -> Declared:
    config = _Awq(**settings)
    scheme = Scheme("awq", Grid("int", 4, columns=max(config.group_size, 0), is_symmetric=False))
    return Declared(tuple(_left_out(config.modules_to_not_convert)), scheme, "modules_to_not_convert")


class _Gptq(BaseModel):
    bits: Literal[2, 4, 8] = 4
    group_size: _GroupSize = 128
    sym: bool = True
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq"
    dynamic: dict[str, dict[str, Any]] | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.checkpoint_format, Grid("int", self.bits, 1, max(self.group_size, 0), self.sym))


def _gptq(settings: dict[str, Any]) -> Declared:
    config = _Gptq(**settings)
    rules = [
        (
            re.compile(re.sub("^[-+]:", "", rule)),
            None if rule.startswith("-:") else _Gptq(**settings | overrides).scheme,
        )
        for rule, overrides in (config.dynamic or {}).items()
    ]
    if not config.modules_in_block_to_quantize:
        return Declared(tuple(rules), config.scheme, "dynamic")
    listed = [
        name for entry in config.modules_in_block_to_quantize for name in ([entry] if isinstance(entry, str) else entry)
    ]
    rules += [(rule, config.scheme) for rule, _ in _left_out(listed)]
    return Declared(tuple(rules), None, "modules_in_block_to_quantize")


def _mxfp4(settings: dict[str, Any]) -> Declared:
    """Read MXFP4 as gpt-oss has it: for the experts alone."""
    experts = (re.compile(r".*\.experts\."), Scheme("fp4-blocks", Grid("e2m1", 4, columns=32)))
    return Declared((*_left_out(_Listing(**settings).modules_to_not_convert), experts), None, "modules_to_not_convert")


_READERS: dict[str, Callable[[dict[str, Any]], Declared]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}


def read(settings: dict[str, Any]) -> Declared:
    method = str(settings.get("quant_method", "this"))[:40]
    if method not in _READERS:
        raise UnknownSchemeError(f"{method} quantisation")
    try:
        return _READERS[method](settings)
    except ValidationError as error:
        first = error.errors()[0]
        setting = next(step for step in reversed(first["loc"]) if isinstance(step, str) and step.isidentifier())
        raise UnknownSchemeError(f"{method} quantisation with {setting} {str(first['input'])[:40]}") from None
    except re.error as error:
        raise UnknownSchemeError(f"{method} quantisation with the broken pattern {error.pattern!r:.80}") from None
