"""The reference attends to the engine's keys and values, and keeps its own stream.

So each row's error is its own, and a layer shows in what the next one caches, or in the final hidden state. Beside its
stream the FP32 reference carries others: with one block a little larger, or with other experts.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from llm_parity.checkpoints.layout import Layout
from llm_parity.checkpoints.schemes.activations import rounded_rows
from llm_parity.measure import operands
from llm_parity.measure.cached.scoring import Rows, first_of_each_token, gain_share, gains
from llm_parity.measure.cached.ties import Ties
from llm_parity.measure.ledger import Ledger, unit_of
from llm_parity.records.measurements import BlockKind
from llm_parity.records.trace import Operand, Tap
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.passes import PaddedBatch, Pass, current_pass
from llm_parity.reference.models.taps import watching_operands
from llm_parity.reference.models.wrapping import first_tensor, with_first_tensor, wrapped

_NUDGE = 2**-6
_UNFOLLOWED = 2.0
Run = Callable[[torch.Tensor], Any]


class _SeenError(Exception):
    """Ends a layer early, with the rows at the look into it."""


@dataclass
class _Trail:
    """What is known of a padded batch since the last look into its stream."""

    prior: np.ndarray
    """Each row's score at that look."""
    larger: dict[str, torch.Tensor] = field(default_factory=dict)
    """The stream with one block larger."""
    rerouted: list[torch.Tensor] = field(default_factory=list)
    first_layer: int = 0


@dataclass
class _Look:
    """One look into a padded batch's stream, while the passes go through it."""

    trail: _Trail
    effects: dict[str, torch.Tensor]
    is_tied: np.ndarray
    correction: torch.Tensor | None
    """What the engine's choice of experts adds to the stream."""
    fp32: dict[str, torch.Tensor] = field(default_factory=dict)
    compared: dict[str, Rows] = field(default_factory=dict)


