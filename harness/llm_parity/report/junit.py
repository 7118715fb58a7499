"""JUnit XML, for CI systems."""

from xml.etree import ElementTree

from llm_parity.records.finding import FAILURES
from llm_parity.records.report import Report
from llm_parity.report import reach
from llm_parity.report.diagnosis import cause_text, coverage_line, diagnosis
from llm_parity.report.plain_text import one_line


def junit(report: Report) -> bytes:
    suite = ElementTree.Element("testsuite", name=one_line(report.title), timestamp=report.started)

    def add(name: str, seconds: float, outcome: str | None, message: str, text: str = "") -> ElementTree.Element:
        test = ElementTree.SubElement(suite, "testcase", classname="parity", name=one_line(name), time=str(seconds))
        if outcome:
            ElementTree.SubElement(test, outcome, message=one_line(message)).text = text
        return test

    for case in report.cases:
        outcome = "skipped" if case.known_fault else "failure" if case.verdict in FAILURES else "error"
        message = f"{case.verdict}: {cause_text(case)}".removesuffix(": ")
        test = add(case.id, case.seconds, None if case.verdict == "pass" else outcome, message, diagnosis(case))
        properties = ElementTree.Element("properties")
        ElementTree.SubElement(properties, "property", name="level", value=case.coverage.level)
        if longest := case.coverage.longest_sequence:
            ElementTree.SubElement(properties, "property", name="longest_sequence", value=str(longest))
        test.insert(0, properties)
        output = [f"{case.verdict}; {coverage_line(case)}", *reach.lines([case])]
        ElementTree.SubElement(test, "system-out").text = "\n".join(output)
    for name in report.pending:
        add(name, 0, "error", "did not run")
    for item in report.left_out:
        add(item.case, 0, "skipped", f"left out: {item.reason}")
    for change in report.lost_coverage:
        add(f"{change.case} (coverage)", 0, "failure", change.detail)
    suite.set("tests", str(len(suite)))
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    return bytes(ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True))
