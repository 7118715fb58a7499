"""The checkpoints of one case, and what follows from them alone."""

import functools
from dataclasses import dataclass
from typing import Self

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection import inspect_model, inspect_pair
from llm_parity.checkpoints.inspection.codes import mended_at
from llm_parity.checkpoints.inspection.conversion import inspect_gguf
from llm_parity.checkpoints.schemes.scheme import IN_FLIGHT, Scheme
from llm_parity.checkpoints.sources import Sources, provenance
from llm_parity.records.case import Case
from llm_parity.records.coverage import Kernel
from llm_parity.records.finding import Finding
from llm_parity.records.report import Provenance
from llm_parity.reference.text_setup import inspect_text_setup
from llm_parity.reference.tokenizer import ReferenceTokenizer, tokenizer_for
from llm_parity.system import cache

_EXACT_CACHES = ("auto", "bfloat16", "float16", "f16", "f32")
_inspected: dict[str, list[Finding]] = {}
_text_setup_of = functools.lru_cache(4)(inspect_text_setup)


def _inspect_once(model: Checkpoint) -> list[Finding]:
    """Inspecting reads every weight, and a search runs hundreds of cases on the same files."""
    key = cache.digest(model.source, model.fingerprint, sorted(model.files), model.trusted)
    if key not in _inspected:
        _inspected[key] = inspect_model(model)
    return _inspected[key]


def reference_tokenizer(sources: Sources, trust_remote_code: bool) -> ReferenceTokenizer:
    adapter = sources.reference_adapter or next(iter(sources.adapters), None)
    return tokenizer_for(sources.original, adapter, trust_remote_code)


@dataclass(frozen=True)
class CaseFiles:
    sources: Sources
    """What the user named."""
    engine_model: Checkpoint
    """What the engine is given: the user's model, or a format derived from it."""
    engine_adapters: tuple[Checkpoint, ...]
    """The user's, then seeded ones."""
    tokenizer: ReferenceTokenizer
    findings: tuple[Finding, ...]

    @classmethod
    def inspected(
        cls, sources: Sources, model: Checkpoint, adapters: tuple[Checkpoint, ...], tokenizer: ReferenceTokenizer
    ) -> Self:
        findings = list(inspect_gguf(model, sources.original)) if model.gguf else _inspect_once(model)
        findings = mended_at(findings, sources.model.source)  # Not the copy that was derived from it.
        if sources.reference_model:
            findings = [finding for finding in findings if finding.code != "tokenizer-too-small"]
        for adapter in sources.adapters:
            findings += inspect_pair(adapter, sources.model)
        findings += _text_setup_of(tokenizer)
        return cls(sources, model, adapters, tokenizer, tuple(findings))

    def provenance(self) -> tuple[Provenance, ...]:
        if self.engine_model is self.sources.model:
            return self.sources.provenance()
        return (*self.sources.provenance(), provenance("derived", self.engine_model))

    @property
    def reference_has_adapter_merged(self) -> bool:
        """An adapter is checked against a full model, so the two sides' weights differ by design."""
        sources = self.sources
        return bool(sources.named_an_adapter and sources.reference_model and not sources.reference_adapter)

    @property
    def reference_adapters(self) -> tuple[Checkpoint | None, ...]:
        """In place of each of the engine's."""
        if self.sources.adapters and (self.sources.reference_adapter or self.reference_has_adapter_merged):
            return (self.sources.reference_adapter, *self.engine_adapters[1:])
        return self.engine_adapters


def quantises_inflight(case: Case, model: Checkpoint) -> bool:
    asked = formats.FORMATS[case.format].inflight or case.engine_args.get("quantization") == "bitsandbytes"
    return asked and not model.gguf and not model.quantisation


def scheme_in_flight(case: Case, model: Checkpoint) -> Scheme | None:
    """What the engine is asked to make of an unquantised model, other than BNB."""
    return None if model.gguf or model.quantisation else IN_FLIGHT.get(str(case.engine_args.get("quantization")))


def rounds_cache(case: Case) -> bool:
    return case.engine_args.get("kv_cache_dtype", "auto") not in _EXACT_CACHES


def has_own_kernels(case: Case, model: Checkpoint) -> bool:
    """Whether its arithmetic depends on the kernels that the engine chooses."""
    return bool(model.declared or scheme_in_flight(case, model) or rounds_cache(case))


def unmodelled_arithmetic(case: Case, model: Checkpoint, kernels: tuple[Kernel, ...] | None) -> str | None:
    """What the engine does with this model that the twin cannot copy."""
    if model.unknown_quantisation:
        return model.unknown_quantisation
    asked = case.engine_args.get("quantization")
    if asked not in (None, "bitsandbytes") and not (model.declared or (kernels and scheme_in_flight(case, model))):
        return f"{asked} quantisation"
    if unknown := next((kernel for kernel in kernels or () if kernel.arithmetic == "unknown"), None):
        return f"the kernel {unknown.name}"
    if kernels:
        return None
    schemes = model.declared.schemes if model.declared else []
    if any(scheme.activations and scheme.activations.grid.bits < 8 for scheme in schemes):
        return "activations in 4 bits"
    caches = (case.engine_args.get(name, "auto") for name in ("kv_cache_dtype", "cache_type_k", "cache_type_v"))
    return next((f"a KV cache in {kind}" for kind in caches if kind not in _EXACT_CACHES), None)
