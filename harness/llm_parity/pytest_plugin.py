"""The `parity` fixture and marker. Every pytest run imports this, so it imports nothing until a suite is in use."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from llm_parity.suite.checker import Checker, Runner
    from llm_parity.suite.gathering import Gathering

RESULTS = pytest.StashKey[list[Any]]()
LEFT_OUT = pytest.StashKey[list[Any]]()
OPTIONS: dict[str, dict[str, Any]] = {
    "engine": {"metavar": "SPEC", "help": "vllm, vllm==VERSION, vllm@WHEEL, sglang, transformers, llama.cpp, or a URL"},
    "engine-python": {"metavar": "PATH", "help": "an interpreter that has the engine"},
    "engine-arg": {"metavar": "KEY=VALUE", "action": "append", "help": "an argument for the engine"},
    "engine-env": {"metavar": "KEY=VALUE", "action": "append", "help": "an environment variable for the engine"},
    "served-model": {"metavar": "NAME", "help": "the model's name on a server"},
    "launch": {"metavar": "CMD", "help": "the command that starts a server; {model} stands for each test's"},
    "no-install": {"action": "store_true", "help": "never build an environment for the engine"},
    "require": {"metavar": "CHECK,...", "help": "checks that must run, or all"},
    "model": {"metavar": "MODEL", "help": "run the suite on this model"},
    "no-stand-in": {"action": "store_true", "help": "stop, rather than let a small model stand in"},
    "known-faults": {"metavar": "FILE", "help": "the known-faults file"},
    "out": {"metavar": "DIR", "help": "the run folder (default: a new one under reports/)"},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("llm-parity")
    for name, settings in OPTIONS.items():
        group.addoption(f"--parity-{name}", **settings)
    parser.addini("parity_known_faults", "the known-faults file, from the root folder")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "parity(model, **options): one test for each case of these options")
    config.pluginmanager.register(_Gatherer(config))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "parity" in metafunc.fixturenames and metafunc.definition.get_closest_marker("parity"):
        from llm_parity.suite.cases import parametrise

        parametrise(metafunc)


@pytest.fixture(scope="session")
def _parity_runner(pytestconfig: pytest.Config) -> Iterator[Runner]:
    from llm_parity.suite.checker import Runner

    with Runner(pytestconfig) as runner:
        yield runner


@pytest.fixture
def parity(request: pytest.FixtureRequest, _parity_runner: Runner) -> Checker:
    """Call `parity.check()` to run the test's case, or `parity.check(model, **options)` for any other."""
    from llm_parity.suite.checker import Checker

    results, left_out = (request.node.stash.setdefault(key, []) for key in (RESULTS, LEFT_OUT))
    return Checker(_parity_runner, getattr(request, "param", None), results, left_out)


class _Gatherer:
    """Results travel on the test reports, so that under xdist the one controller writes the one run folder."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._gathering: Gathering | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "call" and RESULTS in item.stash:
            report.parity_results, report.parity_left_out = item.stash[RESULTS], item.stash[LEFT_OUT]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(self._config, "workerinput"):
            return
        for result in getattr(report, "parity_results", ()):
            self._gathered().add(*result)
        for case, reason in getattr(report, "parity_left_out", ()):
            self._gathered().leave_out(case or report.nodeid, reason)

    def _gathered(self) -> Gathering:
        from llm_parity.suite.gathering import Gathering

        self._gathering = self._gathering or Gathering(self._config)
        return self._gathering

    def pytest_sessionfinish(self) -> None:
        if self._gathering:
            self._gathering.finish()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._gathering:
            terminalreporter.section("llm-parity")
            for line in self._gathering.summary():
                terminalreporter.line(line)
