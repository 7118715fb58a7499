"""Spreads cases over a Ray cluster. Nodes share no disk: checkpoints and results travel as objects."""

import contextlib
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.sources import Sources
from llm_parity.engines.registry import config_of
from llm_parity.engines.servers.client import KEY_VARIABLE
from llm_parity.errors import InputError, SetupError, describe
from llm_parity.pipeline.case import run_case
from llm_parity.pipeline.outcomes import Finished, not_started
from llm_parity.pipeline.planning import naming
from llm_parity.pipeline.planning.sources import resolve
from llm_parity.pipeline.session import Session
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.system import cache

_CHUNK = 64 * 2**20
_RETRIES = 3
Parcel = tuple[str, bool, dict[str, list[Any]]]
"""A checkpoint's fingerprint, whether it is one file, and each file's chunks."""
Resources = dict[str, float]


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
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
        yield ray
    finally:
        ray.shutdown()


def most_gpus(address: str) -> int:
    """Return the most GPUs on one node, whether it is running or the autoscaler would start it."""
    with _connected(address) as ray:
        return int(max((node.get("GPU", 0) for node in (*_running_nodes(ray), *_nodes_on_demand(ray))), default=0))


def on_cluster(address: str, cases: list[Case]) -> Generator[Finished, None, None]:
    with _connected(address) as ray:
        # A process for each case, so that nothing holds a GPU once Ray has given it to another.
        task = ray.remote(max_calls=1, max_retries=_RETRIES)(_run_on_node)
        on_demand = _nodes_on_demand(ray)
        nodes, credentials = [*_running_nodes(ray), *on_demand], _credentials()
        parcels: dict[str, Parcel] = {}
        running = {}
        for case in cases:
            sources = resolve(case, download=False)
            local = {c.source: c for c in sources.all if Path(c.source).exists()}
            parcels |= {source: _pack(checkpoint) for source, checkpoint in local.items() if source not in parcels}
            needs = _needs(case, nodes)
            options = task.options(num_cpus=needs.get("CPU", 1), num_gpus=needs.get("GPU", 0))
            shipped = {source: parcels[source] for source in local}
            running[options.remote(_with_named_base(case, sources), shipped, credentials)] = (case, needs)
        while running:
            for reference in ray.wait(list(running), timeout=10)[0]:
                case, _ = running.pop(reference)
                try:
                    yield _as_asked(ray.get(reference), case)
                except ray.exceptions.RayError as error:
                    yield not_started(case, f"The cluster could not run it: {describe(error)}")
            nodes = [*_running_nodes(ray), *on_demand]
            for reference, (case, needs) in list(running.items()):
                if not any(all(node.get(name, 0) >= count for name, count in needs.items()) for node in nodes):
                    ray.cancel(reference)
                    del running[reference]
                    yield not_started(case, f"No node of the cluster has what the case needs: {needs}.")


def identities(address: str, cases: list[Case]) -> list[EngineIdentity]:
    """Return the engine that a node would run for each case. Unknown where no node says in time."""
    with _connected(address) as ray:
        task, nodes = ray.remote(max_calls=1)(_identify_on_node), [*_running_nodes(ray), *_nodes_on_demand(ray)]
        known: dict[str, EngineIdentity] = {}
        keys = [cache.digest(case.engine, case.engine_python, case.engine_env, case.launch) for case in cases]
        for key, case in dict(zip(keys, cases, strict=True)).items():
            needs = _needs(case, nodes)
            asked = task.options(num_cpus=needs.get("CPU", 1), num_gpus=needs.get("GPU", 0)).remote(case)
            try:
                known[key] = ray.get(asked, timeout=case.timeout)
            except ray.exceptions.RayError:
                known[key] = EngineIdentity(name=naming.engine_name(case))
        return [known[key] for key in keys]


def _identify_on_node(case: Case) -> EngineIdentity:
    with Session() as session:
        return session.engines.identify(case)


def _running_nodes(ray: Any) -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _nodes_on_demand(ray: Any) -> list[Resources]:
    """Return the kinds of node that the autoscaler may start. Only a process within the cluster can ask."""

    def ask() -> list[Resources]:
        from ray._private.state import state

        config = state.get_cluster_config()
        return [dict(group.resources) for group in config.node_group_configs if group.max_count] if config else []

    try:
        return list(ray.get(ray.remote(num_cpus=0)(ask).remote(), timeout=120))
    except ray.exceptions.RayError as error:
        raise SetupError(f"The Ray cluster did not say which nodes it has: {describe(error, 200)}") from None


def _needs(case: Case, nodes: list[Resources]) -> Resources:
    """Return the resources that a case takes. On CPUs an engine uses all of a node."""
    if any(node.get("GPU") for node in nodes):
        return {"GPU": config_of(case).gpu_count}
    return {"CPU": min((node["CPU"] for node in nodes if node.get("CPU")), default=1)}


def _credentials() -> dict[str, str]:
    """Return the keys that a task needs.

    They travel as an argument of the task, since Ray shows a task's environment in its dashboard and logs.
    """
    from huggingface_hub import get_token

    keys = {"HF_TOKEN": get_token(), KEY_VARIABLE: os.environ.get(KEY_VARIABLE)}
    return {name: value for name, value in keys.items() if value}


def _with_named_base(case: Case, sources: Sources) -> Case:
    """Return the case with its base named. An adapter's config may name its base by a path of this machine."""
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


def _run_on_node(case: Case, parcels: dict[str, Parcel], credentials: dict[str, str]) -> Finished:
    os.environ.update(credentials)
    here = {source: _unpack(source, parcel) for source, parcel in parcels.items()}
    paths = {name: getattr(case, name) for name in ("model", "base", "reference")}
    moved: dict[str, Any] = {name: here.get(path, path) for name, path in paths.items()}
    with Session() as session:
        done = run_case(session, case.but(**moved, adapters=tuple(here.get(path, path) for path in case.adapters)))
    there = {path: source for source, path in here.items()}
    checkpoints = tuple(
        provenance.but(source=there.get(provenance.source, provenance.source)) for provenance in done.result.checkpoints
    )
    return Finished(done.result.but(checkpoints=checkpoints), done.log)


def _as_asked(done: Finished, case: Case) -> Finished:
    stored = naming.without_secrets(case)
    return Finished(done.result.but(case=stored, command=naming.command_for(stored)), done.log)
