"""The statements of repro.py that drive SGLang's Python class, or its server."""

from typing import Any

from llm_parity.engines.protocol import Deployment
from llm_parity.engines.repro.assembling import assembled, engine_quantises
from llm_parity.engines.repro.protocol import NumericFault, ReproCase
from llm_parity.engines.repro.server import ServerStatements
from llm_parity.engines.repro.statements import Statements
from llm_parity.engines.sglang import environments, settings
from llm_parity.records.case import Case
from llm_parity.system import hardware, secrets

_PARTS = (f"{__package__}.names",)


class SglangReproWriter:
    def __init__(self, case: Case) -> None:
        self._on_fallbacks = environments.runs_on_fallbacks(case)

    def script(self, repro: ReproCase) -> str | None:
        # Where its scheduler fails, SGLang kills the script, which then has no exit code of its own.
        if repro.fault is None or (isinstance(repro.fault, NumericFault) and engine_quantises(repro.deployment)):
            return None
        needed = settings.environment(repro.deployment.compiled, repro.deployment.config.ranks, bool(hardware.gpus()))
        return assembled(repro, _SglangStatements(repro, self.arguments(repro.deployment)), needed)

    def arguments(self, deployment: Deployment) -> dict[str, Any]:
        public = secrets.without_withheld(settings.arguments(deployment, self._on_fallbacks))
        return {key: value for key, value in public.items() if key not in ("model_path", "revision")}

    def python(self, case: Case) -> str | None:
        return environments.existing_python(case)


class _SglangStatements(Statements):
    parts = _PARTS

    def _runner(self) -> list[str]:
        workload = self._workload
        options = f"keep_cache={workload.warm_cache!r}, retracts={bool(workload.cache_tokens)!r}"
        if self._adapter_count:
            naming = f"one_name={workload.one_adapter_name!r}, overwritten=scratch.name + '/overwritten'"
            options += f", lora_for=partial(adapter_name, adapters=adapters, {naming})"
        return [f"run = partial(generate, {options})"]

    def _starting(self) -> list[str]:
        named = ", ".join(f"'adapter{number}=' + adapters[{number}]" for number in range(self._adapter_count))
        named += ", 'adapter=' + adapters[0]" if self._workload.one_adapter_name else ""
        others = f"lora_paths=[{named}], **ARGUMENTS" if named else "**ARGUMENTS"
        if self._workload.reloaded:
            return [
                f"llm = EngineWithCalls(model_path=perturbed_copy(served, scratch.name + '/earlier'), {others})",
                "run(llm, REQUESTS)",
                "llm.update_weights_from_disk(served)",
            ]
        model = "served" if self._derived_format else "MODEL, revision=REVISION"
        return [f"llm = EngineWithCalls(model_path={model}, {others})"]

    def _recording(self, module: str) -> list[str]:
        return [
            "rows = TemporaryDirectory()",
            f"recording = RecordingInScheduler(llm, {module!r}, rows.name + '/rows')",
        ]


class SglangServerStatements(ServerStatements):
    parts, sending = _PARTS, ", complete=complete_on_sglang"
