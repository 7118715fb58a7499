"""What is read from a launch command, and what is changed in it. `test_serve_command.py` starts vLLM's."""

import json
import shlex
import socket
import sys

import pytest

import llm_parity
from llm_parity.engines.serve.command import recognised
from llm_parity.engines.servers import command
from llm_parity.engines.servers.process import free_port
from llm_parity.nightly import matrix
from llm_parity.pipeline.planning.naming import with_secrets, without_secrets
from llm_parity.records.case import Case


@pytest.mark.parametrize(
    ("given", "bound", "port"),
    [
        ("serve --host 0.0.0.0 --port 81", "serve --host 127.0.0.1 --port 81", 81),
        ("serve --hostname=:: --port=81", "serve --hostname=127.0.0.1 --port=81", 81),
        ("serve --host localhost -p 5", None, None),
        ("docker run -p 81:80 image --host 0.0.0.0", "docker run -p 127.0.0.1:81:80 image --host 0.0.0.0", 81),
        ("podman run --publish=0.0.0.0:81:80 image", "podman run --publish=127.0.0.1:81:80 image", 81),
        ("docker run -p 127.0.0.1:9:90 -p 127.0.0.1:81:80 image --port 80", None, 81),
        ("docker run --net host it --host :: --port 81", "docker run --net host it --host 127.0.0.1 --port 81", 81),
    ],
)
def test_every_interface_becomes_loopback_and_the_port_is_this_machines(given, bound, port):
    words = command.words_of(given)
    assert (shlex.join(command.on_loopback(words)), command.port_of(words)) == (bound or given, port)


def test_a_command_from_a_script_may_set_variables_and_continue_its_lines(monkeypatch):
    monkeypatch.setenv("MINE", "7")
    pasted = "env A=1 B=$MINE \\\r\n  serve \\\n  --port 81 C=2"
    assert command.without_variables(pasted) == ("serve --port 81 C=2", {"A": "1", "B": "7"})


@pytest.mark.parametrize(
    ("launch", "python", "words"),
    [
        ("uv run vllm serve m -tp 2", ["uv", "run", "python"], ["m", "-tp", "2"]),
        ("nice py -m vllm.entrypoints.openai.api_server --model m", ["nice", "py"], ["--model", "m"]),
        ("docker run image vllm serve m", None, None),
        ("ssh host vllm serve m", None, None),
        ("sh -c 'vllm serve m'", None, None),
    ],
)
def test_vllm_is_recognised_only_where_the_probes_can_reach_it(launch, python, words):
    found = recognised(Case(model="", launch=launch))
    assert (found and found.python, found and found.words) == (python, words)


@pytest.mark.parametrize(
    ("text", "words"), [(None, "cannot be read"), ("- a", "a flag and its value"), ("a: 1\napi-key: [sekrit", "line 2")]
)
def test_a_bad_config_is_refused_without_its_content(tmp_path, text, words):
    if text:
        (tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(llm_parity.InputError, match=words) as refusal:
        llm_parity.check(launch=f"uv run vllm serve --config {tmp_path / 'serve.yaml'}")
    assert "sekrit" not in str(refusal.value)


@pytest.mark.parametrize("flags", ["--api-key one1111 two2222", "--api-key=one1111", "--hf_token one1111"])
def test_a_stored_serve_command_runs_again_without_its_key(flags):
    case = Case(model="m", launch=f"vllm serve m {flags} --seed 1", launch_args={"model": "m"})
    assert with_secrets(without_secrets(case)).launch == "vllm serve m --seed 1"


def test_a_port_in_use_is_never_taken_for_the_launched_servers(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (result,) = llm_parity.check(launch=f"sleep 60 --model {tiny_model} --port {taken.getsockname()[1]}").cases
    assert (result.verdict, "is in use" in result.cause.message) == ("inconclusive", True)


def test_a_command_needs_a_model_and_a_port(tiny_model):
    with pytest.raises(llm_parity.InputError, match="Name a MODEL"):
        llm_parity.check(launch="serve --port 81")
    with pytest.raises(llm_parity.InputError, match="names no port"):
        llm_parity.check(tiny_model, launch="serve")
    with pytest.raises(llm_parity.InputError, match=r"write \{model\}"):
        llm_parity.check(tiny_model, launch="serve --port 81", format="bin")


def test_each_model_of_a_matrix_may_have_its_own_command(model, tmp_path):
    launch = f"{sys.executable} serve.py --model model --dtype half --port {free_port()}"
    (tmp_path / "m.toml").write_text(f"[[models]]\nlaunch = {json.dumps(launch)}\nengine_env = {{ A = 1 }}")
    (case,) = matrix.load(tmp_path / "m.toml", {}).cases
    assert (case.model, case.dtype, case.engine_env) == (str(model), "float16", {"A": "1"})
    assert case.launch_folder == str(tmp_path)


def test_a_release_that_no_server_could_pass_is_refused_before_it_runs(cli, model, tmp_path):
    (tmp_path / "m.toml").write_text('models = ["model"]\nrequire = ["layers"]')
    ran = cli("run", tmp_path / "m.toml", "--release", "--engine", f"http://127.0.0.1:{free_port()}")
    assert (ran.code, "does not show its layers" in ran.text) == (2, True)
