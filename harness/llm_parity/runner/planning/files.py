"""The checkpoints of one case, and what follows from them alone."""

from dataclasses import dataclass
from typing import Self

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection import inspect_model, inspect_pair
from llm_parity.checkpoints.inspection.conversion import inspect_gguf
from llm_parity.records.case import Case
from llm_parity.records.finding import Finding
from llm_parity.records.report import Provenance
from llm_parity.reference.tokenizer import ReferenceTokenizer, tokenizer_for
from llm_parity.runner.planning.sources import Sources, provenance

_EXACT_CACHES = ("auto", "bfloat16", "float16", "f16", "f32")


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
        findings = list(inspect_gguf(model, sources.original)) if model.gguf else inspect_model(model)
        for adapter in sources.adapters:
            findings += inspect_pair(adapter, sources.model)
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


def unmodelled_arithmetic(case: Case, model: Checkpoint) -> str | None:
    """What the engine does with this model that the twin cannot copy."""
    if not model.gguf and model.quantisation and not model.bnb_bits:
        return f"{model.quantisation.get('quant_method', 'this')} quantisation"
    if case.engine_args.get("quantization") not in (None, "bitsandbytes"):
        return f"{case.engine_args['quantization']} quantisation"
    caches = (case.engine_args.get(name, "auto") for name in ("kv_cache_dtype", "cache_type_k", "cache_type_v"))
    return next((f"a KV cache in {kind}" for kind in caches if kind not in _EXACT_CACHES), None)
