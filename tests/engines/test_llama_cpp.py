"""llama.cpp's flags and refusals, which differ from release to release."""

import pytest

from llm_parity.engines.llama_cpp.flags import flags_for, help_of
from llm_parity.engines.servers.client import Client
from llm_parity.engines.servers.dialect import Listed
from llm_parity.engines.servers.llama_cpp import LlamaServer
from llm_parity.records.api import ApiRequest
from llm_parity.records.workload import Request
from tests.engines.local_server import serving
from tests.needs import program


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("jinja", False, ["--no-jinja"]),
        ("jinja", True, ["--jinja"]),
        ("mlock", False, []),
        ("flash_attn", False, ["--flash-attn", "off"]),
        ("rope_scaling", None, ["--rope-scaling", "none"]),
        ("chat_template_kwargs", {"thinking": False}, ["--chat-template-kwargs", '{"thinking": false}']),
        ("tensor_split", [3, 1], ["--tensor-split", "3,1"]),
    ],
    ids=str,
)
def test_an_argument_is_passed_as_it_was_meant(name, value, words):
    assert flags_for({name: value}, help_of(program("llama-server"))) == words


@pytest.mark.engine
@pytest.mark.slow
def test_and_the_real_server_takes_them(check, small):
    program("llama-server")
    arguments = {"jinja": False, "rope_scaling": None, "chat_template_kwargs": {"thinking": False}}
    assert check(small, engine="llama.cpp", engine_arg=arguments).verdict == "pass"


@pytest.mark.parametrize(
    "message",
    [
        "Failed to parse input at pos 0",
        "The output does not match the expected Content-only format",
    ],
)
def test_its_refusal_of_its_own_invalid_text_is_no_broken_server(message):
    with serving({"/completion": lambda body: (500, {"error": {"message": message}})}) as url:
        assert LlamaServer(Client(url, 10))._ask(Request(token_ids=(1,), max_tokens=1), Listed("model")) is None


def test_a_schema_is_not_asked_of_its_completions_which_ignore_one():
    dialect, schema = LlamaServer(Client("http://127.0.0.1", 1)), {"response_format": {"type": "json_object"}}
    asked = [
        ApiRequest(feature="structured", label="", body=schema | body) for body in ({"prompt": "a"}, {"messages": []})
    ]
    assert [dialect.lacked_in(request) for request in asked] == [["response_format"], []]
