"""What quantising costs a case. That is a figure, and no part of its verdict."""

import numpy as np

from llm_parity.measure.cost import measure_cost
from llm_parity.measure.references import References
from llm_parity.records.measurements import Cost, Measurements
from llm_parity.records.workload import Workload
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.reference.spec import ReferenceSpec
from llm_parity.workloads.passages import sample_texts

_TOKENS_OF_A_COPY, _TOKENS_OF_A_FORMAT = 2048, 512
"""A user's own copy may be shipped. A derived format only tests the engine."""


def rounds_activations(spec: ReferenceSpec) -> bool:
    schemes = filter(None, map(spec.engine_weights.quantisation, spec.model.expected))
    return bool(spec.caches) or any(scheme.grid and scheme.activations for scheme in schemes)


def cost_of(
    files: CaseFiles, workload: Workload, references: References, numbers: Measurements, unmodelled: str | None
) -> Cost | None:
    original = references.unquantised
    if unmodelled and (original is None or not files.engine_model.declared):
        # The FP32 reference is the unquantised model here, so only the engine's own outputs show the cost.
        positions = [position for position in numbers.positions if position.kl is not None]
        kl, agrees = np.array([(position.kl, position.margin == 0) for position in positions]).reshape(-1, 2).T
        return Cost(kl, agrees) if positions else None
    if original is None or original.spec.layout is None:
        return None
    count = _TOKENS_OF_A_COPY if files.sources.reference_model else _TOKENS_OF_A_FORMAT
    prompts = [request.token_ids for request in workload.requests if request.part in (None, "prompts")]
    texts = sample_texts(prompts, files.tokenizer.encode, count, original.spec.model.context)
    adapter = min(workload.adapters, default=None)

    def streamed(reference: Reference) -> StreamedReference:
        variant = reference.variant(adapter)
        return variant if isinstance(variant, StreamedReference) else StreamedReference(reference.spec, None, False)

    with computing():
        return references.remembered(
            lambda: measure_cost(streamed(original), streamed(references.fp32), texts), "cost", texts, adapter
        )
