"""The result of bisecting in words: for the terminal and the page."""

import json

from llm_parity.records.bisection import Bisection
from llm_parity.records.finding import listing
from llm_parity.records.images import ImageChat
from llm_parity.records.workload import Workload
from llm_parity.report.plain_text import one_line
from llm_parity.system import pictures


def when_it_shows(bisection: Bisection) -> list[str]:
    lines = []
    if bisection.rate not in (None, 0, 1):
        lines.append(f"It comes and goes: it showed in {bisection.rate:.0%} of repeats.")
    if boundary := bisection.boundary:
        if boundary.untested:
            span = f"after {boundary.before}, and no later than {boundary.after}"
            what = "broke" if boundary.change == "broke" else "was fixed"
            lines.append(f"It {what} {span}. Not run: {listing(boundary.untested)}.")
        elif boundary.change == "broke":
            lines.append(f"It broke in {boundary.after}. The last good one is {boundary.before}.")
        else:
            lines.append(f"It was fixed in {boundary.after}. The last bad one is {boundary.before}.")
    return lines


def images_of(chat: ImageChat) -> str:
    sizes = ["{}×{}".format(*pictures.opened(url).size) for url in chat.images]
    return f"{'an image' if len(sizes) == 1 else 'images'} of {listing(sizes)} pixels"


def pooling_lines(workload: Workload) -> list[str]:
    return [
        f"Text {at}, in batch {request.batch}: {request.text[:200]!r}"
        + (f", for the query {request.query[:200]!r}" if request.query else "")
        for at, request in enumerate(workload.pooling[:8])
    ]


def summary(bisection: Bisection) -> list[str]:
    lines = when_it_shows(bisection)
    if bisection.reproduced:
        if bisection.needs:
            lines.append(f"It needs: {', '.join(bisection.needs)}.")
        elif any(trial.stage == "options" for trial in bisection.trials):
            lines.append("It needs none of the options tried.")
        if bisection.case.launch:
            lines.append(f"The smallest command is: {bisection.case.launch}")
        lines.append(f"The smallest case runs {bisection.case.format} in {bisection.case.dtype}.")
        api = bisection.case.workload.api if bisection.case.workload else ()
        lines += [f"Its request to the API, {request.label}: {json.dumps(request.body)[:600]}" for request in api[:8]]
        lines += [
            f"Its request {at}: a prompt of length {len(request.token_ids)}"
            f"{f' with {images_of(request.chat)}' if request.chat else ''}, {request.max_tokens} to generate, "
            f"{'no adapter' if request.adapter is None else f'adapter {request.adapter}'}, "
            f"batch {request.schedule.batch}."
            for at, request in enumerate(() if api else bisection.requests[:8])
        ]
        lines += pooling_lines(bisection.case.workload) if bisection.case.workload else []
    if bisection.layers:
        modules = listing((blame.module for blame in bisection.layers), 6)
        result = "goes" if bisection.layers[0].proved else "stays, so the blame is not proved"
        if bisection.layers[0].showed_in_logits:
            lines.append(f"With the reference's output in place of that of {modules}, the divergence {result}.")
        else:
            lines.append(f"Replay blames {modules}. The logits are within noise anyway, so the blame is not proved.")
        lines += [f"{blame.module}: {part}" for blame in bisection.layers[:2] for part in blame.parts]
    return [one_line(line) for line in (*lines, *bisection.notes)]
