"""Images as data URLs. Nothing here reads a file or the network."""

import base64
import io
import re
import warnings
from typing import Any

from PIL import Image

from llm_parity.errors import InputError, describe

MOST_BYTES, MOST_PIXELS = 8 * 2**20, 4096**2
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_DATA_URL = re.compile(r"data:[\w/.+-]*;base64,")


def is_data_url(url: str) -> bool:
    return _DATA_URL.match(url) is not None


def opened(url: str) -> Image.Image:
    """Return the image as it is stored. One that is too large is refused by its header."""
    if not is_data_url(url):
        raise InputError("An image is not a data URL in base64.")
    if len(url) > MOST_BYTES * 4 // 3 + 64:
        raise InputError(f"An image is larger than the limit of {MOST_BYTES >> 20} MB. Make it smaller.")
    too_large = InputError(f"An image has more than the limit of {MOST_PIXELS:,} pixels. Make it smaller.")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])), formats=_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise too_large
        image.load()
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        problem = "" if isinstance(error, Image.UnidentifiedImageError) else f" ({describe(error, 100)})"
        raise InputError(f"An image cannot be read{problem}. Use one of: {', '.join(_FORMATS)}.") from None
    return image


def url_of_bytes(data: bytes, kind: str = "png") -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"


def url_of(image: Image.Image, kind: str = "PNG", **options: Any) -> str:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return url_of_bytes(file.getvalue(), kind)


def scaled(url: str, longest_side: int) -> str:
    """Return a smaller copy, with the same mode and EXIF."""
    image = opened(url)
    if max(image.size) <= longest_side:
        return url
    kind, exif = "JPEG" if image.format == "JPEG" else "PNG", image.getexif()
    image.thumbnail((longest_side, longest_side))
    return url_of(image, kind, exif=exif)
