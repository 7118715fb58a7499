"""Tells a hit from the layers up to the blamed block, which saves the rest of the model and all logits."""

import contextlib

from llm_parity.bisect.fault import Fault
from llm_parity.checks.block_scores import score_blocks
from llm_parity.errors import InputError, SetupError
from llm_parity.measure.first_layers import replay_through
from llm_parity.pipeline.case import conclude_case, prepare_case, record_case, references_of, run_case
from llm_parity.pipeline.planning.prepare import PreparedCase
from llm_parity.pipeline.session import Session
from llm_parity.records.capture import Answers, Capture
from llm_parity.records.case import Case
from llm_parity.records.report import CaseResult
from llm_parity.records.trace import Trace, ranks_in
from llm_parity.system import cache


def screened(session: Session, case: Case, fault: Fault, fresh: bool) -> CaseResult | None:
    """Return None where the fault plainly shows.

    Any other run is measured whole: screening never says that it is gone.
    """
    with contextlib.suppress(InputError, SetupError, OSError, ValueError), cache.scratch() as folder:
        prepared = prepare_case(session, case)
        capture = record_case(session, prepared, folder, fault.scope, fresh)
        return (
            None
            if _is_first_fault(session, prepared, capture, fault.mark)
            else conclude_case(session, prepared, capture)
        )
    return run_case(session, case, fault.scope, fresh).result  # It says what went wrong.


def _is_first_fault(session: Session, prepared: PreparedCase, capture: Capture, block: str) -> bool:
    answers, layout = capture.outcome, prepared.files.sources.original.layout
    if not isinstance(answers, Answers) or not answers.plan.replays_blocks or not layout or block not in layout.blocks:
        return False
    reference, trace = (
        references_of(session, prepared, capture.kernels).fp32,
        Trace(answers.completions, ranks_in(capture.folder)),
    )
    blocks = replay_through(
        reference, capture.workload or prepared.workload, trace, [*answers.plan.taps], layout.layer_of(block) or 0
    )
    faulty = [item for item in score_blocks(blocks, session.limits) if item.is_faulty]
    # A change of scale is judged against all the other layers, so alone it is no evidence here.
    return bool(faulty) and layout.block_of(faulty[0].block.name) == block and bool(faulty[0].pooled)
