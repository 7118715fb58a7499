"""The statements of repro.py that drive vLLM's Python class."""

from typing import Any

from llm_parity.engines.protocol import Deployment
from llm_parity.engines.repro.assembling import PARTS, assembled, engine_quantises, script_of
from llm_parity.engines.repro.protocol import NumericFault, ReproCase
from llm_parity.engines.repro.statements import ROUNDING_UNITS, Statements
from llm_parity.engines.vllm import environments, settings
from llm_parity.engines.vllm.repro.beyond_text import for_images, for_pooling
from llm_parity.records.case import Case
from llm_parity.system import hardware, secrets


class VllmReproWriter:
    def script(self, repro: ReproCase) -> str | None:
        if isinstance(repro.fault, NumericFault) and engine_quantises(repro.deployment):
            return None
        needed = settings.environment(repro.deployment.compiled, repro.deployment.config.ranks, bool(hardware.gpus()))
        if repro.workload.pooling or repro.workload.with_images:
            write = for_pooling if repro.workload.pooling else for_images
            parts = (PARTS, *_VllmStatements.parts)
            return script_of(parts, repro.case, needed, *write(repro, self.arguments(repro.deployment)))
        return assembled(repro, _VllmStatements(repro, self.arguments(repro.deployment)), needed)

    def arguments(self, deployment: Deployment) -> dict[str, Any]:
        public = secrets.without_withheld(settings.arguments(deployment))
        return {key: value for key, value in public.items() if key not in ("model", "revision", "worker_extension_cls")}

    def python(self, case: Case) -> str | None:
        return environments.existing_python(case)


class _VllmStatements(Statements):
    parts = (f"{__package__}.names",)

    def _runner(self) -> list[str]:
        workload, lines, options = self._workload, [], []
        schedules = [request.schedule for request in workload.requests]
        if self._adapter_count:
            lora_options = ["adapters=adapters"]
            if workload.one_adapter_name:
                lora_options.append("one_name=True")
            if any(schedule.in_place for schedule in schedules):
                lora_options.append("overwritten=scratch.name + '/overwritten'")
            options.append(f"lora_for=partial(lora_request, {', '.join(lora_options)})")
        function = "generate"
        if workload.cache_tokens or any(s.arrives_at or s.aborted or s.step_tokens for s in schedules):
            function = "generate_step_by_step"
            options.append(f"cache_tokens={workload.cache_tokens!r}")
        lines.append(f"run = partial({function}, {', '.join(options)})" if options else f"run = {function}")
        if len(workload.batches()) > 1:
            lines.append(f"run = partial(in_batches, run, keep_cache={workload.warm_cache!r})")
        return lines

    def _starting(self) -> list[str]:
        if self._workload.reloaded:
            return [
                "llm = LLM(perturbed_copy(served, scratch.name + '/earlier'), **ARGUMENTS)",
                "run(llm, REQUESTS)",
                "llm.collective_rpc('reload_weights', kwargs={'weights_path': served})",
                "llm.reset_prefix_cache()",
            ]
        return [f"llm = LLM({'served' if self._derived_format else 'MODEL, revision=REVISION'}, **ARGUMENTS)"]

    def _recording(self, module: str) -> list[str]:
        return [f"(recording,) = llm.apply_model(lambda model: Recording(model, {module!r}))"]

    def _judging_weights(self, fault: NumericFault, source: str) -> list[str]:
        if not (fault.block and self._is_declared):
            return []
        decoded = self._reference(source, "torch.float32", is_exact=True)
        limits = f"{ROUNDING_UNITS[self._dtype]}, {fault.weight_limit!r}"
        return [f"faults += weight_faults(llm, {decoded}, {list(fault.block)!r}, MATRICES, {limits})"]
