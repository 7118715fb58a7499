"""No key reaches a run folder or the terminal, in whatever form it is given."""

import json
import os
import shlex

import pytest

from llm_parity.errors import InputError
from llm_parity.pipeline.planning.naming import command_for, with_secrets, without_secrets
from llm_parity.records.case import Case
from llm_parity.records.identity import settings_digest
from llm_parity.system import secrets

KEY = "Zq7plumVx91tiger4Kd0"
ARGUMENTS = [
    '--api-key "{}"',
    "--api-key '{}'",
    "--api-key={}",
    "--api_key {}",
    "--api-key first-one {}",
    "--secret {}",
    "--hf-token {}",
    "--password={}",
    "--auth {}",
    "-e MY_SECRET={}",
    "-e ANY_NAME={}",
    "--env=ANY_NAME={}",
    "ANY_NAME={}",
    "-H 'X-Custom: {}'",
    "--header 'Authorization: Bearer {}'",
    "--kv-url redis://:{}@localhost:6379",
    "--weights https://example.invalid/w?X-Amz-Signature={}",
    """--config '{{"store": {{"accessKey": "{}"}}}}'""",
    "-c 'serve --api-key {}'",
    "&& bash -euc 'serve --api-key {}'",
    "&& ssh host 'serve --api-key {}'",
    """&& ssh host "sh -c 'serve --api-key={}'" """,
    "&& ssh host 'HF_TOKEN={} serve'",
    "--api-key -{}",
    """--config '[{{"api_key":"{}"}}]'""",
    """--config '{{"inner": "{{\\"password\\": \\"{}\\"}}"}}'""",
    "--options host=a,password={}",
    "--extra-args '--api-key {}'",
]
VARIABLES = [
    {"HF_TOKEN_READ": "{}"},
    {"AUTHORIZATION": "Bearer {}"},
    {"OTEL_EXPORTER_OTLP_HEADERS": "x-team={}"},
    {"VLLM_API_KEY": "{}"},
    {"A_NAME_THAT_NO_LIST_HAS": "{}"},
    {"CACHE": "redis://:{}@localhost"},
    {"VLLM_KV_CONFIG": '{{"password":"{}"}}'},
    {"VLLM_KV_CONFIG": "{{'password': '{}'}}"},
    {"VLLM_STORE": "redis://:{}@localhost"},
]
ENGINE_ARGUMENTS = [
    '{{"api_key": ["{}"]}}',
    '{{"hf_token": "{}"}}',
    '{{"kv_transfer_config": {{"extra": {{"password": "{}"}}}}}}',
    '{{"kv_transfer_config": {{"url": "redis://:{}@localhost"}}}}',
    '{{"extra": ["--api-key", "{}"]}}',
    '{{"ray_runtime_env": {{"env_vars": {{"ANY_NAME": "{}"}}}}}}',
]
WHEELS = [
    "https://user:{}@example.invalid/vllm.whl",
    "https://{}@example.invalid/vllm.whl",
    "https://example.invalid/vllm.whl?token={}",
    "https://example.invalid/vllm.whl?anything={}",
    "https://example.invalid/t/{}/vllm.whl",
    "https://example.invalid/{}/vllm.whl",
]
FORMS = [
    *({"launch": "serve {model} --port {port} " + form.format(KEY)} for form in ARGUMENTS),
    *({"engine_env": {name: value.format(KEY) for name, value in form.items()}} for form in VARIABLES),
    *({"engine_args": json.loads(form.format(KEY))} for form in ENGINE_ARGUMENTS),
    *({"engine": f"vllm@{form.format(KEY)}"} for form in WHEELS),
]


@pytest.fixture(autouse=True)
def none_met_before(monkeypatch):
    monkeypatch.setattr(secrets, "_secrets", set())
    monkeypatch.setattr(secrets, "_withheld", set())


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_stored_case_and_its_command_have_no_key(form):
    stored = without_secrets(Case(model="model", **form))
    assert KEY not in stored.model_dump_json() + command_for(stored)
    assert without_secrets(stored) == stored


@pytest.mark.parametrize(
    "form",
    [
        {"engine_env": {"VLLM_ATTENTION_BACKEND": "FLASH_ATTN", "MY_SWITCH": "1", "PYTHONPATH": "src"}},
        {"engine_args": {"max_num_batched_tokens": 4096, "tokenizer": "org/name", "hf_overrides": {"eos_token_id": 2}}},
        {"launch": "serve {model}  --port {port} --max-total-tokens 64 --tokenizer 'my folder' -e HF_TOKEN=$HF_TOKEN"},
        {"engine": f"vllm@https://example.invalid/{'0a1b' * 10}/vllm-0.32.0-cp38-abi3-linux_x86_64.whl"},
    ],
    ids=str,
)
def test_what_is_harmless_stays_as_it_was_written(form):
    assert without_secrets(Case(model="model", **form)) == Case(model="model", **form)


def test_a_server_that_prints_its_command_and_environment_and_dies_leaks_nothing(cli, tiny_model, tmp_path):
    (tmp_path / "serve").write_text('#!/bin/sh\necho "Error: $@ $UNHEARD_OF $HF_TOKEN_READ"\nexit 1\n')
    (tmp_path / "serve").chmod(0o755)
    launch = f'{shlex.quote(str(tmp_path / "serve"))} {{model}} {{port}} --api-key "a-{KEY}" -e MY_SECRET=b-{KEY}'
    variables = ("--engine-env", f"UNHEARD_OF=c-{KEY}", "--engine-env", f"HF_TOKEN_READ=d-{KEY}")
    (tmp_path / "matrix.toml").write_text(f'models = ["{tiny_model}"]\nhistory = "out/history"')
    texts = []
    for command, target in (("run", tmp_path / "matrix.toml"), ("record", tiny_model)):
        ran = cli(command, target, "--launch", launch, *variables, "--out", tmp_path / "out" / command)
        assert "<redacted>" in ran.text
        texts.append(ran.text.encode())
    texts += [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert len(texts) > 8
    assert not any(KEY.encode() in text for text in texts)


def test_keys_in_the_environment_or_of_a_known_shape_are_scrubbed_from_any_text(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", KEY)
    assert secrets.scrub(f"401 for {KEY} and hf_{'x' * 30} in {os.getcwd()}") == (
        f"401 for <redacted> and <redacted> in {os.getcwd()}"
    )


def test_a_withheld_value_must_come_from_the_environment_to_run_again(monkeypatch):
    case = Case(model="model", engine_env={"MY_KERNEL": "the-new-one"})
    with pytest.raises(InputError, match="Set the environment variable MY_KERNEL"):
        with_secrets(without_secrets(case))
    monkeypatch.setenv("MY_KERNEL", "the-new-one")
    assert with_secrets(without_secrets(case)) == case


def test_another_withheld_value_is_another_case_and_another_key_is_not():
    def digest(**variables):
        return settings_digest(Case(model="model", engine_env=variables))

    assert digest(MY_KERNEL="the-new-one") != digest(MY_KERNEL="the-old-one")
    assert digest(HF_TOKEN="the-new-one") == digest(HF_TOKEN="the-old-one")
