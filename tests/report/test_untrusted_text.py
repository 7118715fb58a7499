import csv
import io
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from llm_parity.report import history, terminal
from llm_parity.report.junit import junit
from llm_parity.report.markdown import summary
from tests.report.hostile import hostile_run


def test_in_the_terminal(tmp_path, capsys):
    terminal.show_report(hostile_run(tmp_path), tmp_path)
    printed = capsys.readouterr().out
    assert "[red]\\x1b]0;title\\x07" in printed
    assert not {"\x1b", "\x07"} & set(printed)


def test_in_markdown(tmp_path):
    page = MarkdownIt("commonmark").enable("table").render(summary(hostile_run(tmp_path)))
    assert "&lt;img" in page
    assert [tag for tag in ("<img", "<a ", "</script", "\x1b", "<h1>h") if tag in page] == []


def test_in_junit(tmp_path):
    suite = ElementTree.fromstring(junit(hostile_run(tmp_path)))
    own = ["testsuite", "testcase", "properties", "property", "failure", "system-out"]
    assert [node.tag for node in suite.iter()] == own
    assert "<img" in suite.find("testcase").get("name")


def test_in_csv(tmp_path):
    history.append(tmp_path / "history", history.rows_of(hostile_run(tmp_path)))
    (row,) = csv.DictReader(io.StringIO(history.as_csv(history.read(tmp_path / "history"))))
    assert row["model"].startswith("'=cmd")
    assert not any(cell.startswith(tuple("=+-@")) or "\x1b" in cell for cell in row.values())
