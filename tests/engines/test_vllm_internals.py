"""Each internal of vLLM that the worker touches is in a release. VLLM_RELEASE names another, or is `newest`."""

import ast
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from llm_parity.engines.vllm.environments import DEFAULT_VERSIONS
from llm_parity.worker import parity_worker
from tests.rigs import internals
from tests.rigs.installing import newest_release, source_of

WORKER = Path(parity_worker.__file__).parent
FOR_VLLM = sorted(WORKER.glob("vllm/*.py"))
RELEASES = os.environ.get("VLLM_RELEASE", "").split() or sorted(set(DEFAULT_VERSIONS.values()))
_OF_PYTHON_AND_TORCH = {"__mro__", "_qualified_op_name", "overloadpacket", "mantissa", "weight", "hex", "recv", "start"}
_OF_PYTHON_AND_TORCH |= {"_fields", "_option_string_actions", "dest", "call_args", "args", "object", "result"}
_OF_PYTHON_AND_TORCH |= {"bit_length", "serve_forever", "rfile", "wfile", "readline", "write", "match"}
_OF_PYTHON_AND_TORCH |= {"add_subparsers", "parse_args", "patch", "manager"}


@pytest.mark.parametrize("release", RELEASES)
def test_the_release_has_all_that_the_worker_uses(release):
    source = source_of(newest_release() if release == "newest" else release)
    assert internals.missing_in(source / "vllm", WORKER.rglob("*.py")) == []


def test_a_rename_is_found(tmp_path):
    source = source_of(DEFAULT_VERSIONS["vllm"]) / "vllm"
    package = shutil.copytree(source, tmp_path / "vllm", copy_function=os.symlink)
    renamed = {"fused_moe/routed_experts.py": "forward_modular", "linear.py": "LinearBase"}
    for name, old in renamed.items():
        path = package / "model_executor" / "layers" / name
        text = path.read_text().replace(old, "respelt")
        path.unlink()
        path.write_text(text)
    assert internals.missing_in(package, [WORKER / "vllm" / "host.py"]) == [
        "vllm.model_executor.layers.linear.LinearBase",
        "model_executor/layers:LinearBase",
        "model_executor/layers:RoutedExperts.forward_modular",
    ]


def nodes_of(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def test_the_list_has_every_attribute_that_the_worker_reads():
    nodes = nodes_of(FOR_VLLM)
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    by_name = [call for call in calls if getattr(call.func, "id", "") in ("getattr", "hasattr", "wrap")]
    read |= {call.args[1].value for call in by_name if isinstance(call.args[1], ast.Constant)}

    every = nodes_of(WORKER.rglob("*.py"))
    own = {node.name for node in every if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))}
    own |= {node.attr for node in every if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    own |= {getattr(node.target, "id", None) for node in every if isinstance(node, ast.AnnAssign)}
    modules = [sys.modules[alias.name] for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    kinds = (*modules, torch.nn, torch.nn.Module, torch.Tensor, os.environ, str, list, dict)
    listed = " ".join([*internals.CLASSES.values(), *internals.FUNCTIONS.values(), internals.OF_OLD_RELEASES]).split()
    listed += internals.SET_ELSEWHERE.split() + [key.partition(":")[2] for key in internals.CLASSES]
    unlisted = read - own - {name for kind in kinds for name in dir(kind)} - _OF_PYTHON_AND_TORCH - {*listed}
    assert not unlisted, " ".join(sorted(unlisted))
