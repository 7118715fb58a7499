"""Images: each step from an image's bytes to the language model's input."""

from collections.abc import Iterator

from llm_parity.checks.limits import PIXEL_LEVELS, TIMES_NEARER, Limits, is_within
from llm_parity.checks.result import CheckResult
from llm_parity.checks.stages import check_stages
from llm_parity.checks.text import Tokenizer
from llm_parity.measure.images import ImageMeasurements, WrongPositions
from llm_parity.measure.pixels import PixelError
from llm_parity.records.coverage import Gap, Plan
from llm_parity.records.finding import Finding, error, first_of_each_code, info
from llm_parity.records.images import IMAGES, PROCESSOR
from llm_parity.records.measurements import Block
from llm_parity.records.symptoms import symptom_of
from llm_parity.records.workload import shared_length

_AXES = ("time", "height", "width")
_SHOWN_TOKENS = 6
_TOWER_OF_BASE = (
    "The engine ignores what the adapter does to the vision tower: its tower is the base model's. Start vLLM with "
    "enable_tower_connector_lora=true (--enable-tower-connector-lora), or merge the adapter."
)


def check_images(
    measured: ImageMeasurements, plan: Plan, tokenizer: Tokenizer, limits: Limits
) -> tuple[CheckResult, list[Gap]]:
    before = [*_placeholders(measured, tokenizer), *_pixels(measured.pixels)]
    after = [(_positions(wrong), wrong.request) for wrong in measured.positions]
    tower = check_stages(IMAGES, measured.blocks, limits) if measured.blocks else CheckResult(IMAGES)
    if tower.state == "failed" and _is_right(measured.blocks_of_base, limits):
        ignored = error(IMAGES, "adapter-ignored", _TOWER_OF_BASE)
        before.append((ignored.but(is_cause=True, switch="enable_tower_connector_lora"), min(tower.requests)))
    findings = [
        *first_of_each_code(finding for finding, _ in before),
        *tower.findings,
        *first_of_each_code(finding for finding, _ in after),
        info(IMAGES, "images-compared", _what_was_compared(measured)),
    ]
    symptoms = [symptom_of(finding, [request]).but(module=finding.where) for finding, request in (*before, *after)]
    metrics = {f"tower_{name}": value for name, value in tower.metrics.items()}
    metrics |= {"pixel_levels": max(pixels.levels for pixels in measured.pixels)} if measured.pixels else {}
    problem = measured.problem if plan.tower is not None else None
    if any(served is None for _, served in measured.prompts.values()):
        problem = "the engine did not say which tokens it made of a prompt with images"
    gaps = [Gap(check=IMAGES, reason=problem, way_out="The engine's log has more.")] if problem else []
    return CheckResult(IMAGES, findings, metrics, symptoms=[*symptoms, *tower.symptoms]), gaps


def _is_right(blocks: list[Block], limits: Limits) -> bool:
    return bool(blocks) and check_stages(IMAGES, blocks, limits).state == "passed"


def _what_was_compared(measured: ImageMeasurements) -> str:
    stages = len({block.step or block.name for block in measured.blocks})
    text = f"The placeholders of {len(measured.prompts)} prompts were compared"
    if not measured.pixels and not stages:
        return f"{text}. Their pixels and the tower were judged by what follows them."
    return f"{text}, the pixels of {len(measured.pixels)} images, and {stages} modules of the tower and the projector."


def _placeholders(measured: ImageMeasurements, tokenizer: Tokenizer) -> Iterator[tuple[Finding, int]]:
    for request in measured.with_other_tokens:
        wanted, served = measured.prompts[request]
        if served is None:
            continue
        counts = [list(ids).count(measured.placeholder or -1) for ids in (served, wanted)]
        if counts[0] != counts[1]:
            text = (
                f"The engine gives the images of request {request} {counts[0]:,} tokens, and transformers' processor "
                f"{counts[1]:,}. So it resizes or tiles them otherwise. Compare its mm_processor_kwargs with the "
                "processor's files."
            )
        else:
            at = shared_length(served, wanted)
            shown = [tokenizer.decode(list(ids[at : at + _SHOWN_TOKENS])) for ids in (served, wanted)]
            text = (
                f"The engine writes the prompt of request {request} otherwise than transformers' processor: from token "
                f"{at} it has {shown[0]!r}, and the processor {shown[1]!r}."
            )
        yield error(IMAGES, "image-placeholders", text, PROCESSOR).but(is_cause=True), request


def _pixels(errors: list[PixelError]) -> Iterator[tuple[Finding, int]]:
    for pixels in (pixels for pixels in errors if not is_within(pixels.levels, PIXEL_LEVELS)):
        text = (
            f"The pixels that the engine's processor makes of image {pixels.image} in request {pixels.request} differ "
            f"from transformers' by {pixels.levels:.1f} of 256 levels (limit {PIXEL_LEVELS})."
        )
        claim = min(pixels.otherwise, key=pixels.otherwise.__getitem__, default=None)
        if claim and is_within(pixels.otherwise[claim], min(PIXEL_LEVELS, pixels.levels / TIMES_NEARER)):
            text = f"The engine {claim}. {text}"
        yield error(IMAGES, "image-pixels", text, PROCESSOR).but(is_cause=True), pixels.request


def _positions(wrong: WrongPositions) -> Finding:
    text = f"From token {wrong.first} of request {wrong.request}, the engine gives other positions than transformers."
    if wrong.lacks_axes:
        text = (
            "The model has M-RoPE, and the engine gives each token one position. vLLM does that where config.json has "
            f"no mrope_section: put it into rope_parameters. {text}"
        )
    if wrong.axes and len(wrong.axes) == len(_AXES):
        order = ", ".join(_AXES[axis] for axis in wrong.axes)
        text = f"The engine has M-RoPE's axes in the order {order}, and the model wants {', '.join(_AXES)}. {text}"
    return error(IMAGES, "image-positions", text).but(is_cause=True)
