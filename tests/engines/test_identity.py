"""Whatever can change an engine's numbers changes its identity, so that no old result stands in for a new run."""

import os

import pytest

from llm_parity.pipeline.session import Session
from llm_parity.records.case import Case
from llm_parity.worker.parity_worker import identity


def overwrite(path, data):
    """With the same size and the same time."""
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", ["_C.abi3.so", "configs/tuned.json", "layers.py"])
def test_any_file_of_the_engine_counts_by_its_bytes(tmp_path, monkeypatch, name):
    package = tmp_path / "an_engine"
    (package / "configs").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / name).write_bytes(b"one")
    monkeypatch.syspath_prepend(tmp_path)
    first = identity._code_hash("an_engine")
    assert identity._code_hash("an_engine") == first
    overwrite(package / name, b"two")
    assert identity._code_hash("an_engine") != first


def test_a_file_that_an_argument_names_counts_at_any_depth(tmp_path):
    (tmp_path / "template.jinja").write_bytes(b"one")
    arguments = {"options": {"templates": [str(tmp_path / "template.jinja")]}, "dtype": "auto"}
    first = identity.hash_arguments(arguments)
    overwrite(tmp_path / "template.jinja", b"two")
    assert (list(first), identity.hash_arguments(arguments) == first) == (["options"], False)


@pytest.mark.engine
@pytest.mark.slow
def test_a_patch_and_an_inherited_variable_count(tiny_model, tmp_path, monkeypatch):
    def identity():
        settings = {"engine_args": {"patch": "mine:apply"}, "engine_env": {"PYTHONPATH": str(tmp_path)}}
        with Session() as session:
            return session.engines.identify(Case(model=str(tiny_model), engine="transformers", **settings))

    (tmp_path / "mine.py").write_bytes(b"apply = id ")
    first = identity()
    overwrite(tmp_path / "mine.py", b"apply = str")
    patched = identity()
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "TRITON_ATTN")
    inheriting = identity()
    assert first.argument_hashes["patch"] != patched.argument_hashes["patch"]
    assert first.code != patched.code != inheriting.code
    assert inheriting.code == identity().code
