import pytest
from huggingface_hub import constants

from llm_parity.checkpoints import hub
from llm_parity.checkpoints.find import find
from llm_parity.engines.vllm import settings
from llm_parity.errors import InputError
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.prepare import prepare
from suites.findings import said
from tests.checkpoints.local_hub import REPO, LocalHub

WEIGHTS = "model.safetensors"


@pytest.fixture
def local_hub(tiny_model, tmp_path, monkeypatch):
    served = LocalHub(tiny_model)
    with served.serving() as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub._patiently, "sleep", lambda seconds: None)
        yield served
    hub.fetch.cache_clear()


def engines_revision():
    return settings.arguments(prepare(plan(REPO, Options())[0], print).deployment)["revision"]


def test_a_busy_hub_is_asked_again_and_not_for_ever(local_hub):
    local_hub.busy = 10**6
    with pytest.raises(InputError, match="too many requests"):
        find(REPO)
    local_hub.busy = 3
    assert find(REPO).has_data


def test_both_sides_read_one_commit_though_the_branch_moves(local_hub):
    plan(REPO, Options())
    local_hub.commit = "b" * 40
    assert engines_revision() == "a" * 40
    assert {revision for revision, _ in local_hub.fetched} == {"a" * 40}


def test_offline_the_engine_gets_the_commit_that_was_downloaded(local_hub, monkeypatch):
    find(REPO)
    hub.fetch.cache_clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert engines_revision() == "a" * 40


def test_gated_weights_are_refused_while_planning(local_hub):
    local_hub.gated = True
    with pytest.raises(InputError, match="ask for access"):
        plan(REPO, Options())


def test_a_disk_that_is_too_small_is_told_before_the_download(local_hub, cli, tmp_path):
    local_hub.claimed_size = 10**15
    ran = cli("check", REPO, "--format", "bin", "--out", tmp_path / "run")
    assert (ran.code, "need 2000000.0 GB" in ran.text) == (2, True)
    assert WEIGHTS not in [name for _, name in local_hub.fetched]


def test_a_machine_that_is_not_ready_downloads_no_weights(local_hub, gpus, session):
    gpus.set(80, driver="550.1", cuda="12.4")
    assert "driver" in said(run_case(session, plan(REPO, Options(engine="vllm==0.31.0"))[0]).result, "inconclusive")
    assert WEIGHTS not in [name for _, name in local_hub.fetched]
