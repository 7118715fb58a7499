"""The checkpoints that a user named for one case."""

from dataclasses import dataclass, replace

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.records.report import Provenance


@dataclass(frozen=True)
class Sources:
    model: Checkpoint
    adapters: tuple[Checkpoint, ...]
    named_an_adapter: bool
    reference_model: Checkpoint | None
    reference_adapter: Checkpoint | None

    @property
    def original(self) -> Checkpoint:
        """The model whose config and tokenizer the reference uses."""
        return self.reference_model or self.model

    @property
    def all(self) -> list[Checkpoint]:
        return list(filter(None, (self.model, *self.adapters, self.reference_model, self.reference_adapter)))

    def trusted(self) -> "Sources":
        """Return a copy with the models' own Python code allowed."""
        reference = self.reference_model and replace(self.reference_model, trusted=True)
        return replace(self, model=replace(self.model, trusted=True), reference_model=reference)

    def provenance(self) -> tuple[Provenance, ...]:
        roles = [("model", self.model), *(("adapter", adapter) for adapter in self.adapters)]
        named = [*roles, ("reference", self.reference_model), ("reference adapter", self.reference_adapter)]
        return tuple(provenance(role, checkpoint) for role, checkpoint in named if checkpoint)


def provenance(role: str, checkpoint: Checkpoint) -> Provenance:
    return Provenance(role=role, source=checkpoint.source, revision=checkpoint.revision, files=checkpoint.hashes)
