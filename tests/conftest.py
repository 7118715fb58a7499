import os
import shutil
import signal
import sys
from dataclasses import dataclass

import hypothesis
import pytest

from llm_parity.cli.main import main
from llm_parity.engines import registry
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.machine import this_machine
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.session import Session
from tests import tiny
from tests.kept_engines import KeptEngines
from tests.planted import ENVIRONMENT
from tests.stand_in_gpus import StandInGpus

hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """So that a calibration in the user's cache changes no test."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARITY_CACHE", os.environ.get("PARITY_CACHE", str(folder)))
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        yield
    shutil.rmtree(folder)


@pytest.fixture(scope="session", autouse=True)
def kept_engines(own_cache, tmp_path_factory):
    engines = KeptEngines(lambda: tmp_path_factory.mktemp("engine"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "create", engines.create)
        yield
    engines.close()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write("llama", tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def model(tiny_model, tmp_path):
    """A copy that a test may damage."""
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """The machine seems to have one idle GPU, until the test sets others."""
    this_machine()  # It is remembered, so it must be known before the stand-in comes.
    return StandInGpus(tmp_path / "nvidia", monkeypatch)


@pytest.fixture(scope="session")
def small():
    from suites.variants import shallow

    return shallow()


@pytest.fixture(scope="session")
def session():
    with Session() as shared:
        yield shared


@pytest.fixture
def check(session):
    """One case on the real engine, which has the plugin that plants faults. The scenario is the quickest."""

    def run(model, **options):
        usual = {"max_tokens": 8, "scenario": "plain"}
        usual |= {} if {"engine", "launch"} & options.keys() else {"engine_env": ENVIRONMENT}
        (case,) = plan(model, Options(**usual | options))
        return run_case(session, case).result

    return run


@dataclass
class Ran:
    code: int
    text: str


@pytest.fixture
def cli(capsys, monkeypatch, session):
    """The `parity` command, in this process."""

    def run(*arguments):
        session.engines.release()
        monkeypatch.setattr(sys, "argv", ["parity", *map(str, arguments)])
        monkeypatch.setenv("PARITY_DEBUG", "1")
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as stop:
            main()
        signal.signal(signal.SIGTERM, handler)
        return Ran(stop.value.code or 0, "".join(capsys.readouterr()))

    return run
