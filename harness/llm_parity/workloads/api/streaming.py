"""Replies that are hard to stream. Each is asked for whole too."""

import contextlib

from llm_parity.records.api import ApiRequest, Message, UnwritableError
from llm_parity.workloads.api.material import ApiMaterial, asking, streamed

_TEXTS = {
    "characters split between tokens": ("東京 👩‍🚀 naïve 𝄞 한국어 end", ()),
    "a stop string across tokens": ("The ferry leaves at six, and is back at nine.", ("x, and i",)),
    "the start of a stop string": ("The ferry is late, and the ferry is", ("ferry is early",)),
    "a stop string with split characters": ("Go to 東京 👩‍🚀 at once.", ("京 👩",)),
    "two stop strings": ("One, two, three, four, five.", ("four", "o, th")),
    "whitespace": ("a  b\n\n\tc , d .\n ", ()),
}
_IN_STANDARD = 2
_SPARE_TOKENS = 4


def requests(material: ApiMaterial, is_brief: bool) -> list[ApiRequest]:
    intervals: tuple[int, ...] = (1, 3) if material.can_force else (1,)
    intervals += (2, 7) if material.can_force and not is_brief else ()
    texts = list(_TEXTS.items())[: _IN_STANDARD if is_brief else None]
    built = [request(material, label, text, stops, intervals) for label, (text, stops) in texts]
    if material.tokenizer.has_chat_template:
        built += [
            request(material, f"{label}, in a chat", text, stops, intervals, is_chat=True)
            for label, (text, stops) in texts[: 1 if is_brief else None]
        ]
    if not is_brief:
        cut = built[0]
        built.append(cut.but(label="cut by max_tokens", body=cut.body | {"max_tokens": 5}))
    return built


def request(
    material: ApiMaterial,
    label: str,
    text: str,
    stops: tuple[str, ...],
    intervals: tuple[int, ...],
    is_chat: bool = False,
) -> ApiRequest:
    """The prompt leads a model that cannot be forced to write the text by itself."""
    body = asking(f"Repeat this exactly: {text}") if is_chat else {"prompt": f"{text}\n" * 3}
    forced: list[tuple[int, ...]] = []
    with contextlib.suppress(UnwritableError):
        tokenizer = material.tokenizer
        forced = [tuple(tokenizer.written(body, Message(text)) if is_chat else tokenizer.ended(text))]
    steps = max(map(len, forced), default=material.max_tokens) + _SPARE_TOKENS
    body |= {"temperature": 0, "max_tokens": steps} | ({"stop": list(stops)} if stops else {})
    return material.request(
        "streaming",
        label,
        body,
        forced=tuple(forced),
        variants=({}, *map(streamed, intervals)),
        alone=not material.can_force,
    )
