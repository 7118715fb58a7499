"""Requests that each set one sampling parameter strongly, and requests that leave parameters to the server."""

from typing import Any

from llm_parity.records.api import NEUTRAL, ApiRequest
from llm_parity.workloads.api.material import ApiMaterial, asking

_STORY = "Once upon a time, in the old town by the sea, there was a"
"""Many words may follow, and the likeliest soon repeat."""
_STEPS, _BRIEF_STEPS = 32, 16
_GREEDY = {"temperature": 0}
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_CUTS = ("top_k", "top_p", "min_p")
_MIXED = {"temperature": 1.3, "top_k": 8, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.3}
_MIXED |= {"presence_penalty": 0.5, "frequency_penalty": 0.5}
_WHEN_SAMPLING = [("temperature", 0.4), ("temperature", 1.5), ("top_k", 3), ("top_p", 0.4), ("min_p", 0.3)]
_WHEN_GREEDY = [("repetition_penalty", 1.8), ("repetition_penalty", 0.6)]
"""Whether the model tends to repeat itself or not, one direction of each penalty changes its text."""
_WHEN_GREEDY += [(name, value) for name in _PENALTIES[1:] for value in (2, -2)]


def leaving_out(name: str) -> dict[str, Any]:
    """Return the body that shows the server's default for one parameter."""
    settings = {other: value for other, value in NEUTRAL.items() if other != name}
    return {"prompt": _STORY, "max_tokens": _STEPS, **settings} | (_GREEDY if name in _PENALTIES else {})


def requests(material: ApiMaterial, is_brief: bool) -> list[ApiRequest]:
    def request(label: str, settings: dict[str, Any], unset: tuple[str, ...] = (), times: int = 1) -> ApiRequest:
        stated = {name: value for name, value in (NEUTRAL | settings).items() if name not in unset}
        body = {"prompt": _STORY, "max_tokens": _BRIEF_STEPS if is_brief else _STEPS, **stated}
        return material.request("sampling", label, body, variants=({},) * times)

    many = 1 if is_brief else 3
    built = [
        request("no parameters", {}, unset=tuple(NEUTRAL)),
        request("no temperature", {}, unset=("temperature",), times=many + 1),
        request("no penalties", _GREEDY, unset=_PENALTIES),
        request("no top_k, top_p or min_p", {"temperature": 1.3}, unset=_CUTS, times=many + 1),
        request("several parameters", _MIXED),
    ]
    if material.tokenizer.has_chat_template:
        chat = asking("Tell me a story.") | {"max_tokens": built[0].body["max_tokens"]}
        built.append(material.request("sampling", "a chat with no parameters", chat))
    built += [request(f"{name} {value}", _GREEDY | {name: value}) for name, value in _WHEN_GREEDY]
    first, *others = (material.tokenizer.encode(word, special=False)[-1] for word in (" tide", ",", " the", " and"))
    built.append(request("logit_bias for a token", _GREEDY | {"logit_bias": {str(first): 100}, "max_tokens": 4}))
    if is_brief:
        return built
    built += [request(f"{name} {value}", {name: value}, times=2) for name, value in _WHEN_SAMPLING]
    built += [
        request("logit_bias against tokens", _GREEDY | {"logit_bias": dict.fromkeys(map(str, others), -4)}),
        request("n 3", {"n": 3, "max_tokens": _BRIEF_STEPS}),
    ]
    for end in material.tokenizer.ends[:1]:
        built.append(request("min_tokens 5", _GREEDY | {"min_tokens": 5, "logit_bias": {str(end): 100}}))
    # vLLM on a CPU dies where it splits a seeded request's prompt, so this one is as short as can be.
    seeded = request("a seed", {"prompt": [first], "seed": 7, "max_tokens": _BRIEF_STEPS}, times=2)
    alone = seeded.but(variants=({}, {}, {"seed": 8}), alone=True)
    return [*built, seeded.but(label="a seed, among other requests"), alone]
