"""What the default scenario costs beside `plain`, and how the harness's cost grows with a prompt's length."""

import json
from pathlib import Path
from statistics import median

from benchmarks.measuring import PARITY, ROUNDS, Cost, hardware, measure, spread, table
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.sources import Sources
from llm_parity.reference.case_files import reference_tokenizer
from llm_parity.system import cache
from llm_parity.workloads.passages import prose
from suites.variants import SMOL, built, rewrite, shallow

_SHORT, _LONG = 3277, 32768


def _check(folder: Path, *options: str) -> float:
    return measure([*PARITY, "check", SMOL, *options, "--out", folder / "run"]).seconds


def _judging(folder: Path, model: Path, length: int) -> Cost:
    """The engine's own time grows with the square of the length, so it records first, and is not counted."""
    tokenizer = reference_tokenizer(Sources(find(str(model)), (), False, None, None), False)
    prompts, capture = folder / f"{length}.jsonl", folder / f"capture-{length}"
    prompts.write_text(json.dumps({"token_ids": tokenizer.encode(prose(length))[:length]}))
    measure([*PARITY, "record", model, "--scenario", "plain", "--prompts", prompts, "--out", capture])
    return measure([*PARITY, "judge", capture, "--out", folder / "run"])


def run() -> dict[str, str]:
    settings = {"max_position_embeddings": 2 * _LONG}
    model = built("long-context", lambda folder: rewrite(shallow(), folder, config=settings), shallow(), settings)
    with cache.scratch() as folder:
        pairs = [(_check(folder, "--scenario", "plain"), _check(folder)) for _ in range(ROUNDS)]
        short, long = (_judging(folder, model, length) for length in (_SHORT, _LONG))
    ratios = [standard / plain for plain, standard in pairs]
    seconds = " against ".join(f"{median(side):.0f} s" for side in reversed(list(zip(*pairs, strict=True))))
    slower, larger = long.seconds / short.seconds, long.own_gigabytes / short.own_gigabytes
    lengths = f"{_LONG:,} tokens against {_SHORT:,}"
    rows = [
        ["`standard` against `plain`", f"{spread(ratios, 2)}: {seconds}"],
        [f"{lengths}: time", f"{slower:.2f}: {long.seconds:.0f} s against {short.seconds:.0f} s"],
        [f"{lengths}: memory", f"{larger:.2f}: {long.own_gigabytes:.1f} GB against {short.own_gigabytes:.1f} GB"],
    ]
    return {"standard-cost": table(["", "Measured"], rows, hardware())}
