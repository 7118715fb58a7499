"""A known fault, or a failure in the baseline, excuses only the modules and requests that it explains."""

from pathlib import Path

import pytest

from llm_parity.errors import InputError
from llm_parity.records import known_faults
from llm_parity.records.finding import error
from llm_parity.records.symptoms import NOT_COMPARED, Symptom, symptom_of
from llm_parity.report import history
from llm_parity.report.changes import with_changes
from suites.findings import said
from tests.planted import fault, planted
from tests.stored import SAMPLES, night, passing

SHIPPED = Path(__file__).parents[2] / "suites" / "known-faults.toml"
ENTRY = '[[fault]]\nsummary = "Known."\nversions = ">=0"\ncases = "*"\nverdict = "diverged"\n'


def block(code, module, *requests):
    return Symptom(check="layers", code=code, where=module, module=module, requests=requests)


def logits(*requests):
    return Symptom(check="logits", code="logprob-error", requests=requests)


def failing_with(*symptoms):
    findings = [error(symptom.check, symptom.code, "Wrong.", symptom.where) for symptom in symptoms]
    first = next((symptom.module for symptom in symptoms if symptom.module), None)
    return passing().but(verdict="diverged", first_fault=first, findings=findings, symptoms=symptoms)


ATTENTION = block("attention-error", "model.layers.0.self_attn", 0)
LATER_ATTENTION = block("attention-error", "model.layers.5.self_attn", 0)
BESIDE_IT = {
    "another block": block("mlp-error", "model.layers.3.mlp", 0),
    "the same code in another layer": LATER_ATTENTION,
    "the logits of another request": logits(0, 1),
    "a weight": Symptom(check="weights", code="weight-altered", where="model.norm.weight", module="model.norm"),
    "the text": symptom_of(error("text", "bos", "It adds a BOS.")),
    "the sampler": Symptom(check="tokens", code="token-not-greedy", requests=(0,)),
    "a check that did not run": Symptom(check="weights", code=NOT_COMPARED),
}


@pytest.fixture
def excused(tmp_path):
    def apply(entries, result):
        (tmp_path / "known.toml").write_text("\n".join(ENTRY + entry for entry in entries))
        return known_faults.apply(known_faults.load(tmp_path / "known.toml"), result)

    return apply


@pytest.mark.parametrize("entry", ['code = "attention-error"', 'first_fault = "*.0.self_attn"'])
def test_an_entry_covers_its_module_and_the_outputs_of_its_requests(excused, entry):
    assert excused([entry], failing_with(ATTENTION, logits(0))).known_fault == "Known."


@pytest.mark.parametrize("entry", ['code = "attention-error"', 'first_fault = "*.0.self_attn"'])
@pytest.mark.parametrize("other", BESIDE_IT)
def test_and_nothing_beside_them(excused, entry, other):
    result = excused([entry], failing_with(ATTENTION, BESIDE_IT[other]))
    assert (result.known_fault, "does not explain" in said(result, "known-fault-differs")) == (None, True)


def test_an_entry_can_name_its_modules_and_requests(excused):
    entry, both = 'code = "attention-error"\nmodules = "*.self_attn"\n', failing_with(ATTENTION, LATER_ATTENTION)
    assert excused([entry], both).known_fault
    assert excused([entry + 'requests = "0, 4-"'], both).known_fault
    assert not excused([entry + 'requests = "1-3"'], both).known_fault
    with pytest.raises(InputError, match="numbers and ranges"):
        excused([entry + 'requests = "first"'], both)


def test_two_entries_together_explain_two_faults(excused):
    result = failing_with(ATTENTION, BESIDE_IT["another block"])
    assert excused(['code = "attention-error"', 'code = "mlp-error"'], result).known_fault


def second_night(tmp_path, first, second):
    history.append(tmp_path, history.rows_of(night(1, first)))
    report = night(2, second, changes_only=True)
    return with_changes(report, history.comparable_runs(history.read(tmp_path), history.rows_of(report)))


def test_the_same_failure_is_no_change(tmp_path):
    report = second_night(tmp_path, failing_with(ATTENTION), failing_with(ATTENTION, logits(0)))
    assert (report.changes[0].kind, report.exit_code) == ("still failing", 0)


@pytest.mark.parametrize("other", BESIDE_IT)
def test_a_new_bug_behind_an_old_one_is_a_change(tmp_path, other):
    report = second_night(tmp_path, failing_with(ATTENTION), failing_with(ATTENTION, BESIDE_IT[other]))
    assert (report.changes[0].kind, report.exit_code) == ("newly failing", 1)
    assert "The baseline did not have" in report.changes[0].detail


def test_a_failure_that_grows_in_its_own_place_is_a_change(tmp_path):
    first = failing_with(ATTENTION)
    scored = [first.but(metrics=first.metrics | {"block_score": score}) for score in (5, 50)]
    assert second_night(tmp_path, *scored).changes[0].kind == "newly failing"


@pytest.mark.engine
@pytest.mark.parametrize(
    "file",
    [pytest.param(SHIPPED, marks=pytest.mark.slow), SAMPLES / "known-faults.toml"],
    ids=["shipped", "of the first release"],
)
def test_the_adapter_leak_does_not_hide_a_wrong_mlp(check, small, file):
    faults, options = known_faults.load(file), {"format": "lora", "scenario": "mixed-adapters"}
    leaking = check(small, **options)
    if leaking.verdict == "pass":
        pytest.skip("this build of vLLM does not leak adapters")
    assert known_faults.apply(faults, leaking).known_fault
    both = check(small, **options, **planted(fault("output_scale", module="model.layers.2.mlp", by=1.08)))
    assert "model.layers.2.mlp" in said(known_faults.apply(faults, both), "known-fault-differs")


@pytest.mark.engine
@pytest.mark.slow
def test_the_fault_of_sampled_drafts_does_not_hide_a_verifier_that_accepts_all(check, small):
    faults, options = known_faults.load(SHIPPED), {"scenario": "speculative", "max_tokens": 32}
    as_it_is = known_faults.apply(faults, check(small, **options))
    assert as_it_is.verdict == "pass" or as_it_is.known_fault
    accepting = known_faults.apply(faults, check(small, **options, **planted(fault("accepts_every_draft"))))
    assert (accepting.verdict != "pass", accepting.known_fault) == (True, None)
