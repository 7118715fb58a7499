"""`make bench`, or `make bench ARGS="accuracy cost"` for some parts. Each part rewrites its tables in the docs."""

import importlib
import re
import sys
from pathlib import Path

from llm_parity.errors import choose

PARTS = (
    "blind_bugs",
    "real_faults",
    "standard",
    "standard_cost",
    "compiled",
    "api",
    "images_and_pooling",
    "releases",
    "accuracy",
    "breadth",
    "architectures",
    "other_engines",
    "cost",
    "bisecting",
    "large_models",
    "live",
    "quantised",
    "reports",
    "gpu",
)
DOCS = Path(__file__).parents[1] / "docs"


def main(names: list[str]) -> None:
    for part in [choose("part", name, PARTS) for name in names] or PARTS:
        tables: dict[str, str] = importlib.import_module(f"benchmarks.{part}").run()
        for name, table in tables.items():
            print(f"\n{table}")
            marked = f"<!-- {name} -->\n{table}\n<!-- /{name} -->".replace("\\", r"\\")
            for page in DOCS.glob("*.md"):
                page.write_text(re.sub(f"<!-- {name} -->.*<!-- /{name} -->", marked, page.read_text(), flags=re.S))


if __name__ == "__main__":
    main(sys.argv[1:])
