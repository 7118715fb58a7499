"""Embedders, rerankers and classifiers, on real engines."""

import json

import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense
from transformers import AutoModelForSequenceClassification

import llm_parity
from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.writer import copy_small_files
from llm_parity.records import bisection
from suites.architectures.converting import converted
from suites.findings import said
from suites.variants import E5, EMBEDDER, RERANKER, edit_json, with_files
from tests.planted import SITE, fault, planted

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
MLP = "model.encoder.layer.3.intermediate"


@pytest.mark.parametrize("model", [EMBEDDER, RERANKER, pytest.param(E5, marks=slow)])
def test_a_trained_model_passes_every_check_that_applies(check, model):
    result = check(model, scenario="standard")
    assert (result.verdict, result.coverage.level) == ("pass", "blocks"), result.findings
    assert set(result.checks.values()) == {"passed"}
    assert "change places in a ranking" in said(result, "pooling-figures")
    assert check(model, prompts=["The same", "reference again"]).verdict == "pass"


@pytest.mark.parametrize(
    ("planted_fault", "first_fault", "words"),
    [
        (fault("first_token_pooling"), "pooling", "pools by the first token, where the checkpoint takes the mean"),
        pytest.param(fault("mean_over_padding"), "pooling", "takes in the padding", marks=slow),
        pytest.param(fault("output_scale", module=MLP, by=1.02), "encoder.layer.3.intermediate", "large", marks=slow),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
def test_a_planted_fault_is_located(check, planted_fault, first_fault, words):
    result = check(EMBEDDER, scenario="standard", **planted(planted_fault))
    assert (result.verdict, result.first_fault) == ("diverged", first_fault)
    assert words in result.cause.message


@slow
@pytest.mark.parametrize(("model", "words"), [(EMBEDDER, "does not normalise"), (RERANKER, "applies a sigmoid")])
def test_another_last_step_is_named(check, model, words):
    sigmoid = {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}
    sigmoid |= {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}
    argument = {"pooler_config": {"use_activation": False}} if model == EMBEDDER else {"hf_overrides": sigmoid}
    assert words in check(model, engine_arg=argument).cause.message


@slow
def test_a_dense_layer_passes_and_is_named_where_the_engine_lacks_it(check, tmp_path):
    first, pooling, norm = SentenceTransformer(EMBEDDER)
    SentenceTransformer(modules=[first, pooling, Dense(384, 384), norm]).save(str(tmp_path / "model"))
    result = check(tmp_path / "model")
    assert result.verdict == "pass", result.findings
    assert "leaves out the checkpoint's dense layer" in check(EMBEDDER, reference=tmp_path / "model").cause.message


@slow
def test_a_default_prompt_that_the_engine_does_not_add_is_named(check, tmp_path):
    folder = with_files(EMBEDDER, tmp_path / "model")
    copy_small_files(find(EMBEDDER), folder)
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": "query: "}, default_prompt_name="query")
    assert "default prompt 'query: '" in check(folder).cause.message


@slow
def test_a_classifier_passes(check, tmp_path):
    folder = with_files(RERANKER, tmp_path / "model")
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER, num_labels=3, ignore_mismatched_sizes=True)
    (folder / "model.safetensors").unlink()
    del model.config.sbert_ce_default_activation_function
    model.save_pretrained(folder)
    result = check(folder, scenario="standard")
    assert (result.verdict, "get another label" in said(result, "pooling-figures")) == ("pass", True), result.findings


@slow
@pytest.mark.parametrize("name", ["bin", "sharded"])
def test_a_derived_format_keeps_the_pooling(check, name):
    assert check(EMBEDDER, format=name).verdict == "pass"


@slow
@pytest.mark.parametrize("model", [EMBEDDER, RERANKER])
def test_vllms_server_passes(check, model):
    result = check(None, launch=f"vllm serve {model} --enforce-eager --gpu-memory-utilization 0.2", scenario="standard")
    assert (result.verdict, result.checks["pooling"], result.checks["weights"]) == ("pass", "passed", "passed")


@slow
def test_llama_cpp_lacks_the_pooler_and_the_type_ids_of_a_bert_reranker(check):
    result = check(converted(find(RERANKER).folder), reference=RERANKER, engine="llama.cpp", scenario="standard")
    assert "the same type id; and it leaves out the pooler" in result.cause.message


@slow
def test_llama_cpps_embeddings_pass_and_its_wrong_pooling_is_named(check):
    options = {"reference": EMBEDDER, "engine": "llama.cpp", "scenario": "standard"}
    file = converted(find(EMBEDDER).folder)
    result = check(file, **options)
    assert result.verdict == "pass", result.findings
    assert "the first token" in check(file, engine_arg={"pooling": "cls"}, **options).cause.message


@slow
def test_bisect_finds_that_padding_needs_two_texts_in_a_batch(cli, tmp_path):
    assert llm_parity.check(EMBEDDER, out=tmp_path / "run", **planted(fault("mean_over_padding"))).exit_code == 1
    ran = cli("bisect", tmp_path / "run", "--out", tmp_path / "found")
    found = bisection.load(tmp_path / "found" / "bisect.json")
    assert (ran.code, len(found.case.workload.pooling), found.repro_confirmed) == (0, 2, True), ran.text
    assert "batching" in found.needs


@slow
def test_compare_names_the_first_module_that_differs(cli, tmp_path):
    faults = json.dumps({"planted": [fault("output_scale", module=MLP, by=1.005)]})
    options = ("compare", EMBEDDER, "--engine-env", f"PYTHONPATH={SITE}", "--bitwise")
    assert "identical, bit for bit, in every block" in cli(*options, "--out", tmp_path / "same").text
    ran = cli(*options, "--other-engine-arg", f"additional_config={faults}", "--out", tmp_path / "other")
    assert (ran.code, "first differ in encoder.layer.3.intermediate" in ran.text) == (1, True), ran.text
