"""The engine's pixels against the processor's, and against what other ways of making them would give."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image, ImageOps

from llm_parity.records.measurements import NOT_FINITE
from llm_parity.reference.images import ReferenceProcessor, decoded, pixel_key
from llm_parity.system.pictures import opened

_RAW = {"do_rescale": False, "do_normalize": False}
_PLAINLY_EQUAL = 0.25


@dataclass(frozen=True)
class PixelError:
    request: int
    image: int
    levels: float
    """The root mean square difference, in the 256 levels of a colour."""
    otherwise: dict[str, float]
    """The same where the reference does as each claim says."""


def compare_pixels(
    processor: ReferenceProcessor, url: str, engine: torch.Tensor, others: dict[int, str]
) -> tuple[float, dict[str, float], torch.Tensor] | None:
    """Return the difference, that for each suspect, and the engine's pixels in the reference's form.

    None where the two have different numbers of values. `others` are other requests' images.
    """
    chat, is_raw = processor.alone(url), engine.dtype == torch.uint8  # Some models normalise on the device.

    def pixels(image: Image.Image, is_raw: bool = is_raw, **settings: Any) -> torch.Tensor:
        inputs = processor.inputs(chat, [image], **settings | (_RAW if is_raw else {}))
        return inputs[pixel_key(inputs)]

    def levels(wanted: torch.Tensor) -> float:
        if wanted.numel() != engine.numel():
            return NOT_FINITE
        difference = engine.flatten().float() - wanted.flatten().to(engine.dtype).float()
        return float(difference.square().mean().sqrt().nan_to_num(NOT_FINITE)) / (1 if is_raw else processor.level)

    wanted = pixels(decoded(url))
    if wanted.numel() != engine.numel():
        return None
    error, taken = levels(wanted), engine.view(wanted.shape).float()
    suspects = _suspects(processor, url, others) if error > _PLAINLY_EQUAL else ()
    otherwise = {claim: levels(pixels(image, **settings)) for claim, image, settings in suspects}
    if is_raw:
        taken = pixels(decoded(url), is_raw=False) + (taken - wanted) * processor.level
    return error, otherwise, taken


def _suspects(
    processor: ReferenceProcessor, url: str, others: dict[int, str]
) -> Iterator[tuple[str, Image.Image, dict[str, Any]]]:
    image, stored = decoded(url), opened(url)
    yield "swaps the red and blue channels", Image.merge("RGB", image.split()[::-1]), {}
    own = getattr(processor.settings, "resample", None)
    stated = f", where the processor has {Image.Resampling(own).name.lower()}" if own is not None else ""
    for name in ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS"):
        if (kind := Image.Resampling[name]) != own:
            yield f"resizes with the {name.lower()} filter{stated}", image, {"resample": kind}
    yield "does not turn an image as its EXIF says", stored.convert("RGB"), {}
    if stored.has_transparency_data:
        for colour in ("white", "black"):
            upright = ImageOps.exif_transpose(stored).convert("RGBA")
            flat = Image.alpha_composite(Image.new("RGBA", upright.size, colour), upright).convert("RGB")
            yield f"puts a transparent image on {colour}, where transformers drops its alpha", flat, {}
    yield "does not normalise the pixels", image, {"do_normalize": False}
    for request, other in others.items():
        yield f"serves the image of request {request} in its place", decoded(other), {}
