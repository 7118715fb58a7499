"""`parity judge`: measures and judges stored captures, into a run folder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llm_parity.checkpoints.find import find, require_weights
from llm_parity.errors import InputError, SetupError
from llm_parity.pipeline import calibration
from llm_parity.pipeline.concluding import conclude, result_of, without_reference
from llm_parity.pipeline.explain.advice import with_advice
from llm_parity.pipeline.outcomes import result_of_unstarted
from llm_parity.pipeline.planning import locating
from llm_parity.pipeline.planning.naming import case_id
from llm_parity.pipeline.reference_holder import ReferenceHolder
from llm_parity.pipeline.run_writer import RunWriter, require_outside
from llm_parity.records import capture_folder, run_folder
from llm_parity.records.capture import Capture, Failure
from llm_parity.records.evidence import Evidence
from llm_parity.records.report import CaseResult, Report
from llm_parity.reference.case_files import CaseFiles
from llm_parity.reference.device import require_device
from llm_parity.system import hardware
from llm_parity.system.progress import Milestone, Say


@dataclass
class CaptureJudge:
    say: Say
    device: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        self._references = ReferenceHolder(self.say)

    def judge_folder(
        self, folder: Path, models: list[str], report: Report, out: Path, on_result: Callable[[CaseResult], None]
    ) -> Report:
        """Judge a folder of captures. Every capture and checkpoint is verified before the first is judged."""
        index = capture_folder.read_index(folder)
        run_folder.require_replaceable(out)
        if self.device:
            require_device(self.device)
        self.say("Verifying the capture and its checkpoints")
        captures = [capture_folder.read_case(folder, name) for name in index.cases]
        if not captures:
            raise InputError(f"{folder} has no finished case. Record it again.")
        named = [require_weights(find(model)) for model in models]
        locating.require_all_used(captures, named)
        files = [
            None if _never_started(capture) else locating.files_of(capture, named, self.trust_remote_code, self.say)
            for capture in captures
        ]
        require_outside(
            out, [checkpoint.source for case_files in files if case_files for checkpoint in case_files.sources.all]
        )
        ids = [case_id(capture.case) for capture in captures]
        report = report.but(title=index.title, hardware=captures[0].hardware, pending=(*ids, *index.pending))
        writer = RunWriter(report, out, say=self.say)
        try:
            for number, (capture, its_files) in enumerate(zip(captures, files, strict=True), 1):
                self.say(Milestone(f"[{number}/{len(captures)}] {case_id(capture.case)}"))
                result = self.judge(capture, its_files) if its_files else result_of_unstarted(capture)
                on_result(writer.add(result, capture.log))
        finally:
            writer.finish()
        return writer.report

    def judge(self, capture: Capture, files: CaseFiles) -> CaseResult:
        """Judge one with the limits of the hardware that made the capture.

        Trust is this user's to give, not the capture's.
        """
        trusted = capture.case.trust_remote_code and self.trust_remote_code
        case = capture.case.but(trust_remote_code=trusted, reference_device=self.device)
        engine_on_gpu = capture.engine.device == "cuda"
        try:
            references = self._references.get(case, files, capture.kernels, engine_on_gpu, tuple(hardware.gpus()))
        except SetupError as error:
            return with_advice(result_of(capture, without_reference(capture, files, str(error)), Evidence()), files)
        return conclude(capture, files, references, calibration.limits_of(capture.calibration), self.say)


def _never_started(capture: Capture) -> bool:
    return isinstance(capture.outcome, Failure) and capture.workload is None
