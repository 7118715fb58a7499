"""The harness's own cache and disk never become the engine's fault, and never hide one."""

import errno
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import llm_parity
from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from llm_parity.errors import InputError
from llm_parity.pipeline.run_writer import RunWriter, new_report
from suites.findings import said
from tests.captures import MODEL, SAMPLES
from tests.stored import passing


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-1000] + bytes(1000))


@pytest.mark.parametrize("damage", [Path.unlink, truncate, zero_the_end])
@pytest.mark.parametrize("format_", ["sharded", "bin"])
def test_a_damaged_derived_checkpoint_is_built_again(tiny_model, tmp_path, monkeypatch, format_, damage):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path))
    derived = formats.derive(format_, find(str(tiny_model)), str)
    path = derived.folder / derived.weight_files[-1]
    whole = path.read_bytes()
    damage(path)
    assert formats.derive(format_, find(str(tiny_model)), str).folder == derived.folder
    assert path.read_bytes() == whole


@pytest.mark.parametrize(("fills", "verdict"), [(True, "inconclusive"), (False, "load-failed")])
def test_a_cache_disk_that_fills_during_the_load_is_not_the_engines_fault(
    check, tiny_model, tmp_path, monkeypatch, fills, verdict
):
    started, usage = tmp_path / "started", shutil.disk_usage
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=0) if fills and started.exists() else usage(path)
    )
    result = check(
        tiny_model, launch=f"sh -c 'touch {started}; echo ValueError: short read; exit 1' {{model}} {{port}}"
    )
    assert result.verdict == verdict
    assert ("is full" in said(result, verdict)) == fills


def test_a_package_that_the_engine_lacks_is_named(check, tiny_model, tmp_path):
    lines = ["ModuleNotFoundError: No module named 'torchvision'", *["noise"] * 50, "ValueError: cannot be inspected"]
    (tmp_path / "log").write_text("\n".join(lines))
    result = check(tiny_model, launch=f"sh -c 'cat {tmp_path / 'log'}; exit 1' {{model}} {{port}}")
    assert "torchvision" in said(result, "inconclusive")


def test_a_second_run_into_one_folder_is_refused_and_the_first_keeps_its_cases(cli, tiny_model, tmp_path):
    first = RunWriter(new_report("first", []), tmp_path)
    first.add(passing(), "")
    ran = cli("check", tiny_model, "--out", tmp_path)
    assert (ran.code, "Another run is writing" in ran.text) == (2, True)
    with pytest.raises(InputError, match="Another run"):
        RunWriter(new_report("second", []), tmp_path)
    first.finish()
    assert [case.id for case in llm_parity.load_report(tmp_path).cases] == [passing().id]
    RunWriter(new_report("later", []), tmp_path).finish()


@pytest.mark.parametrize(("capture", "code"), [("faulty", 1), ("healthy", 2)])
def test_a_run_folder_that_fills_up_does_not_hide_a_failure(cli, tmp_path, monkeypatch, capture, code):
    write = Path.write_bytes

    def until_full(path, data):
        if path.is_relative_to(tmp_path) and (tmp_path / "report.json").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", until_full)
    ran = cli("judge", SAMPLES / capture, "--model", MODEL, "--out", tmp_path)
    assert (ran.code, "No space left" in ran.text) == (code, True)
    assert llm_parity.load_report(tmp_path).verdict != "pass"


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("RuntimeError: CUDA error: invalid argument", "load-failed"),
        ("vllm: error: unrecognized arguments: --no-such-flag", "inconclusive"),
        ("error: invalid argument: --no-such-flag", "inconclusive"),
        ("RuntimeError: vLLM on x86 requires Triton (triton-cpu)", "inconclusive"),
    ],
)
def test_a_server_that_dies_is_blamed_only_where_it_was_started_rightly(check, tiny_model, tmp_path, line, verdict):
    (tmp_path / "log").write_text(line)
    assert check(tiny_model, launch=f"sh -c 'cat {tmp_path / 'log'}; exit 1' {{model}} {{port}}").verdict == verdict
