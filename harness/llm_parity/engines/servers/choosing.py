"""Which of a server's models stand for a deployment's base and adapters."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.find import short_name
from llm_parity.engines.protocol import Deployment, EngineFailure
from llm_parity.engines.servers.client import Refused
from llm_parity.engines.servers.dialect import Dialect, Listed
from llm_parity.records.finding import listing

_MOST_OTHERS = 2


@dataclass(frozen=True)
class Chosen:
    models: list[Listed]
    """One for each adapter, or the model alone."""
    base: Listed | None
    """None where the server has no base beside those."""
    others: list[Listed]
    """A few of its other adapters."""
    notes: list[str] = field(default_factory=list)

    def for_adapter(self, adapter: int | None) -> Listed:
        return (self.base or self.models[0]) if adapter is None else self.models[adapter]


def choose(dialect: Dialect, offered: list[Listed], deployment: Deployment, wanted: str | None) -> Chosen:
    notes: list[str] = []
    adapters = deployment.adapters or (None,)
    models = [_pick(dialect, offered, deployment.model, adapter, wanted, notes) for adapter in adapters]
    if len(set(models)) < len(models):
        names = listing((model.name for model in offered), 8)
        raise EngineFailure("inconclusive", f"The server does not list each of these adapters. It lists: {names}.")
    bases = [model for model in offered if not model.is_adapter]
    if deployment.adapters:
        is_one = len({model.path or model.name for model in bases}) == 1
        base = bases[0] if is_one and all(model.is_adapter for model in models) else None
    else:
        base = models[0]
    others = [model for model in offered if model.is_adapter and model not in models]
    return Chosen(models, base, others[:_MOST_OTHERS], list(dict.fromkeys(notes)))


def _pick(
    dialect: Dialect,
    offered: list[Listed],
    base: Checkpoint,
    adapter: Checkpoint | None,
    wanted: str | None,
    notes: list[str],
) -> Listed:
    names = listing((model.name for model in offered), 8) or "none"
    if wanted and (named := [model for model in offered if model.name == wanted]):
        return named[0]
    if adapter and dialect.takes_unlisted_adapters and not any(model.is_adapter for model in offered):
        notes.append(f"The adapter was asked for as {wanted or adapter.source!r} (--served-model).")
        return Listed(wanted or adapter.source, is_adapter=True)
    if not offered and not wanted:
        with contextlib.suppress(Refused):
            dialect.client.call(f"{dialect.client.api}/models", must_be_json=False)  # It may want a key.
    if wanted and not offered:
        return Listed(wanted)
    if wanted:
        raise EngineFailure("inconclusive", f"The server has no model {wanted!r}. It lists: {names}.")
    if adapter and (candidates := _matching(offered, adapter) or [model for model in offered if model.is_adapter]):
        if len(candidates) == 1 and candidates[0].name not in (adapter.source, short_name(adapter.source)):
            notes.append(f"The adapter is served under the name {candidates[0].name!r}: requests must ask for that.")
    else:
        bases = [model for model in offered if not model.is_adapter]
        candidates = _matching(bases, base) or bases
        if adapter:
            notes.append("The server lists no adapter, so its model is checked as if the adapter were merged.")
    if len(candidates) != 1 and len({model.path or model.name for model in candidates}) != 1:
        raise EngineFailure("inconclusive", f"Name the model with --served-model. The server lists: {names}.")
    return candidates[0]


def _matching(offered: list[Listed], checkpoint: Checkpoint) -> list[Listed]:
    exact = [model for model in offered if checkpoint.source in (model.name, model.path)]
    return exact or [model for model in offered if short_name(checkpoint.source) in _short_names(model)]


def _short_names(model: Listed) -> set[str]:
    return {Path(str(name)).name for name in (model.name, model.path) if name}
