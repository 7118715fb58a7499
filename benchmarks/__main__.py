"""`make bench`, or `make bench ARGS="accuracy cost"` for some parts. Each part rewrites its tables in the docs."""

import importlib
import re
import sys
from pathlib import Path

from llm_parity.errors import choose

PARTS = ("accuracy", "cost", "large_models", "reports")
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def main(names: list[str]) -> None:
    for part in [choose("part", name, PARTS) for name in names] or PARTS:
        tables: dict[str, str] = importlib.import_module(f"benchmarks.{part}").run()
        page = PAGE.read_text()
        for name, table in tables.items():
            print(f"\n{table}")
            marked = f"<!-- {name} -->\n{table}\n<!-- /{name} -->"
            page = re.sub(f"<!-- {name} -->.*<!-- /{name} -->", marked.replace("\\", r"\\"), page, flags=re.S)
        PAGE.write_text(page)


if __name__ == "__main__":
    main(sys.argv[1:])