class CacheReplay:
    feeds = True

    def __init__(self, layout: Layout, taps: list[Tap], ledger: Ledger, forms: operands.Forms) -> None:
        self._layout, self._taps, self._ledger, self._forms = layout, set(taps), ledger, forms
        self._looks_at = {
            layout.depth if tap.module == layout.final_norm else layout.layer_of(tap.module): tap
            for tap in taps
            if tap.part not in ("keys", "shared-keys")
        }
        """The tap that shows the stream as a layer gets it. The final norm counts as a layer after the last."""
        self._ties, self._looks = Ties(), dict[PaddedBatch, _Look]()
        self._trails: dict[PaddedBatch, _Trail] = {}
        self._peeks_at: Tap | None = None
        self._is_trying = False
        self._is_first_of_token = first_of_each_token(ledger.batch)
        self._is_unfollowed = np.zeros(len(self._is_first_of_token), bool)
        """At a tie, the engine took experts that none of the tried choices fits."""

    @property
    def unreached(self) -> list[str]:
        return sorted(tap.key for tap in self._taps - self._ledger.reached)

    @contextlib.contextmanager
    def watch(self, side: LayerwiseModel) -> Iterator[None]:
        layout = self._layout
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._ties.watch(side))
            for tap in self._taps:
                if tap.part in ("keys", "shared-keys"):
                    stack.enter_context(watching_operands(side, tap.module, self._operand))
                elif tap.part != "values":
                    around = self._latent if tap.part == "input" else self._final
                    stack.enter_context(wrapped(side.module(tap.module), partial(around, tap)))
            stages = {layer: layout.layer(layer) for layer in range(layout.depth)}
            if final := self._looks_at.get(layout.depth):
                stages[layout.depth] = final.module
            for layer, name in stages.items():
                stack.enter_context(wrapped(side.module(name), partial(self._layer, layer)))
            yield

    def _layer(self, layer: int, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        forward_pass = current_pass()
        padded, stream = forward_pass.padded, args[0] if args else options["hidden_states"]
        leads = forward_pass.is_fed and not forward_pass.side.is_same_dtype

        def run(rows: torch.Tensor) -> Any:
            rows = rows.clone()
            return forward(rows, *args[1:], **options) if args else forward(**options | {"hidden_states": rows})

        if layer == self._layout.depth:  # As before each layer, every pass must be done with the one before.
            forward_pass.parent.switch(layer - 1)
        if leads:
            self._trails.setdefault(padded, _Trail(np.ones(len(padded.rows))))
            self._ties.begin_layer(padded)
            if layer in self._looks_at:
                self._looks[padded] = self._begin_look(forward_pass, layer, run, stream)
        if layer in self._looks_at and (correction := self._looks[padded].correction) is not None:
            stream = (stream + correction).to(stream.dtype)
        output = run(stream)
        if leads and layer < self._layout.depth:
            self._try_others(forward_pass, layer, run, stream)
        elif forward_pass.is_fed and forward_pass.side.is_same_dtype and layer in self._looks_at:
            self._score(forward_pass, layer, self._looks[padded])
        return output

    def _try_others(self, fp32: Pass, layer: int, run: Run, stream: torch.Tensor) -> None:
        def larger(forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
            output = forward(*args, **options)
            return with_first_tensor(output, first_tensor(output) * (1 + _NUDGE))

        trail, self._is_trying = self._trails[fp32.padded], True
        trail.larger = {block: first_tensor(run(other)) for block, other in trail.larger.items()}
        trail.rerouted = [first_tensor(run(other)) for other in trail.rerouted]
        for block in (block for block in self._layout.main_blocks if self._layout.layer_of(block) == layer):
            with wrapped(fp32.side.module(block), larger):
                trail.larger[block] = first_tensor(run(stream))
        trail.rerouted += [first_tensor(run(stream)) for _ in self._ties.other_choices(fp32.padded)]
        self._is_trying = False

    def _begin_look(self, fp32: Pass, layer: int, run: Run, stream: torch.Tensor) -> _Look:
        padded, tap = fp32.padded, self._looks_at[layer]
        trail = self._trails[padded]
        self._trails[padded] = _Trail(trail.prior, first_layer=layer)
        is_tied = self._ties.take_tied_rows(padded, torch.from_numpy(trail.prior).to(stream.device))
        usual, correction = self._peek(tap, run, stream), None
        if usual is None:
            return _Look(trail, {}, is_tied.cpu().numpy(), None)
        effects = {block: (self._peek(tap, run, other) - usual) / _NUDGE for block, other in trail.larger.items()}
        if trail.rerouted and is_tied.any() and (engine := self._engine_rows(fp32, tap, usual)) is not None:
            # Another choice is taken to be the engine's where it halves the error.
            misses = [(engine - usual).flatten(1).norm(dim=1) / 2]
            misses += [(engine - self._peek(tap, run, other)).flatten(1).norm(dim=1) for other in trail.rerouted]
            best = torch.stack(misses).nan_to_num(torch.inf).argmin(0) * is_tied
            changes = torch.stack([padded.take(other - stream) for other in (stream, *trail.rerouted)])
            correction = padded.put(torch.zeros_like(stream), changes[best, torch.arange(len(best))])
        return _Look(trail, effects, is_tied.cpu().numpy(), correction)

    def _peek(self, tap: Tap, run: Run, stream: torch.Tensor) -> Any:
        """Return the rows that the tap would have for this stream, or None if the layer does not come to it."""
        self._peeks_at = tap
        try:
            run(stream)
        except _SeenError as seen:
            return seen.args[0]
        finally:
            self._peeks_at = None
        return None

    def _final(self, tap: Tap, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        output, forward_pass = forward(*args, **options), current_pass()
        padded = forward_pass.padded
        if not padded.holds(output):
            return output
        rows, unfollowed = padded.take(output), self._is_unfollowed[padded.rows]
        engine = self._see(forward_pass, tap, rows)
        if not forward_pass.is_fed and unfollowed.any():  # Of their logits, only the head's part can be judged.
            rows[unfollowed] = self._ledger.recorded(forward_pass, tap)[0][unfollowed].to(rows)
            engine = rows
        return output if engine is None else padded.put(output.clone(), engine)

    def _latent(self, tap: Tap, forward: Callable[..., Any], latent: torch.Tensor) -> Any:
        padded = current_pass().padded
        rows = latent.reshape(*padded.real.shape, -1).clone()
        engine = self._see(current_pass(), tap, padded.take(rows))
        return forward(latent if engine is None else padded.put(rows, engine).view(latent.shape))

    def _operand(self, forward_pass: Pass, operand: Tap, rows: torch.Tensor) -> torch.Tensor | None:
        tap = operands.tap_for(operand, self._taps)
        engine = self._see(forward_pass, tap, rows) if tap else None
        return None if engine is None else operands.in_place_of(rows, engine)

    def _see(self, forward_pass: Pass, tap: Tap, rows: torch.Tensor) -> torch.Tensor | None:
        """Keep the reference's rows, and return the engine's to go on with."""
        if tap == self._peeks_at:
            raise _SeenError(rows)
        if not forward_pass.is_fed or self._peeks_at:
            return None
        engine = self._engine_rows(forward_pass, tap, rows)
        if engine is None or self._is_trying:
            return engine
        look = self._looks[forward_pass.padded]
        role: Operand = "keys" if "keys" in tap.part else "values"
        rows = rows[:, :1, -engine.shape[2] :] if tap.part == "shared-keys" else rows
        if not forward_pass.side.is_same_dtype:
            look.fp32[role] = rows.flatten(1)
        elif role in look.fp32:
            rounding = next(
                (how for part, how in forward_pass.side.caches.get(tap.module, {}).items() if part == role), None
            )
            rows = rounded_rows(rounding, rows, 0.0) if rounding else rows
            unit = np.full(len(rows), unit_of(forward_pass, tap.module, role))
            least = self._ledger.least_floor(forward_pass, role, unit)
            assert least is not None
            look.compared[role] = Rows(engine.flatten(1), look.fp32[role], rows.flatten(1), least)
        return engine

    def _engine_rows(self, forward_pass: Pass, tap: Tap, like: torch.Tensor) -> torch.Tensor | None:
        """Return them in the reference's form. None for keys in an unknown form: their fault shows a layer later."""
        shares = self._ledger.recorded(forward_pass, tap)
        if tap.part in ("input", "output"):
            pair = (shares[0], like) if shares[0].shape == like.shape else None
        else:
            pair = operands.comparable(tap, shares, like)
        if pair is None:
            return None
        self._ledger.reached.add(tap)
        if tap not in self._forms:
            first = self._ledger.batch.rows.position[forward_pass.padded.rows] == 0
            is_key, config = "keys" in tap.part, forward_pass.side.config
            self._forms[tap] = (
                operands.fitting_form(pair[0][first], pair[1][first], config) if is_key else operands.AS_IT_IS
            )
        return form.apply(pair[0]) if (form := self._forms[tap]) else None

    def _score(self, same_dtype: Pass, layer: int, look: _Look) -> None:
        layout, trail = self._layout, look.trail
        if (values := look.compared.get("values")) is None:
            return
        keys, block = look.compared.get("keys"), layout.block_of(self._looks_at[layer].module)
        # An error of the stream is in both. One in keys or values alone was made by this layer's attention.
        score = np.minimum(values.score, keys.score) if keys else values.score
        add = partial(self._ledger.add, same_dtype, judged=~look.is_tied, from_cache=True)
        name, made_by = layout.layer(trail.first_layer), trail.first_layer
        stream = score * values.floor, values.floor * trail.prior, np.zeros(len(score))
        unit = unit_of(same_dtype, name, "layer")
        add(name, made_by, "layer" if layer else "embedding", stream, unit, spans=tuple(look.effects))
        effects = [effect.flatten(1) for effect in look.effects.values()]
        is_draw = ~look.is_tied & self._is_first_of_token[same_dtype.padded.rows]
        add_gain = partial(add, judged=is_draw, gain_share=gain_share(values))
        for step, (error, floor, gain) in zip(look.effects, gains(values, effects), strict=True):
            kind, made_by = layout.blocks[step], layout.layer_of(step) or 0
            scores = error, floor * trail.prior, gain
            add_gain(layout.layer(made_by), made_by, kind, scores, unit_of(same_dtype, step, kind), step=step)
        if keys:
            add(block, layer, "keys", keys.beyond(values.score), unit_of(same_dtype, block, "keys"))
        own: BlockKind = "norm" if layer == layout.depth else "values"
        add(block, layer, own, values.beyond(score), unit_of(same_dtype, block, own))
        self._is_unfollowed[same_dtype.padded.rows] |= look.is_tied & (score > _UNFOLLOWED * trail.prior)
        self._trails[same_dtype.padded].prior = np.maximum(np.nan_to_num(score, nan=1), 1)
