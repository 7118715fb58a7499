"""What Hypothesis draws for a server's API: arguments of calls, splits of a stream, ranges and parameters."""

from hypothesis import strategies as st

from llm_parity.records.api import ApiRequest, Feature, Message
from llm_parity.workloads.api import sampling, streaming, structured, tools
from llm_parity.workloads.api.material import ApiMaterial

_AT_ONCE = 3
_FRAGMENTS = (*" \n\t\"'\\{}[],:<>=&0-", "1.5", "true", "null", "tide", "é", "東京", "👩‍🚀")
_TEXTS = st.lists(st.sampled_from(_FRAGMENTS) | st.characters(categories=("L", "N", "P", "S")), max_size=6).map("".join)
_INTEGERS = st.integers(-(10**6), 10**6)
_NUMBERS = _INTEGERS.map(lambda number: number / 8)
_KEYS = st.sampled_from(("a", "b", "name"))
_VALUES = st.recursive(
    st.none() | st.booleans() | _INTEGERS | _TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=3,
)
_ARGUMENTS = st.fixed_dictionaries(
    {"text": _TEXTS},
    optional={
        "count": _INTEGERS,
        "share": _NUMBERS,
        "flag": st.booleans(),
        "items": st.lists(_VALUES, max_size=2),
        "extra": st.dictionaries(_KEYS, _VALUES, max_size=2),
    },
)
_INTERVALS = st.tuples(st.just(1), st.integers(2, 9))
_PARAMETERS = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.sampled_from((0, 0.3, 0.7, 1.4)),
        "top_k": st.integers(1, 50),
        "top_p": st.sampled_from((0.1, 0.5, 0.9)),
        "min_p": st.sampled_from((0.02, 0.2, 1)),
        "repetition_penalty": st.sampled_from((0.8, 1.1, 2)),
        "presence_penalty": st.sampled_from((-2, 0.5, 2)),
        "frequency_penalty": st.sampled_from((-1, 0.5, 2)),
    },
)


def api_requests(material: ApiMaterial, feature: Feature) -> st.SearchStrategy[tuple[ApiRequest, ...]]:
    @st.composite
    def tool_calls(draw: st.DrawFn) -> ApiRequest:
        calls = tuple(tools.call(**arguments) for arguments in draw(st.lists(_ARGUMENTS, min_size=1, max_size=2)))
        return tools.request(material, "drawn arguments", Message(calls=calls), draw(_INTERVALS))

    @st.composite
    def stream(draw: st.DrawFn) -> ApiRequest:
        text = f"A{draw(_TEXTS)} b{draw(_TEXTS)}"
        start = draw(st.integers(1, len(text) - 1))
        stop = text[start : start + draw(st.integers(1, 5))] + draw(st.sampled_from(("", "#")))
        stops = (stop,) if draw(st.booleans()) else ()
        is_chat = material.tokenizer.has_chat_template and draw(st.booleans())
        return streaming.request(material, "a drawn text", text, stops, draw(_INTERVALS), is_chat)

    def with_parameters(settings: dict[str, float]) -> ApiRequest:
        return material.request("sampling", "drawn parameters", sampling.leaving_out("") | settings)

    strategies = {
        "tools": tool_calls(),
        "streaming": stream(),
        "structured": st.builds(
            structured.of_a_range, st.just(material), _INTEGERS, st.integers(0, 120), st.integers(-1, 121)
        ),
        "sampling": _PARAMETERS.map(with_parameters),
    }
    drawn = st.lists(strategies[feature].filter(lambda request: not request.left_out), min_size=1, max_size=_AT_ONCE)
    return drawn.map(tuple)
