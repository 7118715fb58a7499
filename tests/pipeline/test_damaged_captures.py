"""Whatever is taken from a healthy capture, or made NaN, it is no longer a pass."""

import math
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from suites.findings import said
from tests.captures import Copy


def pick(items, number):
    return list(items)[number % len(items)]


def a_request(copy, number):
    return pick(range(len(copy.capture.workload.requests)), number)


def drop_a_row(copy, number, other):
    gone = pick(copy.index["rows"], number)[:2]
    copy.keep_rows(lambda *row: list(row) != gone)


def drop_a_row_of_logits(copy, number, other):
    gone = pick(copy.index["logit_rows"], number)
    copy.keep_rows(lambda *row: list(row) != gone, logits=True)


def drop_a_row_from_the_index(copy, number, other):
    rows = copy.index[pick(["rows", "logit_rows"], other)]
    rows.remove(pick(rows, number))


def drop_a_requests_rows(copy, number, other):
    copy.keep_rows(lambda request, position: request != a_request(copy, number), logits=other % 2 == 0)


def drop_an_answer(copy, number, other):
    completions = list(copy.capture.outcome.completions)
    del completions[a_request(copy, number)]
    copy.answer(completions=completions)


def drop_a_request(copy, number, other):
    requests = list(copy.capture.workload.requests)
    del requests[a_request(copy, number)]
    copy.capture = copy.capture.but(workload=copy.capture.workload.but(requests=tuple(requests)))
    if other % 2:
        completions = list(copy.capture.outcome.completions)
        del completions[number % len(completions)]
        copy.answer(completions=completions)


def drop_a_tap(copy, number, other):
    del copy.index["taps"][pick(copy.index["taps"], number)]


def drop_a_taps_file(copy, number, other):
    (copy.rank / pick(copy.index["taps"].values(), number)["file"]).unlink()


def cut_a_taps_file(copy, number, other):
    path = copy.rank / pick(copy.index["taps"].values(), number)["file"]
    path.write_bytes(path.read_bytes()[: other % path.stat().st_size])


def drop_all_rows(copy, number, other):
    shutil.rmtree(copy.rank)


def drop_a_probe(copy, number, other):
    def change(probes):
        kind = pick([probes.weights, probes.weights, probes.rotary], other)
        del kind[number % len(kind)]

    copy.change_probes(change)


def drop_all_probes(copy, number, other):
    (copy.capture.folder / pick(["internals.json", "internals.safetensors"], number)).unlink()


def drop_the_tokenisation(copy, number, other):
    reply = copy.capture.outcome.text_reply
    copy.answer(text_reply=pick([None, type(reply)(), type(reply)(texts=reply.texts[1:])], number))


def nan_in_a_tap(copy, number, other):
    copy.put_nan(pick(copy.index["taps"], number), other, number + other)


def nan_in_a_probe(copy, number, other):
    def change(probes):
        values = pick([probe.response for probe in probes.weights] + [probe.after for probe in probes.rotary], number)
        values.view(-1)[other % values.numel()] = math.nan

    copy.change_probes(change)


def nan_in_a_log_probability(copy, number, other):
    request = a_request(copy, number)
    top = [dict(step) for step in copy.capture.outcome.completions[request].top]
    step = pick(top, other)
    step[pick(step, number + other)] = math.nan
    copy.change_completion(request, top=top)


def nan_in_the_reference(copy, number, other):
    def change(tensors):
        values = tensors[pick(sorted(tensors), number)]
        values.view(-1)[other % values.numel()] = math.nan

    copy.change_reference(change)


def cut_a_completion(copy, number, other):
    request = a_request(copy, number)
    whole = copy.capture.outcome.completions[request]
    count = other % len(whole.token_ids)
    copy.change_completion(request, token_ids=whole.token_ids[:count], top=whole.top[:count], text=None)


def empty_part_of_a_completion(copy, number, other):
    copy.change_completion(a_request(copy, number), **pick([{"token_ids": []}, {"top": []}, {"text": ""}], other))


DAMAGES = [
    drop_a_row,
    drop_a_row_of_logits,
    drop_a_row_from_the_index,
    drop_a_requests_rows,
    drop_an_answer,
    drop_a_request,
    drop_a_tap,
    drop_a_taps_file,
    cut_a_taps_file,
    drop_all_rows,
    drop_a_probe,
    drop_all_probes,
    drop_the_tokenisation,
    nan_in_a_tap,
    nan_in_a_probe,
    nan_in_a_log_probability,
    nan_in_the_reference,
    cut_a_completion,
    empty_part_of_a_completion,
]


def test_undamaged_it_passes_with_all_that_was_planned(tmp_path):
    result = Copy(tmp_path).judged()
    assert (result.verdict, set(result.checks.values())) == ("pass", {"passed"})
    coverage = result.coverage
    assert (coverage.level, coverage.positions_asked, coverage.positions_compared) == ("blocks", 12, 12)


@pytest.mark.parametrize("damage", DAMAGES, ids=lambda damage: damage.__name__)
@settings(max_examples=6)
@given(number=st.integers(0, 10_000), other=st.integers(0, 10_000))
def test_damage_is_never_a_pass_and_never_a_traceback(tmp_path_factory, damage, number, other):
    copy = Copy(tmp_path_factory.mktemp("damaged"))
    damage(copy, number, other)
    result = copy.judged()
    assert result.verdict != "pass"
    assert result.errors or said(result, "required")


def test_the_rows_of_one_request_do_not_stand_for_all(tmp_path):
    copy = Copy(tmp_path)
    copy.keep_rows(lambda request, position: request == 0)
    copy.capture = copy.capture.but(case=copy.capture.case.but(require=("layers",)))
    result = copy.judged()
    assert (result.verdict, result.checks["layers"], result.coverage.level) == ("inconclusive", "not-run", "outputs")
    assert "lacks rows of requests 1" in said(result, "not-compared")


def test_a_probe_that_failed_is_no_fault_of_the_engine(tmp_path):
    copy = Copy(tmp_path)
    copy.index |= {"problem": "a hook raised KeyError", "taps": {}}
    result = copy.judged()
    assert result.verdict == "inconclusive"
    assert "a hook raised KeyError" in said(result, "not-compared")


def test_nan_in_the_reference_names_the_tensor(tmp_path):
    copy, name = Copy(tmp_path), "model.layers.1.mlp.up_proj.weight"
    copy.change_reference(lambda tensors: tensors[name][3].fill_(math.nan))
    assert name in said(copy.judged(), "tensor-not-finite", "error")


def test_a_fault_stands_though_other_rows_are_lost(tmp_path):
    copy = Copy(tmp_path, "faulty")
    copy.keep_rows(lambda request, position: request == 0)
    assert copy.judged().verdict == "diverged"
