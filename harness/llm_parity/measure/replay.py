"""Block replay. At each tap the engine's rows are scored against the reference's, and then take their place.

So errors do not pile up, and whatever a model does between its blocks is tested by its own forward.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from llm_parity.checkpoints.layout import Layout
from llm_parity.measure import operands
from llm_parity.measure.experts import Routing
from llm_parity.measure.ledger import Ledger
from llm_parity.measure.lens import Lens
from llm_parity.measure.rotary import angles_given
from llm_parity.measure.sensitivity import sensitivity
from llm_parity.measure.streams import layers_that_made, maker_name
from llm_parity.measure.sums import SumsIn16Bits
from llm_parity.records.measurements import Block, BlockKind
from llm_parity.records.trace import OPERANDS, Tap
from llm_parity.reference.models.changed import ChangedPass
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import Pass, current_pass
from llm_parity.reference.models.taps import watching
from llm_parity.reference.models.wrapping import wrapped


@dataclass
class _Trail:
    """What a pass has met since the stream was last tapped."""

    stream: torch.Tensor | None = None
    output_size: torch.Tensor | None = None
    unpaired: list[str] = field(default_factory=list)
    least_floor: np.ndarray | None = None


class Replay:
    feeds = True

    def __init__(
        self, layout: Layout, taps: list[Tap], ledger: Ledger, forms: operands.Forms, lens: Lens | None = None
    ) -> None:
        self._layout, self._taps, self._ledger, self._lens = layout, set(taps), ledger, lens
        self._makers, self._routers = (
            layers_that_made(layout, taps),
            {mixture.router for mixture in layout.mixtures.values()},
        )
        self._trails: dict[Pass, _Trail] = defaultdict(_Trail)
        self._forms = forms
        self.routing = Routing(ledger, self._taps)
        self.unpaired: dict[str, None] = {}
        self.has_angles = False

    @contextlib.contextmanager
    def watch(self, side: LayerwiseModel) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.routing.watch(side))
            if self._ledger.sums_in_16_bits:
                stack.enter_context(SumsIn16Bits(self._ledger.batch).watch(side))
            for name, kind in self._layout.blocks.items():
                if kind == "attention":
                    stack.enter_context(wrapped(side.module(name), self._note_angles))
                if kind == "mixer" and not side.is_same_dtype:
                    stack.enter_context(wrapped(side.module(name), self._note_sensitivity))
                if Tap(name) not in self._taps and name not in self._routers:
                    stack.enter_context(wrapped(side.module(name), partial(self._note_unpaired, name)))
            stack.enter_context(
                watching(side, [tap for tap in self._taps if tap.module not in self._routers], self._see)
            )
            yield

    def _see(self, forward_pass: Pass, tap: Tap, reference_rows: torch.Tensor) -> torch.Tensor | None:
        if not forward_pass.is_fed:
            if self._lens:
                self._lens.see(forward_pass, tap, reference_rows)
            return None
        if tap.part in OPERANDS:
            return self._operand(forward_pass, tap, reference_rows)
        recorded = self._ledger.recorded(forward_pass, tap)
        if recorded[0].shape != reference_rows.shape:
            return None
        self._ledger.reached.add(tap)
        if not (held := self._ledger.held(forward_pass, tap)).all():
            is_held = torch.as_tensor(held, device=reference_rows.device)[:, None]
            recorded = [rows.where(is_held, reference_rows.to(rows)) for rows in recorded]
        if tap.part == "stream":
            self._stream(forward_pass, tap, recorded, reference_rows)
        elif tap.part == "input" or self._layout.block_of(tap.module) != tap.module:
            self._step(forward_pass, tap, recorded, reference_rows)
        else:
            self._output(forward_pass, tap, recorded, reference_rows)
        return recorded[0]

    def _note_unpaired(self, name: str, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        self._trails[current_pass()].unpaired.append(name)
        if self._layout.blocks[name] in ("attention", "mlp", "mixer"):
            self.unpaired[name] = None
        return forward(*args, **options)

    def _note_sensitivity(self, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        forward_pass, output = current_pass(), forward(*args, **options)
        if forward_pass.is_fed and not isinstance(forward_pass, ChangedPass):
            self._trails[forward_pass].least_floor = sensitivity(forward_pass, forward, args, options, output)
        return output

    def _output(self, forward_pass: Pass, tap: Tap, recorded: list[torch.Tensor], reference_rows: torch.Tensor) -> None:
        trail, layer = self._trails[forward_pass], self._layout.layer_of(tap.module)
        name = tap.module
        kind: BlockKind = self._layout.blocks.get(name, "norm")
        trail.unpaired = [block for block in trail.unpaired if self._layout.blocks[block] != "norm"]
        if trail.unpaired and kind == "norm" and layer is not None:
            name, kind = self._layout.layer(layer), "layer"
        self._ledger.score(
            forward_pass,
            name,
            self._layout.depth if layer is None else layer,
            kind,
            recorded,
            reference_rows,
            trail.least_floor,
            spans=tuple(trail.unpaired) if kind == "layer" else (),
            held=self._ledger.held(forward_pass, tap),
        )
        terms = self._ledger.size_of_terms(forward_pass, tap)
        trail.output_size = recorded[0].abs() if terms is None else terms.maximum(recorded[0].abs())
        trail.least_floor = None

    def _step(self, forward_pass: Pass, tap: Tap, recorded: list[torch.Tensor], reference_rows: torch.Tensor) -> None:
        """Score one projection.

        A quantised projection is judged by itself, since the rounding of its input would drown any other error.
        """
        block, layer = self._layout.block_of(tap.module), self._layout.layer_of(tap.module) or 0
        kind: BlockKind = "projection" if tap.part == "output" else self._layout.blocks.get(block, "layer")
        self._ledger.score(forward_pass, block, layer, kind, recorded, reference_rows, step=tap.module)

    def _stream(self, forward_pass: Pass, tap: Tap, recorded: list[torch.Tensor], reference_rows: torch.Tensor) -> None:
        trail, layer = self._trails[forward_pass], self._makers[tap]
        name, held = maker_name(self._layout, layer), self._ledger.held(forward_pass, tap)
        score = partial(self._ledger.score, forward_pass, name, layer, held=held)
        if trail.stream is None:
            score("embedding", recorded, reference_rows)
        elif trail.unpaired:
            # What the layer added, since the stream itself would hide its error.
            before = trail.stream.to(torch.promote_types(reference_rows.dtype, torch.float32))
            score("layer", [rows - before for rows in recorded], reference_rows - before, spans=tuple(trail.unpaired))
        elif forward_pass.side.is_same_dtype:
            score("sum", recorded, reference_rows)
        else:
            # Element by element, since a few huge elements would hide any error in the rest.
            added = (reference_rows - trail.stream).abs()
            added = added if trail.output_size is None else added.maximum(trail.output_size)
            score(
                "sum", recorded, reference_rows, scale=trail.stream.abs() + added + torch.finfo(recorded[0].dtype).tiny
            )
        self._trails[forward_pass] = _Trail(recorded[0])

    def _operand(self, forward_pass: Pass, operand: Tap, reference_rows: torch.Tensor) -> torch.Tensor | None:
        """Judge the engine's queries, keys or values, then gives them to the kernel.

        The softmax magnifies their rounding, and every row attends to the same few keys. So taken as one step, a block
        would have a large error that does not average out.
        """
        if (tap := operands.tap_for(operand, self._taps)) is None:
            return None
        self._ledger.reached.add(tap)
        if (pair := operands.comparable(tap, self._ledger.recorded(forward_pass, tap), reference_rows)) is None:
            return None
        if operand not in self._forms:
            first = self._ledger.batch.rows.position[forward_pass.padded.rows] == 0
            fitting = operands.fitting_form(pair[0][first], pair[1][first], forward_pass.side.config)
            self._forms[operand] = fitting or self._forms.if_unrelated
        form, layer = self._forms[operand], self._layout.layer_of(tap.module)
        engine = (form or operands.AS_IT_IS).apply(pair[0])
        assert layer is not None and operand.part in OPERANDS
        self._ledger.score(
            forward_pass,
            tap.module,
            layer,
            operand.part,
            [engine.flatten(1)],
            pair[1].flatten(1),
            is_unrelated=form is None,
        )
        return operands.in_place_of(reference_rows, engine) if form else None

    def _note_angles(self, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        self.has_angles = self.has_angles or angles_given(args, options) is not None
        return forward(*args, **options)

    @property
    def blocks(self) -> list[Block]:
        return self._ledger.blocks

    @property
    def unreached(self) -> list[str]:
        return sorted(tap.key for tap in self._taps - self._ledger.reached)
