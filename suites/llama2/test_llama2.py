"""Llama 2 on an engine. It needs a GPU and access to the weights; with no GPU, SmolLM2 stands in."""

import pytest

from suites.variants import INSTRUCT, SMOL

BASE, CHAT, LARGE = (f"meta-llama/Llama-2-{size}-hf" for size in ("7b", "7b-chat", "13b"))
SHORT_PROMPTS = ["Bread rises in a warm kitchen because", "def median(values):", "17 + 26 =", "Река течёт на север, и"]
SMALL = {"model": SMOL, "max_tokens": 8, "prompts": SHORT_PROMPTS}
SMALL_CHAT = {**SMALL, "model": INSTRUCT}
PATHS = ["long", "stop", "batch", "prefix-cache", "chunked-prefill", "mixed-adapters", "sampled", "compiled"]


@pytest.mark.parity([BASE, LARGE], format="all", stand_in=SMALL)
def test_format(parity):
    parity.check()


@pytest.mark.parity(BASE, dtype=["bfloat16", "float16", "float32"], stand_in=SMALL)
def test_dtype(parity):
    parity.check()


@pytest.mark.parity(BASE, scenario=PATHS, stand_in=SMALL)
def test_scenario(parity):
    parity.check()


@pytest.mark.quick
@pytest.mark.parity(CHAT, scenario=["chat", "stop"], stand_in=SMALL_CHAT)
def test_chat(parity):
    parity.check()


@pytest.mark.parity(CHAT, format=["as-is", "bnb-nf4"], stand_in=SMALL_CHAT)
def test_chat_format(parity):
    parity.check()


# SmolLM2 has nine heads, which split over three ranks only.
@pytest.mark.parity([BASE, LARGE], tensor_parallel=[2, 4], stand_in={**SMALL, "tensor_parallel": 3})
def test_tensor_parallel(parity):
    parity.check()
