"""The settings of an engine that change what is compared. Each engine reads its own flags into these."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.schemes.scheme import IN_FLIGHT, Scheme
from llm_parity.records.coverage import Kernel

NGRAM_SPECULATIVE_TOKENS = 3
"""How many tokens the scenario `speculative` has the engine propose at each step."""


def positive(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The defaults are those of an engine that was given no flag."""

    ranks: int = 1
    """The size of tensor parallelism."""
    replicas: int = 1
    """The size of data parallelism."""
    gpu_count: int = 1
    """The ranks, times the sizes of pipeline and data parallelism."""
    compiled: bool | None = None
    """None where neither the flags nor the workload decide it."""
    context: int | None = None
    """The longest sequence, where the flags set it."""
    step_tokens: int | None = None
    """How many tokens a server's step takes, where its command sets that."""
    quantisation: str | None = None
    """The method by which it quantises weights as it loads them, other than bitsandbytes."""
    bnb_inflight: bool = False
    """It quantises weights to NF4 with bitsandbytes as it loads them."""
    quantised_kv_dtype: str | None = None
    """None where the KV cache has 16 bits or more."""
    eager_attention: bool = False
    """It runs transformers' eager attention, which rounds the scores to the dtype. A fused kernel does not."""
    speculative_method: str | None = None
    speculative_tokens: int = 0
    gpu_memory_share: float | None = None
    may_shrink_weights: bool = False
    """It holds less than the files do, by an amount that only it knows."""
    pools: bool = False
    """The flags ask for embeddings or scores, whatever the checkpoint is for."""
    lora_flags: Mapping[str, object] = field(default_factory=dict)
    """The flags that concern adapters, for messages."""

    @property
    def why_probes_may_not_fit(self) -> str | None:
        """Why the probes may miss rows. They are tried all the same."""
        if self.gpu_count > self.ranks:
            return "layer probes do not follow pipeline or data parallelism"
        if self.speculative_method not in (None, "ngram"):
            return "layer probes are not known to follow this kind of speculative decoding"
        return None

    def quantises_with_bnb(self, model: Checkpoint) -> bool:
        return self.bnb_inflight and not model.gguf and not model.quantisation

    def inflight_scheme(self, model: Checkpoint) -> Scheme | None:
        """Return the scheme that the engine quantises this model to as it loads it, other than bitsandbytes'."""
        return None if model.gguf or model.quantisation else IN_FLIGHT.get(str(self.quantisation))

    def has_quantised_kernels(self, model: Checkpoint) -> bool:
        """Return whether the arithmetic depends on the kernels that the engine chooses."""
        return bool(model.declared or self.inflight_scheme(model) or (self.quantised_kv_dtype and not model.gguf))

    def unmodelled_arithmetic(self, model: Checkpoint, kernels: tuple[Kernel, ...] | None) -> str | None:
        """Name what the engine does with this model that the same-dtype reference cannot copy, if anything."""
        if model.unknown_quantisation:
            return model.unknown_quantisation
        if self.quantisation and not (model.declared or (kernels and self.inflight_scheme(model))):
            return f"{self.quantisation} quantisation"
        if unknown := next((kernel for kernel in kernels or () if kernel.arithmetic == "unknown"), None):
            return f"the kernel {unknown.name}"
        if kernels:
            return None
        schemes = model.declared.schemes if model.declared else []
        if any(scheme.activations and scheme.activations.grid.bits < 8 for scheme in schemes):
            return "activations in 4 bits"
        return f"a KV cache in {self.quantised_kv_dtype}" if self.quantised_kv_dtype else None
