"""The default images. Hard edges show a resampling filter, and colours show the order of the channels."""

import functools

import numpy as np
from PIL import ExifTags, Image

from llm_parity.system.pictures import url_of

_CELLS = (37, 5)
_TURNED_RIGHT = 6


def _pattern(seed: int, width: int, height: int) -> Image.Image:
    """Return coarse cells of colour, with a band of fine ones."""
    generator, layers = np.random.default_rng(seed), []
    for cell in _CELLS:
        colours = 51 * generator.integers(0, 6, (-(-height // cell), -(-width // cell), 3), dtype=np.uint8)
        layers.append(colours.repeat(cell, 0).repeat(cell, 1)[:height, :width])
    coarse, fine = layers
    band = slice(height // 4, height // 4 + min(height // 2, 60))
    coarse[band] = fine[band]
    return Image.fromarray(coarse)


def _transparent(image: Image.Image) -> Image.Image:
    """vLLM puts an image on white, and transformers drops its alpha. With white beneath, both are right."""
    values = np.array(image.convert("RGBA"))
    values[:, : image.width // 4] = 255, 255, 255, 0
    values[:, image.width // 4 : image.width // 3] = 255, 255, 255, 128
    return Image.fromarray(values)


@functools.cache
def default_images() -> dict[str, str]:
    """Return data URLs by name. Most are narrow, since some processors cut any square into a dozen tiles."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = _TURNED_RIGHT
    return {
        "wide": url_of(_pattern(0, 301, 73)),
        "another": url_of(_pattern(1, 301, 73)),
        "turned": url_of(_pattern(2, 270, 66), "JPEG", exif=exif, quality=90),
        "transparent": url_of(_transparent(_pattern(3, 190, 45))),
        "grey": url_of(_pattern(4, 40, 163).convert("L")),
        "tiled": url_of(_pattern(5, 960, 470)),
    }
