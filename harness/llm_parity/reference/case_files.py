"""The checkpoints of one case, and what follows from them alone."""

import functools
from dataclasses import dataclass
from typing import Self

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection import inspect_model, inspect_pair
from llm_parity.checkpoints.inspection.codes import repairable_at
from llm_parity.checkpoints.inspection.conversion import inspect_gguf
from llm_parity.checkpoints.sources import Sources, provenance
from llm_parity.records.finding import Finding
from llm_parity.records.report import Provenance
from llm_parity.reference.text_setup import inspect_text_setup
from llm_parity.reference.tokenizer import ReferenceTokenizer, tokenizer_for
from llm_parity.system import cache

_inspected: dict[str, list[Finding]] = {}
_text_setup_of = functools.lru_cache(4)(inspect_text_setup)


def _inspect_once(model: Checkpoint) -> list[Finding]:
    """Inspect a model, or recall that.

    Inspecting reads every weight, and a search runs hundreds of cases on the same files.
    """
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
        generates = sources.original.task == "generate"
        findings = (
            list(inspect_gguf(model, sources.original) if generates else ()) if model.gguf else _inspect_once(model)
        )
        findings = repairable_at(findings, sources.model.source)  # Not the copy that was derived from it.
        if sources.reference_model:
            findings = [finding for finding in findings if finding.code != "tokenizer-too-small"]
        for adapter in sources.adapters:
            findings += inspect_pair(adapter, sources.model)
        findings += _text_setup_of(tokenizer) if generates else []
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
