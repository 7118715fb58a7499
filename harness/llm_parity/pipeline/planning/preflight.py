"""What a case needs of the machine. All of it is known from headers, before the first large download."""

import math
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.engines.lacking import NO_4_BIT_KERNEL
from llm_parity.engines.registry import config_of, traits_of
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.sources import resolve
from llm_parity.records.case import Case
from llm_parity.system import cache, hardware
from llm_parity.system.hardware import GpuNeed

_BESIDE_WEIGHTS = 2**30  # The CUDA context and the smallest KV cache.


def gpu_need(case: Case) -> GpuNeed | None:
    """Return None where the case takes no GPU of this machine. The memory is the least that could do."""
    traits, config = traits_of(case), config_of(case)
    if not hardware.gpus() or not traits.starts_it:
        return None
    named = case.engine_env.get("CUDA_VISIBLE_DEVICES")
    among = None if named is None else tuple(filter(None, map(str.strip, named.split(","))))
    if among == ():
        return None
    if traits.free_gpu_share is None:
        return GpuNeed(config.gpu_count, among=among)
    weights = 0 if config.may_shrink_weights else _loaded_bytes(case)
    return GpuNeed(
        config.gpu_count,
        bytes_each=weights // config.gpu_count + _BESIDE_WEIGHTS,
        share=config.gpu_memory_share or traits.free_gpu_share,
        among=among,
    )


def _loaded_bytes(case: Case) -> int:
    model = resolve(case, download=False).model
    if model.quantisation:
        return model.weight_bytes
    parameters = sum(math.prod(shape) for shape in [t.shape for t in model.stored.values()] or model.expected.values())
    bits = formats.FORMATS[case.format].bits or (32 if case.dtype == "float32" else 16)
    return int(parameters * bits / 8)


def beyond_this_machine(case: Case) -> str | None:
    """Return why a suite or a matrix leaves the case out: it needs more or larger GPUs, or another kind of CPU."""
    if need := gpu_need(case):
        return hardware.too_few_gpus(need)
    if needing := next((name for name in (case.scenario, case.format) if name in traits_of(case).needs_gpu), None):
        return f"This engine needs a GPU for {needing}."
    if case.format in traits_of(case).needs_avx512 and not hardware.has_gpu_or_avx512():
        return NO_4_BIT_KERNEL
    return None


def require_disk(cases: Iterable[Case]) -> None:
    """Require room for all that the cases will download and derive. The two caches may share a disk."""
    downloads: dict[Path, int] = {}
    derived: dict[tuple[str, str], int] = {}
    for case in cases:
        sources = resolve(case, download=False)
        downloads |= {checkpoint.folder: sum(checkpoint.remote_sizes.values()) for checkpoint in sources.all}
        wanted: list[tuple[Checkpoint, str]] = [(sources.model, case.format)]
        if case.reference_format and not sources.original.quantisation:
            wanted.append((sources.original, case.reference_format))
        derived |= {(model.source, name): formats.bytes_to_derive(name, model) for model, name in wanted}
    needs = {**downloads, cache.area("checkpoints"): sum(derived.values())}
    by_disk: Counter[int] = Counter()
    for folder, size in needs.items():
        by_disk[folder.stat().st_dev] += size
    for folder in needs:
        needed, free = by_disk[folder.stat().st_dev], shutil.disk_usage(folder).free
        if needed > free:
            raise InputError(
                f"The downloads and derived formats need {needed / 1e9:.1f} GB, and the disk of {folder} has "
                f"{free / 1e9:.1f} GB free. Free some space (`parity cache prune`), ask for fewer formats, or use "
                "another disk (HF_HOME for downloads, PARITY_CACHE for derived formats)."
            )
