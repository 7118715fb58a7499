"""Turns the graphs that ran into a trace, whose rows belong to requests."""

import json
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from llm_parity.engines.llama_cpp.graphs import Graph, values_of
from llm_parity.engines.protocol import TraceRequest


@dataclass(frozen=True)
class RowForm:
    of_logit_rows: set[str]
    """The keys of the taps that have only the rows which get logits."""
    sums_in_16_bits: bool


def owners_of_rows(graphs: list[Graph], prompts: list[list[int]], sequences: list[list[int]]) -> list[list[int]]:
    """Return each row's request, or -1. Its tokens tell it, since requests with equal tokens have equal rows.

    A call begins at position 0, or after the tokens that its slot has cached. Some are tries whose reply was not used.
    """
    calls: list[list[int]] = []
    current: dict[int, int] = {}
    may_be_over: dict[int, int] = {}
    call_of_rows: list[list[int]] = []
    for graph in graphs:
        call_of_rows.append([])
        for row in graph.rows:
            if row.position == 0 or row.slot not in current:
                current[row.slot] = len(calls)
                calls.append([])
            elif may_be_over[row.slot]:
                cached = calls[current[row.slot]][: row.position]
                if _ends_in_a_prompt([*cached, row.token], prompts, sequences):
                    current[row.slot] = len(calls)
                    calls.append(cached)
            may_be_over[row.slot] = row.has_logits
            calls[current[row.slot]][row.position :] = [row.token]  # A rejected draft's row comes again.
            call_of_rows[-1].append(current[row.slot])
    owners: dict[int, int] = {}
    for must_be_whole in (True, False):
        for request, tokens in enumerate(sequences):
            free = (at for at in range(len(calls)) if at not in owners and request not in owners.values())
            fitting = (at for at in free if (calls[at] if must_be_whole else calls[at][: len(tokens)]) == tokens)
            if (call := next(fitting, None)) is not None:
                owners[call] = request
    return [[owners.get(call, -1) for call in of_graph] for of_graph in call_of_rows]


def _ends_in_a_prompt(tokens: list[int], prompts: list[list[int]], sequences: list[list[int]]) -> bool:
    """A decode step wins, since a later turn's prompt holds the reply that an earlier turn decodes."""
    count = len(tokens)
    fitting = [prompt for prompt, sequence in zip(prompts, sequences, strict=True) if sequence[:count] == tokens]
    return bool(fitting) and all(len(prompt) >= count for prompt in fitting)


def write_trace(
    graphs: list[Graph],
    owners: list[list[int]],
    keys: dict[str, int],
    form: RowForm,
    source: Path,
    request: TraceRequest,
) -> None:
    """`keys` has the shim's number for each tap. Its files are in `source`."""
    folder = request.folder / "rank0"
    folder.mkdir(parents=True)
    with_logits = {owner for of_graph in owners for owner in of_graph} - {-1, *request.without_logits}
    recorded = with_logits if request.requests is None else with_logits & {*request.requests}
    rows, logit_rows, logit_steps, steps = list[object](), list[object](), list[int](), list[object]()
    for step, (graph, of_graph) in enumerate(zip(graphs, owners, strict=True)):
        owned = [(owner, row) for owner, row in zip(of_graph, graph.rows, strict=True) if owner >= 0]
        spans = ((owner, [row for _, row in group]) for owner, group in groupby(owned, key=lambda pair: pair[0]))
        steps.append([(owner, span[0].position, len(span)) for owner, span in spans])
        rows += [(owner, row.position, step, row.token) for owner, row in owned if owner in recorded]
        new = [(owner, row.position) for owner, row in owned if row.has_logits and owner in with_logits]
        logit_rows += new
        logit_steps += [step] * len(new)
    taps = {}
    for key, number in keys.items():
        only_logit_rows = key in form.of_logit_rows
        wanted = with_logits if only_logit_rows else recorded
        width = _copy_rows(graphs, owners, wanted, only_logit_rows, number, source, folder)
        if width:
            taps[key] = {"file": f"{number}.bin", "dtype": "float32", "width": width, "of_logit_rows": only_logit_rows}
    index = {"rank": 0, "taps": taps, "rows": rows, "logit_rows": logit_rows, "logit_steps": logit_steps}
    index |= {"steps": steps, "sums_in_16_bits": form.sums_in_16_bits}
    (folder / "index.json").write_text(json.dumps(index | {"problem": None}))


def write_problem(problem: str, request: TraceRequest) -> None:
    (folder := request.folder / "rank0").mkdir(parents=True, exist_ok=True)
    index = {"rank": 0, "taps": {}, "rows": [], "logit_rows": [], "steps": [], "problem": problem}
    (folder / "index.json").write_text(json.dumps(index))


def _copy_rows(
    graphs: list[Graph],
    owners: list[list[int]],
    wanted: set[int],
    only_logit_rows: bool,
    number: int,
    source: Path,
    folder: Path,
) -> int | None:
    """Return the rows' width, or None unless every graph has them."""
    widths = set()
    with (folder / f"{number}.bin").open("wb") as file:
        for graph, of_graph in zip(graphs, owners, strict=True):
            pairs = zip(of_graph, graph.rows, strict=True)
            kept = [owner in wanted for owner, row in pairs if row.has_logits or not only_logit_rows]
            if not any(kept):
                continue
            if (held := graph.tensors.get(number)) is None or not held.values or held.values % len(kept):
                return None
            values = values_of(source, number)[held.start : held.start + held.values]
            values.reshape(len(kept), -1)[kept].tofile(file)
            widths.add(held.values // len(kept))
    (source / f"{number}.bin").unlink(missing_ok=True)
    return widths.pop() if len(widths) == 1 else None
