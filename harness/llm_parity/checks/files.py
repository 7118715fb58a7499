"""What a case's checkpoints are charged with: what inspection found, and what running them showed."""

from llm_parity.checkpoints.inspection.codes import file_finding
from llm_parity.checks.adapters import lost_to_rounding
from llm_parity.checks.copies import check_copy
from llm_parity.measure.captures import Measured
from llm_parity.records.coverage import Gap, Kernel, Plan
from llm_parity.records.finding import Finding, info, listing, warning

_BEYOND_LORA = {"adapter-extra-changed", "adapter-extra-unchecked", "adapter-vocabulary-larger", "adapter-zero"}
_TOWER = "Only its language model was checked, on text. What it has for other input was not: {}."
_SATURATES = (
    "This CPU lacks VNNI, so the engine's int8 kernel sums pairs of products in 16 bits and cuts off what does not "
    "fit. That adds about as much error as quantising the activations does. It counts as a cost, not as a fault."
)
_TRUNCATES = (
    "The engine cuts keys and values off as it stores them in FP8, and does not round them to nearest. So they are too "
    "small on average, by about 4% in e4m3. It counts as a cost, not as a fault."
)
_KERNEL_WARNINGS = {"saturating": ("kernel-saturates", _SATURATES), "truncating": ("kernel-truncates", _TRUNCATES)}


def check_files(measured: Measured, plan: Plan, dtype: str | None) -> tuple[list[Finding], list[Gap]]:
    copy_findings, gaps = check_copy(measured.copy) if measured.copy else ([], [])
    findings = [*measured.inspection, *_made_up_or_skipped(measured), *copy_findings]
    # A fine-tune that is still in training may be weak yet, and one with other tensors may lie in those.
    if measured.has_weight_files and not any(finding.code in _BEYOND_LORA for finding in measured.inspection):
        findings += lost_to_rounding(measured.numbers, dtype)
    findings += [*_kernel_notes(plan.kernels or ()), *measured.not_finite_tensors]
    if measured.layout and measured.layout.towers and not measured.images:
        findings.append(info("checkpoint", "tower-not-checked", _TOWER.format(listing(measured.layout.towers))))
    return findings, gaps


def _made_up_or_skipped(measured: Measured) -> list[Finding]:
    is_known = any(finding.code == "adapter-key-unmatched" for finding in measured.inspection)
    findings = []
    for report in measured.load_reports:
        for name in report.made_up_tensors[:4]:
            text = f"{name} is in no weight file, so both sides make it up. Download or export the checkpoint again."
            findings.append(file_finding("tensor-missing", text, name))
        if report.skipped_keys and not is_known:
            text = (
                f"PEFT skips {len(report.skipped_keys)} of the adapter's keys, such as {report.skipped_keys[0]}, so "
                "they have no effect. Check their prefix, and target_modules in adapter_config.json."
            )
            findings.append(file_finding("adapter-key-unmatched", text, report.skipped_keys[0]).but(mend=()))
    return findings


def _kernel_notes(kernels: tuple[Kernel, ...]) -> list[Finding]:
    names = dict.fromkeys(kernel.name for kernel in kernels)
    notes = [info("engine", "kernels", f"The engine chose these kernels: {listing(names)}.")] if names else []
    kinds = {kernel.arithmetic for kernel in kernels}
    return notes + [warning("engine", *words) for kind, words in _KERNEL_WARNINGS.items() if kind in kinds]
