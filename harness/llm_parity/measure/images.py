"""All that comes before the language model: placeholders, pixels, the tower, and the positions.

The tower's replay leaves the engine's own image features with the references, and the language model starts from those.
"""

from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from llm_parity.errors import SetupError, describe
from llm_parity.measure.floors import floor_spread
from llm_parity.measure.ledger import joined_blocks
from llm_parity.measure.pixels import PixelError, compare_pixels
from llm_parity.measure.stages import StageReplay
from llm_parity.records.images import TowerTrace
from llm_parity.records.measurements import Block
from llm_parity.records.trace import POSITIONS, Generated, RankTrace
from llm_parity.records.workload import Workload
from llm_parity.reference.images import pixel_key
from llm_parity.reference.models.image_inputs import decoder_arguments
from llm_parity.reference.models.reference import Reference
from llm_parity.reference.models.streamed import StreamedReference

_MOST_OTHERS = 4
_AXES = 3


@dataclass(frozen=True)
class WrongPositions:
    request: int
    first: int
    """The first token that has another."""
    axes: tuple[int, ...] | None
    """The reference's axis for each of the engine's, where that is all that differs."""
    lacks_axes: bool = False
    """The model has M-RoPE, and the engine one position for each token."""


@dataclass
class ImageMeasurements:
    placeholder: int | None
    prompts: dict[int, tuple[tuple[int, ...], list[int] | None]] = field(default_factory=dict)
    """By request: the processor's tokens, and the engine's."""
    pixels: list[PixelError] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    blocks_of_base: list[Block] = field(default_factory=list)
    """The same against the base model's tower, where an adapter changes the tower."""
    positions: list[WrongPositions] = field(default_factory=list)
    problem: str | None = None

    @property
    def with_other_tokens(self) -> list[int]:
        return [request for request, (wanted, served) in self.prompts.items() if list(wanted) != served]


def measure_images(
    reference: Reference, workload: Workload, completions: list[Generated], folder: Path, ranks: list[RankTrace]
) -> ImageMeasurements:
    reference.forget_images()
    measured = ImageMeasurements(_variant(reference, workload, workload.with_images[0]).fp32.processor.placeholder)
    measured.prompts = {
        at: (workload.requests[at].token_ids, completions[at].prompt_ids) for at in workload.with_images
    }
    requests = [at for at in workload.with_images if at not in measured.with_other_tokens]
    pixels: dict[int, torch.Tensor | None] = {}
    if TowerTrace.is_in(folder):
        try:
            trace = TowerTrace(folder)
            pixels = {at: _pixels(reference, workload, trace, at, measured) for at in requests}
            stages, measured.problem = [name for name, file in trace.modules.items() if file["width"]], trace.problem
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SetupError(f"What the probes wrote cannot be read ({describe(error, 200)}). Run it again.") from None
        if any(_has_adapted_tower(_variant(reference, workload, at)) for at in requests):
            of_base = workload.but(requests=tuple(request.but(adapter=None) for request in workload.requests))
            measured.blocks_of_base = _tower_blocks(reference, of_base, trace, stages, pixels)
        measured.blocks = _tower_blocks(reference, workload, trace, stages, pixels)
    for at in requests:
        variant, chat = _variant(reference, workload, at), workload.requests[at].chat
        assert chat is not None
        for side in variant.sides:  # For a request whose images the engine had in a cache, this runs the tower.
            positions = decoder_arguments(side, chat, pixels=pixels.get(at)).get("position_ids")
        if ranks and POSITIONS.key in ranks[0].taps and (wrong := _compare_positions(at, positions, ranks[0])):
            measured.positions.append(wrong)
    return measured


def _has_adapted_tower(variant: StreamedReference) -> bool:
    return any(
        name.endswith(".lora_A") and variant.layout.is_in_tower(name) for name, _ in variant.fp32.model.named_modules()
    )


def _tower_blocks(
    reference: Reference,
    workload: Workload,
    trace: TowerTrace,
    stages: list[str],
    pixels: dict[int, torch.Tensor | None],
) -> list[Block]:
    blocks: list[Block] = []
    while unlike := _replay_tower(reference, workload, trace, stages, pixels, blocks):
        stages = [stage for stage in stages if stage not in unlike]
    spread = floor_spread(reference.spec)
    return [replace(block, floor=block.floor * spread) for block in joined_blocks(blocks)]


def _variant(reference: Reference, workload: Workload, request: int) -> StreamedReference:
    variant = reference.variant(workload.requests[request].adapter)
    if not isinstance(variant, StreamedReference):
        raise SetupError("The reference cannot run this model a layer at a time, which images need. Check text alone.")
    return variant


