"""What the engine is asked about its weights, and which tensors of the files its answers stand for."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from llm_parity.checkpoints.layout import Layout
from llm_parity.engines.probed import exceptions
from llm_parity.engines.probed.pairing import Pairing, tensors_to_pair
from llm_parity.engines.protocol import Audit
from llm_parity.records.internals import ExpertProbe, ExpertValues, Internals, RotaryProbe, WeightProbe

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Question:
    kind: str
    module: str
    about: dict[str, int]
    """Tensors in the order that the engine joins them, each with its number of rows. Or a module of transformers."""
    details: dict[str, Any] = field(default_factory=dict)
    exact: int = 0

    def for_worker(self) -> dict[str, Any]:
        return {"kind": self.kind, "module": self.module, "details": self.details}

    def with_picked(self, columns: int) -> Question:
        """A vector's values are read as they are anyway, unless the engine keeps a function of them."""
        if self.kind == "matrix":
            return replace(self, details={"picked": columns}, exact=columns)
        is_as_stored = not exceptions.is_transformed(next(iter(self.about)), self.details.get("leaf"))
        return replace(self, exact=1) if self.kind in ("bias", "values") and is_as_stored else self


def about_weights(pairing: Pairing) -> Iterator[Question]:
    layout = pairing.layout
    joined: dict[tuple[str, str], list[str]] = defaultdict(list)
    for tensor, place in sorted(pairing.places.items(), key=lambda item: item[1].piece or 0):
        joined[place.module, place.leaf].append(tensor)
    for (module, leaf), tensors in joined.items():
        shapes = {name: layout.expected.get(name, layout.expected[layout.embedding_tensor]) for name in tensors}
        pieces = [pairing.places[name].piece for name in tensors]
        if pieces != [None] and (None in pieces or pieces[0] != 0 or len({*pieces}) < len(pieces)):
            continue  # Where each of them lies is not known.
        rows = {name: shape[name in layout.transposed] if shape else 1 for name, shape in shapes.items()}
        is_matrix, shape = pairing.tree.modules[module].is_matrix, shapes[tensors[0]]
        if is_matrix and leaf == "weight" and len(shape) == 2:
            yield Question("matrix", module, rows)
        elif is_matrix and leaf == "bias":
            yield Question("bias", module, rows)
        else:
            sizes = {name: math.prod(shape) for name, shape in shapes.items()}
            yield Question("values", module, sizes, {"leaf": leaf, "count": sum(sizes.values())})
    for mixture in layout.mixtures.values():
        if mixture.takes_choice and (holder := pairing.module(mixture.moe_block)):
            yield Question("experts", holder, {mixture.experts: 0}, {"count": mixture.count, "width": layout.width})


def about_expert_values(pairing: Pairing) -> Iterator[Question]:
    for mixture in pairing.layout.mixtures.values():
        if holder := pairing.module(mixture.moe_block):
            yield Question("histogram", holder, {mixture.experts: 0})


def not_asked(pairing: Pairing, questions: list[Question]) -> tuple[set[str], set[str]]:
    """Return the experts that transformers cannot call alone, and the other tensors that no question is about."""
    layout, asked = pairing.layout, {name for question in questions for name in question.about}
    closed = [mixture.experts for mixture in layout.mixtures.values() if not mixture.takes_choice]
    return tensors_of(layout, closed), set(tensors_to_pair(layout)) - asked


def tensors_of(layout: Layout, names: Iterable[str]) -> set[str]:
    """`names` are tensors, or modules of experts."""
    wanted = set(names)
    banks = tuple(f"{mixture.experts}." for mixture in layout.mixtures.values() if mixture.experts in wanted)
    return {name for name in layout.expected if name in wanted or layout.parameters[name].startswith(banks)}


def rotaries(pairing: Pairing) -> dict[str, str]:
    """For each attention block that has one, the engine's rotary embedding."""
    found = {}
    for block in (name for name, kind in pairing.layout.blocks.items() if kind == "attention"):
        module = pairing.module(block)
        if module and getattr(pairing.tree.modules.get(f"{module}.rotary_emb"), "is_rotary", False):
            found[block] = f"{module}.rotary_emb"
    return found


def take_answers(
    audit: Audit,
    questions: list[Question],
    index: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    adapter: int | None,
) -> None:
    """`index` and `tensors` are what one rank wrote."""
    found, rank = audit.internals, index["rank"]
    for question, reply in zip(questions, index["replies"], strict=True):
        name = next(iter(question.about))
        if "failed" in reply:
            audit.failures.append(f"the probe of {name} failed with {reply['failed']}")
        if "not_applicable" in reply and question.kind != "histogram":
            audit.unreadable.update(question.about)
        for answer in reply.get("answers", ()):
            if question.kind == "histogram":
                found.histograms.append(ExpertValues(name, tensors[answer["counts"]]))
            elif question.kind == "experts":
                found.experts.append(ExpertProbe(name, tensors[answer["rows"]], tensors[answer["response"]]))
            elif question.kind != "rotary":
                probe, columns = tensors.get(answer.get("probe")), answer.get("columns")
                values = exceptions.as_in_files(name, question.details.get("leaf"), tensors[answer["response"]])
                how: dict[str, Any] = {"probe": probe, "adapter": adapter, "exact": question.exact}
                found.weights.extend(
                    WeightProbe(tensor, rank, response, rows, columns and tuple(columns), **how)
                    for tensor, rows, response in _by_tensor(question.about, answer["first_row"], values)
                )
            elif rank == 0:
                before = tensors[answer["before"]].flatten(0, -2)
                positions = tensors["positions"].repeat_interleave(len(before) // len(tensors["positions"]))
                found.rotary.append(RotaryProbe(name, positions, before, tensors[answer["after"]].view(before.shape)))


def marks_of(found: Internals) -> dict[str, bytes]:
    """Equal for a tensor that answers alike on every rank. A layer's experts count as one."""
    marks: dict[str, bytes] = defaultdict(bytes)
    for probe in found.weights:
        marks[probe.tensor] += probe.response.numpy().tobytes()
    for experts in found.experts:
        marks[experts.module] += experts.response.numpy().tobytes()
    return dict(marks)


def _by_tensor(
    sizes: dict[str, int], first: int, response: torch.Tensor
) -> Iterator[tuple[str, tuple[int, int], torch.Tensor]]:
    """Joined tensors lie end to end."""
    offset, end = 0, first + response.shape[-1]
    for name, size in sizes.items():
        start, stop = max(first, offset), min(end, offset + size)
        if start < stop:
            yield name, (start - offset, stop - offset), response[..., start - first : stop - first]
        offset += size
