import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llm_parity.errors import InputError
from llm_parity.system import cache
from tests.waiting import is_gone, wait_until


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))


def test_two_runs_build_an_entry_once():
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        (folder / "file").write_text("whole")

    with ThreadPoolExecutor(2) as pool:
        folders = list(pool.map(lambda _: cache.entry("checkpoints", "x", build), range(2)))
    assert len(builds) == 1
    assert [(folder / "file").read_text() for folder in folders] == ["whole", "whole"]


def test_a_killed_harness_leaves_no_child_and_no_half_entry():
    script = """
import time
from llm_parity.system import cache, processes
def build(folder):
    (folder / "half").write_text("x")
    print(processes.Child(["sleep", "600"]).process.pid, flush=True)
    time.sleep(600)
cache.entry("checkpoints", "x", build)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as harness:
        child = psutil.Process(int(harness.stdout.readline()))
        harness.kill()
    wait_until(lambda: is_gone(child) and not cache.entries())


def test_pruning_removes_what_is_idle_and_spares_what_is_in_use(cli):
    used = cache.entry("checkpoints", "used", lambda folder: None)
    for name in ("idle", "recent"):
        (cache.area("engines") / name).mkdir()
    for path in (used, cache.area("engines") / "idle"):
        os.utime(path, (0, 0))
    assert "engines/idle" in cli("cache", "list").text
    assert cli("cache", "prune").code == 0
    assert {item.path.name for item in cache.entries()} == {"used", "recent"}


def test_a_full_disk_is_refused_before_writing(tmp_path):
    cache.require_space(tmp_path, 1, "Deriving")
    with pytest.raises(InputError, match="cache prune"):
        cache.require_space(tmp_path, 10**18, "Deriving")
