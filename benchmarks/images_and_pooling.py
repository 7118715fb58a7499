"""Healthy runs with images, and of embedders and rerankers."""

import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageFilter

from benchmarks.measuring import hardware, table
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from llm_parity.records.images import image_part
from llm_parity.records.report import CaseResult
from llm_parity.system.pictures import url_of
from llm_parity.workloads.default_prompts import PASSAGE
from suites.architectures.with_images import PROCESSORS, with_images
from suites.variants import E5, EMBEDDER, RERANKER

_WITH_KNOWN_FAULTS = ("gemma3", "paligemma", "llava_onevision")
_DRAWN_RUNS = 4
_SCORES = ("tower_block_score", "pixel_levels", "block_score", "logprob_score", "pooling_score")


def _text(draw: random.Random) -> str:
    start = draw.randrange(len(PASSAGE) - 300)
    return PASSAGE[start : start + draw.randint(4, 300)]


def _drawn_chats(draw: random.Random, folder: Path) -> Path:
    def chat() -> dict[str, Any]:
        size = draw.randint(40, 500), draw.randint(40, 500)
        noise = Image.frombytes("RGB", size, draw.randbytes(3 * size[0] * size[1]))
        url = url_of(noise.filter(ImageFilter.BoxBlur(draw.randrange(3))), draw.choice(("PNG", "JPEG")))
        return {"messages": [{"role": "user", "content": [image_part(url), {"type": "text", "text": _text(draw)}]}]}

    (folder / "chats.json").write_text(json.dumps([chat() for _ in range(draw.randint(1, 3))]))
    return folder / "chats.json"


def _with_images(folder: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    for name in (name for name in PROCESSORS if name not in _WITH_KNOWN_FAULTS):
        draw, usual = random.Random(name), {"scenario": "images", "max_tokens": 8}
        yield with_images(name), usual
        for _ in range(_DRAWN_RUNS):
            yield with_images(name), usual | {"prompts": _drawn_chats(draw, folder), "max_tokens": draw.randint(1, 12)}
        if not name.startswith("qwen3_5"):  # vLLM has its linear attention in bfloat16 only, on a CPU.
            yield with_images(name), usual | {"dtype": draw.choice(("float16", "float32"))}


def _pooling() -> Iterator[tuple[Any, dict[str, Any]]]:
    for model in (EMBEDDER, E5, RERANKER):
        draw = random.Random(model)
        for dtype in ("float16", "bfloat16", "float32"):
            yield model, {"dtype": dtype}
            for _ in range(_DRAWN_RUNS - 1):
                prompts = [_text(draw) for _ in range(draw.randint(2, 6))]
                yield model, {"dtype": dtype, "scenario": "plain", "prompts": prompts}


def _run(session: Session, model: Any, options: dict[str, Any]) -> CaseResult:
    result = run_case(session, plan(model, Options(**options))[0]).result
    print(result.id, result.verdict, result.seconds, result.cause.message[:300] if result.cause else "", flush=True)
    return result


def _row(title: str, results: list[CaseResult]) -> list[object]:
    peaks = (max((r.metrics[name] for r in results if name in r.metrics), default=None) for name in _SCORES)
    alarms = ", ".join(f"`{result.id}`" for result in results if result.verdict != "pass")
    return [title, len(results), alarms or 0, *("" if peak is None else f"{peak:.2f}" for peak in peaks)]


def run() -> dict[str, str]:
    with Session() as session, tempfile.TemporaryDirectory() as folder:
        kinds = {"With images": _with_images(Path(folder)), "Embedders and a reranker": _pooling()}
        rows = [_row(title, [_run(session, *case) for case in cases]) for title, cases in kinds.items()]
    header = ["", "Runs", "Alarms", *(f"Peak `{name}`" for name in _SCORES)]
    return {"images-and-pooling": table(header, rows, hardware())}