def _images(workload: Workload, request: int) -> tuple[str, ...]:
    chat = workload.requests[request].chat
    return chat.images if chat else ()


def _pixels(
    reference: Reference, workload: Workload, trace: TowerTrace, request: int, measured: ImageMeasurements
) -> torch.Tensor | None:
    """Compare a request's pixels, and return the engine's where they fit the processor's form."""
    processor, taken = _variant(reference, workload, request).fp32.processor, []
    earlier = [at for at in workload.with_images if at < request][-_MOST_OTHERS:]
    others = {at: _images(workload, at)[0] for at in earlier}
    for number, url in enumerate(_images(workload, request)):
        engine = trace.pixels(request, number)
        if engine is not None and (compared := compare_pixels(processor, url, engine, others)):
            measured.pixels.append(PixelError(request, number, *compared[:2]))
            taken.append(compared[2].flatten())
    chat = workload.requests[request].chat
    assert chat is not None
    inputs = processor.inputs(chat)
    wanted = inputs[pixel_key(inputs)]
    return torch.cat(taken).view(wanted.shape) if sum(map(len, taken)) == wanted.numel() else None


def _replay_tower(
    reference: Reference,
    workload: Workload,
    trace: TowerTrace,
    stages: list[str],
    pixels: dict[int, torch.Tensor | None],
    blocks: list[Block],
) -> set[str]:
    """Replay the requests in the order in which the tower ran their images, into `blocks`.

    Return the stages whose rows turn out to be others than the reference's, in width or in number.
    """
    reference.forget_images()
    blocks.clear()
    images = [(request, number, call) for call, ran in enumerate(trace.calls) for request, number in ran.images]
    ends = [{}, *(call.ends for call in trace.calls)]
    starts: dict[str, int] | None = None
    for request, group in groupby(enumerate(images), lambda item: item[1][0]):
        places, own = zip(*group, strict=True)
        if places[0] == 0 or images[places[0] - 1][2] != own[0][2]:
            starts = ends[own[0][2]]
        is_whole = request in pixels and [image[1] for image in own] == [*range(len(_images(workload, request)))]
        if starts is None or not is_whole:
            starts = None  # Until the next call begins.
            continue
        replay, unlike = _replay_request(reference, workload, request, trace, stages, starts, pixels[request])
        starts = {stage: starts.get(stage, 0) + count for stage, count in replay.row_counts.items() if stage in stages}
        if places[-1] + 1 == len(images) or images[places[-1] + 1][2] != own[-1][2]:
            unlike |= {stage for stage, end in starts.items() if end != ends[own[-1][2] + 1].get(stage, 0)}
        if unlike:
            return unlike
        blocks += replay.blocks
    return set()


def _replay_request(
    reference: Reference,
    workload: Workload,
    request: int,
    trace: TowerTrace,
    stages: list[str],
    starts: dict[str, int],
    pixels: torch.Tensor | None,
) -> tuple[StageReplay, set[str]]:
    chat, unlike = workload.requests[request].chat, set()
    assert chat is not None

    def engine_rows(stage: str, done: int, shape: torch.Size) -> torch.Tensor | None:
        if stage not in stages:
            return None
        if trace.modules[stage]["width"] != shape[1]:
            unlike.add(stage)
        return None if unlike else trace.rows(stage, starts.get(stage, 0) + done, shape[0])

    variant = _variant(reference, workload, request)
    replay = StageReplay(request, variant.layout.stages, engine_rows)
    for side in variant.sides:
        side.image_features.pop(chat.images, None)
        with replay.watch(side):
            decoder_arguments(side, chat, pixels=pixels)
        if unlike:
            break
    return replay, unlike


def _compare_positions(request: int, wanted: torch.Tensor | None, rank: RankTrace) -> WrongPositions | None:
    """Compare the prompt's."""
    rows = np.flatnonzero(rank.rows[:, 0] == request)
    rows = rows[rank.rows[rows, 1] < wanted.shape[-1]] if wanted is not None else rows
    if not len(rows):
        return None
    engine, places = rank.read(POSITIONS.key, rows).long(), torch.as_tensor(rank.rows[rows, 1])
    right = places[:, None] if wanted is None else wanted.reshape(-1, wanted.shape[-1])[-_AXES:].T.cpu()[places]
    if engine.shape[1] not in (1, _AXES) or not (differs := (engine != right).any(1)).any():
        return None
    if engine.shape[1] < right.shape[1]:
        return WrongPositions(request, int(places[differs].min()), None, lacks_axes=True)
    axes = tuple(next((at for at, axis in enumerate(right.T) if axis.equal(own)), -1) for own in engine.T)
    return WrongPositions(request, int(places[differs].min()), None if -1 in axes else axes)
