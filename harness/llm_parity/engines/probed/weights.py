"""The weights of a model that a worker has loaded, as its probes show them."""

import contextlib
from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from llm_parity.engines.probed import weight_probes
from llm_parity.engines.probed.connection import Connection
from llm_parity.engines.probed.kernels import kernels_in
from llm_parity.engines.probed.taps import ProbedTaps
from llm_parity.engines.probed.weight_probes import PlannedProbe
from llm_parity.engines.protocol import Audit, AuditLimits, ChosenKernel, ProbeFailure
from llm_parity.records.internals import Internals
from llm_parity.records.trace import Reload
from llm_parity.system import cache
from llm_parity.worker.parity_worker.messages import ReloadWeights
from llm_parity.worker.parity_worker.probes.messages import (
    CheckWeightProbes,
    MultiplyMatrix,
    MultiplySample,
    NotApplicable,
    ProbeWeights,
)


class ProbedWeights:
    def __init__(self, connection: Connection, taps: ProbedTaps, picked_columns: int = 0) -> None:
        """Of each matrix, `picked_columns` are read value by value."""
        self._connection, self._taps, self._picked_columns = connection, taps, picked_columns
        self._deployment = connection.deployment

    @cached_property
    def _probes(self) -> list[PlannedProbe]:
        return list(weight_probes.of_weights(self._connection.pairing))

    @property
    def _matrices(self) -> list[PlannedProbe]:
        return [probe for probe in self._probes if isinstance(probe.request, MultiplyMatrix)]

    @cached_property
    def audit_limits(self) -> AuditLimits:
        pairing = self._connection.pairing
        call = CheckWeightProbes([probe.request for probe in self._probes], self._deployment.config.ranks)
        not_applicable = {
            name
            for replies in self._connection.probe(call, "probing its weights")
            for probe, reply in zip(self._probes, replies, strict=True)
            if isinstance(reply, NotApplicable)
            for name in probe.sizes
        }
        return weight_probes.limits_of(pairing, self._probes, not_applicable)

    @cached_property
    def kernels(self) -> list[ChosenKernel]:
        pairing = self._connection.pairing
        declared, samples = kernels_in(pairing), defaultdict(list)
        modules = [(probe, probe.request.module) for probe in self._matrices]
        if probes := [replace(probe, request=MultiplySample(name)) for probe, name in modules if name in declared]:
            for sample in self._run(probes).internals.weights:
                if sample.rank == 0:
                    samples[pairing.places[sample.tensor].module].append(sample)
        return [ChosenKernel(kernel, samples[module]) for module, kernel in declared.items()]

    def audit(self, positions: list[int]) -> Audit:
        probes = self._probes
        if self._picked_columns:
            probes = [probe.with_picked(self._picked_columns) for probe in probes]
            probes += weight_probes.of_expert_values(self._connection.pairing)
        rotaries = [PlannedProbe(request, {block: 0}) for block, request in self._taps.rotary_probes.items()]
        audit = self._run(probes + rotaries, positions)
        matrices = [replace(probe, exact=min(self._picked_columns, 1)) for probe in self._matrices]
        for adapter in range(len(self._deployment.adapters)):
            added = self._run(matrices, adapter=adapter)
            audit.internals.weights.extend(added.internals.weights)
            audit.failures.extend(added.failures)
        return audit

    def reload(self) -> Reload:
        """Have the engine reload from the deployment's files, and return which of its tensors changed."""
        used_before, stored_before = self._fingerprints()
        self._connection.call(ReloadWeights(str(self._deployment.model.folder)), "reloading its weights")
        used, stored = self._fingerprints()
        unchanged = {name for name in used_before if used_before[name] == used.get(name)}
        only_stored = {name for name in unchanged & stored.keys() if stored_before.get(name) != stored[name]}
        return Reload(len(used) - len(unchanged), tuple(sorted(unchanged)), tuple(sorted(only_stored)))

    def _fingerprints(self) -> tuple[dict[str, bytes], dict[str, bytes]]:
        """Return, by tensor, how the engine's kernel answers a probe, and how the parameter itself does."""
        used: dict[str, bytes] = {}
        with contextlib.suppress(ProbeFailure):  # The audit fails in the same way, and says so.
            used = weight_probes.fingerprints(self._run(self._probes).internals)
            by_parameter = [
                replace(probe, request=MultiplyMatrix(probe.request.module, by_parameter=True))
                for probe in self._matrices
            ]
            return used, weight_probes.fingerprints(self._run(by_parameter).internals)
        return used, {}

    def _run(self, probes: list[PlannedProbe], positions: list[int] | None = None, adapter: int | None = None) -> Audit:
        from safetensors.torch import load

        audit, requests = Audit(Internals([], [])), [probe.request for probe in probes]
        with cache.scratch() as folder:
            call = ProbeWeights(requests, self._deployment.config.ranks, str(folder), positions or [], adapter)
            for rank in self._connection.probe(call, "probing its weights"):
                weight_probes.add_replies(audit, probes, call, rank, load((folder / rank.file).read_bytes()))
        return audit
