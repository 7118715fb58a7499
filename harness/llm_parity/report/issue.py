"""The result of bisecting in words: for the terminal, the page, and an engine's issue tracker."""

from llm_parity.records.bisection import Bisection
from llm_parity.records.finding import listing
from llm_parity.records.report import CaseResult
from llm_parity.report.diagnosis import engine_line, sentence
from llm_parity.report.plain_text import code_block, markdown, one_line


def summary(found: Bisection) -> list[str]:
    lines = []
    if boundary := found.boundary:
        if boundary.untested:
            span = f"after {boundary.before}, and no later than {boundary.after}"
            what = "broke" if boundary.change == "broke" else "was fixed"
            lines.append(f"It {what} {span}. Not run: {listing(boundary.untested)}.")
        elif boundary.change == "broke":
            lines.append(f"It broke in {boundary.after}. The last good one is {boundary.before}.")
        else:
            lines.append(f"It was fixed in {boundary.after}. The last bad one is {boundary.before}.")
    if found.reproduced:
        lines.append(f"It needs: {', '.join(found.needs)}." if found.needs else "It needs none of the options tried.")
        lines.append(f"The smallest case runs {found.case.format} in {found.case.dtype}.")
        lines += [
            f"Its request {at}: a prompt of length {len(request.token_ids)}, {request.max_tokens} to generate, "
            f"{'no adapter' if request.adapter is None else f'adapter {request.adapter}'}, batch {request.batch}."
            for at, request in enumerate(found.requests[:8])
        ]
    if found.rate not in (None, 0, 1):
        lines.append(f"It comes and goes: it showed in {found.rate:.0%} of repeats.")
    if found.layers:
        modules = listing((blame.module for blame in found.layers), 6)
        result = "goes" if found.layers[0].proved else "stays, so the blame is not proved"
        if found.layers[0].showed_in_logits:
            lines.append(f"With the reference's output in place of that of {modules}, the divergence {result}.")
        else:
            lines.append(f"Replay blames {modules}. The logits are within noise anyway, so the blame is not proved.")
        lines += [f"{blame.module}: {part}" for blame in found.layers[:2] for part in blame.parts]
    return [one_line(line) for line in (*lines, *found.notes)]


def issue_text(found: Bisection, result: CaseResult, script: str) -> str:
    place = f" from {result.first_fault} on" if result.first_fault else ""
    needs = f", with {', '.join(found.needs)}" if found.needs else ""
    what = {"load-failed": "fails to load", "crashed": "crashes", "unsupported": "is refused"}
    title = f"{result.model} {what.get(result.verdict, 'differs from transformers')}{place}{needs}"
    engine, hardware = result.engine, result.hardware
    facts = [
        f"Engine: {engine_line(result)}" + (f", commit {engine.commit}" if engine.commit else ""),
        f"Plugins: {', '.join(engine.plugins) or 'none'}",
        f"Libraries: {', '.join(f'{name} {version}' for name, version in engine.libraries.items())}",
        f"Hardware: {', '.join(hardware.gpus) or hardware.cpu}, {hardware.system}",
        f"First seen in {result.format}, {result.dtype}, scenario {result.scenario}",
    ]
    state = {
        True: "It was run in a clean environment, and it showed the fault.",
        False: "It does not show this fault.",
        None: "It was not run.",
    }

    def bullets(lines: list[str]) -> str:
        return "\n".join(f"- {markdown(line)}" for line in lines)

    sections = [
        f"# [Bug]: {markdown(title)}",
        "## What happens",
        bullets([sentence(finding) for finding in result.errors[:4]]),
        "The noise floor is the error that transformers itself makes in the engine's dtype, against higher precision.",
        "## What it takes",
        bullets(summary(found)),
        "## Environment",
        bullets(facts),
        "## To reproduce",
        f"The script exits 1 while the fault is there, and 0 once it is mended. {state[found.repro_confirmed]}",
        f"<details><summary>repro.py</summary>\n\n{code_block(script, 'python')}\n\n</details>",
    ]
    return "\n\n".join(sections) + "\n"
