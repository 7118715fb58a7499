"""The worker's package, apart from any engine."""

import ast
import math
import sys
from pathlib import Path

import pytest

from llm_parity import worker
from llm_parity.engines.probed.connection import Connection
from llm_parity.engines.protocol import ProbeFailure
from llm_parity.worker.parity_worker import wire
from llm_parity.worker.parity_worker.errors import NotApplicableError
from llm_parity.worker.parity_worker.messages import Completion, Returned
from llm_parity.worker.parity_worker.probes.messages import Answer, Failed, Finish, NotApplicable
from llm_parity.worker.parity_worker.probes.replies import reply_of

FILES = sorted(Path(worker.__file__).parent.rglob("*.py"))
OF_ANY_ENGINE = {"sglang", "torch", "safetensors", "transformers", "peft", "vllm", "parity_worker", "parity_toolchain"}


def test_it_is_python_3_10_and_imports_only_what_an_engine_has():
    imported = set()
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == OF_ANY_ENGINE


def test_a_message_arrives_as_its_own_class_and_nan_stays_nan():
    sent = Returned([Completion([1], "a\n", [], "stop", prompt_logprobs=[math.nan])])
    line = wire.encode(sent)
    (completion,) = wire.decode(line).value
    assert "\n" not in line
    assert (type(completion), completion.text, math.isnan(completion.prompt_logprobs[0])) == (Completion, "a\n", True)


def test_a_probe_answers_or_does_not_apply_or_fails():
    def does_not_apply():
        raise NotApplicableError("it is fused")

    assert reply_of(lambda: 1) == Answer(1)
    assert reply_of(does_not_apply) == NotApplicable("it is fused")
    assert reply_of(lambda: {}["name"]) == Failed("KeyError: 'name'")


class Ranks:
    alive, timeout = True, 1

    def __init__(self, replies):
        self.replies = replies

    def call(self, *arguments):
        return self.replies


@pytest.mark.parametrize("replies", [[], [Answer(1), Failed("it broke")], [NotApplicable("it is fused"), Answer(1)]])
def test_a_result_needs_an_answer_from_every_rank(replies):
    with pytest.raises(ProbeFailure):
        Connection(Ranks(replies), Ranks([])).probe(Finish(), "testing")
    assert Connection(Ranks([Answer(1), Answer(2)]), Ranks([])).probe(Finish(), "testing") == [1, 2]
