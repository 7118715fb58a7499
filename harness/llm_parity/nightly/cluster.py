"""Spreads cases over a Ray cluster. Nodes share no disk: checkpoints and results travel as objects."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.errors import InputError, SetupError, describe
from llm_parity.records.case import Case
from llm_parity.runner import naming
from llm_parity.runner.session import Finished, Session, refused
from llm_parity.runner.sources import Sources, resolve
from llm_parity.system import cache

_CHUNK = 64 * 2**20
_RETRIES = 3
Parcel = tuple[str, bool, dict[str, list[Any]]]
"""A checkpoint's fingerprint, whether it is one file, and each file's chunks."""


def on_cluster(address: str, cases: list[Case]) -> Iterator[Finished]:
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray: install llm-parity with its extra `ray`, here and on every node.") from None
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address=address, log_to_driver=False, logging_level="ERROR")
    except Exception as error:
        raise SetupError(f"Cannot reach a Ray cluster at {address}: {describe(error, 200)}") from None
    try:
        # A process for each case, so that nothing holds a GPU once Ray has given it to another.
        task = ray.remote(max_calls=1, max_retries=_RETRIES)(_run_on_node)
        parcels: dict[str, Parcel] = {}
        running = {}
        for case in cases:
            sources = resolve(case, download=False)
            local = {c.source: c for c in sources.all if Path(c.source).exists()}
            parcels |= {source: _pack(found) for source, found in local.items() if source not in parcels}
            needs = _needs(case)
            options = task.options(num_cpus=needs.get("CPU", 1), num_gpus=needs.get("GPU", 0))
            running[options.remote(_with_named_base(case, sources), {s: parcels[s] for s in local})] = (case, needs)
        while running:
            for reference in ray.wait(list(running), timeout=10)[0]:
                case, _ = running.pop(reference)
                try:
                    yield _as_asked(ray.get(reference), case)
                except ray.exceptions.RayError as error:
                    yield refused(case, f"The cluster could not run it: {describe(error)}")
            for reference, (case, needs) in list(running.items()):
                if not any(all(node.get(name, 0) >= count for name, count in needs.items()) for node in _nodes()):
                    ray.cancel(reference)
                    del running[reference]
                    yield refused(case, f"No node of the cluster has what the case needs: {needs}.")
    finally:
        ray.shutdown()


def _nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _needs(case: Case) -> dict[str, float]:
    """On CPUs an engine uses all of a node."""
    if any(node.get("GPU") for node in _nodes()):
        return {"GPU": case.ranks}
    return {"CPU": min((node["CPU"] for node in _nodes() if node.get("CPU")), default=1)}


def _with_named_base(case: Case, sources: Sources) -> Case:
    """An adapter's config may name its base by a path of this machine."""
    base = sources.model if sources.named_an_adapter else sources.reference_adapter and sources.reference_model
    named = case.but(name=naming.model_name(case), base=base.source if base else case.base)
    if Path(case.model).exists():  # A folder of the hub's cache stands for one of its snapshots.
        named = named.but(model=(sources.adapters[0] if sources.named_an_adapter else sources.model).source)
    return named


def _pack(checkpoint: Checkpoint) -> Parcel:
    import ray

    files = {}
    for name in (name for name in checkpoint.files if (checkpoint.folder / name).is_file()):
        with (checkpoint.folder / name).open("rb") as file:
            files[name] = [ray.put(chunk) for chunk in iter(lambda file=file: file.read(_CHUNK), b"")]  # type: ignore[misc]
    return cache.digest(checkpoint.fingerprint, checkpoint.files), bool(checkpoint.gguf), files


def _unpack(source: str, parcel: Parcel) -> str:
    import ray

    key, is_file, files = parcel
    name = Path(source).name

    def build(folder: Path) -> None:
        (folder / name).mkdir()
        for file_name, chunks in files.items():
            with (folder / name / file_name).open("wb") as file:
                file.writelines(ray.get(chunk) for chunk in chunks)

    folder = cache.entry("shipped", cache.digest(key, name), build) / name
    return str(folder / name if is_file else folder)


def _run_on_node(case: Case, parcels: dict[str, Parcel]) -> Finished:
    here = {source: _unpack(source, parcel) for source, parcel in parcels.items()}
    moved = {name: here.get(getattr(case, name), getattr(case, name)) for name in ("model", "base", "reference")}
    with Session() as session:
        done = session.run(case.but(**moved, adapters=tuple(here.get(path, path) for path in case.adapters)))
    there = {path: source for source, path in here.items()}
    checkpoints = tuple(found.but(source=there.get(found.source, found.source)) for found in done.result.checkpoints)
    return Finished(done.result.but(checkpoints=checkpoints), done.log)


def _as_asked(done: Finished, case: Case) -> Finished:
    stored = naming.without_secrets(case)
    return Finished(done.result.but(case=stored, command=naming.command_for(stored)), done.log)
