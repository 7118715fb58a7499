"""The user's running SGLang, as a loaded engine."""

import functools
from typing import Any

from llm_parity.engines.probed.attached import attached_to
from llm_parity.engines.protocol import Deployment, LoadedEngine
from llm_parity.engines.sglang.engine import SglangEngine
from llm_parity.errors import InputError
from llm_parity.records.report import EngineIdentity
from llm_parity.worker.parity_worker.identity import identify_sglang
from llm_parity.worker.parity_worker.messages import Loaded
from llm_parity.worker.parity_worker.sglang.attached import AttachedModel
from llm_parity.worker.parity_worker.sglang.model import loaded_as
from llm_parity.worker.parity_worker.sglang.ranks import run_scheduler_with_probes

NAME = SglangEngine.traits.name
_CHANGE_WHAT_IS_COMPARED = ("tp_size", "pp_size", "dp_size", "kv_cache_dtype", "quantization", "speculative_algorithm")


def attach(llm: Any, lora_request: Any, deployment: Deployment) -> LoadedEngine:
    if lora_request is not None and not isinstance(lora_request, str):
        raise InputError("For SGLang, lora_request is the name that the adapter was loaded under.")
    return attached_to(AttachedModel(llm, lora_request), deployment, identity_of(llm), SglangEngine.behaviour)


def tokenizer_of(llm: Any) -> Any:
    return llm.tokenizer_manager.tokenizer


def require_idle(llm: Any) -> None:
    if llm.run_scheduler_process_func is not run_scheduler_with_probes:
        raise InputError(
            "SGLang runs its model in a process of its own, which the probes cannot reach. "
            "Start it with llm_parity.SglangEngine(...), in place of sglang.Engine(...)."
        )
    if llm.tokenizer_manager.is_pause:
        raise InputError("The engine is paused. Check it once it has its weights back and generates again.")
    if llm.tokenizer_manager.rid_to_state:
        raise InputError("The engine is working on other requests. Check it between steps, when those have finished.")


def is_in_this_process(llm: Any) -> bool:
    return False


def _loaded(llm: Any) -> Loaded:
    return loaded_as(AttachedModel(llm, None), llm.tokenizer_manager)


def dtype_of(llm: Any) -> str:
    return str(_loaded(llm).settings["dtype"])


def arguments_of(llm: Any) -> dict[str, Any]:
    """Return those of its settings that change what is compared, under their names in --engine-arg."""
    loaded, given = _loaded(llm), llm.tokenizer_manager.server_args.resolved_dict()
    arguments = {name: given[name] for name in _CHANGE_WHAT_IS_COMPARED if given.get(name) is not None}
    return arguments | {"disable_cuda_graph": not loaded.compiled, "context_length": loaded.context}


@functools.cache
def _build() -> EngineIdentity:
    return EngineIdentity(name=NAME, **vars(identify_sglang()))


def identity_of(llm: Any) -> EngineIdentity:
    loaded = _loaded(llm)
    return _build().but(device=loaded.device, compiled=loaded.compiled, settings=arguments_of(llm))
