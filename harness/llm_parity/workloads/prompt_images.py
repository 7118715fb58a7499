"""The images of a prompt file: data URLs, or files under its own folder. No URL is fetched."""

import re
from pathlib import Path
from typing import Any

from llm_parity.errors import InputError
from llm_parity.system import pictures

_MOST_BYTES_IN_ALL = 64 * 2**20


def source_in(part: dict[str, Any]) -> Any:
    """Return what a content part names, in OpenAI's forms or in transformers'."""
    source = next(filter(None, map(part.get, ("image_url", "image", "url", "path"))), None)
    return source.get("url") if isinstance(source, dict) else source


class ImageReader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._size = folder.resolve(), 0

    def data_url(self, source: Any, place: str) -> str:
        if not isinstance(source, str):
            raise InputError(f"{place} has an image without a path or a data URL. Give it one.")
        try:
            url = source if source.startswith("data:") else self._read(source)
            kind = pictures.opened(url).format
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        self._size += len(url) * 3 // 4
        if self._size > _MOST_BYTES_IN_ALL:
            raise InputError(
                f"{place}: the images are over the limit of {_MOST_BYTES_IN_ALL >> 20} MB in all. Use fewer."
            )
        return f"data:image/{str(kind).lower()};base64,{url.partition(',')[2]}"

    def _read(self, source: str) -> str:
        if re.match(r"(?i)(?!file:)[a-z][a-z0-9+.-]+://", source):
            raise InputError("An image is a URL, and none is fetched. Save it beside this file, and give its path.")
        try:
            path = (self._folder / source.removeprefix("file://")).resolve()
            if not path.is_relative_to(self._folder):
                raise InputError(f"The image {source!r:.80} lies outside this file's folder. Move it there.")
            if not path.is_file():
                raise InputError(f"The image {source!r:.80} is not a file in {self._folder}. Check its path.")
            with path.open("rb") as file:
                return pictures.url_of_bytes(file.read(pictures.MOST_BYTES + 64))
        except (OSError, ValueError):
            raise InputError(f"The image {source!r:.80} cannot be read. Check its path.") from None
