"""Wherever a pass below `blocks` is shown, its level is shown too."""

import pytest

import llm_parity
from llm_parity.records.coverage import Coverage
from llm_parity.report import history, html, terminal
from llm_parity.report.headline import headline
from llm_parity.report.junit import junit
from llm_parity.report.markdown import summary
from tests.stored import night, passing


def run_at(level):
    coverage = Coverage(level=level, positions_asked=256, positions_compared=256)
    return night(1, passing().but(coverage=coverage, metrics={"kl": 0.00123, "token_agreement": 0.97}, log=None))


def shown(report, folder, capsys):
    terminal.show_report(report, folder)
    html.write_page([(folder, report)], folder / "page.html")
    page = (folder / "page.html").read_text()
    return {"terminal": capsys.readouterr().out, "page": page, "markdown": summary(report)}


@pytest.mark.parametrize("level", ["outputs", "text"])
def test_a_lower_level_is_in_every_output(cli, level, tmp_path, capsys):
    report = run_at(level)
    assert headline(report) == ("pass", f"Passes (level: {level})")
    assert [name for name, text in shown(report, tmp_path, capsys).items() if f"pass (level: {level}" not in text] == []
    assert f"level: {level}; positions: 256/256; KL: 0.0012; tokens agree: 97%" in junit(report).decode()
    history.append(tmp_path / "history", history.rows_of(report))
    assert list(llm_parity.history(tmp_path / "history").level) == [level]
    assert f"level: {level}" in cli("history", tmp_path / "history").text


def test_a_pass_of_every_block_needs_no_note_and_shows_its_figures(tmp_path, capsys):
    outputs = shown(run_at("blocks"), tmp_path, capsys)
    assert not any("(level:" in text for text in outputs.values())
    assert all(figure in outputs[name] for name in ("terminal", "markdown") for figure in ("256/256", "0.0012", "97%"))


def test_what_was_covered_and_what_was_not_is_in_every_output(tmp_path, capsys):
    def case(scenario, longest, paths, *left):
        coverage = Coverage(level="blocks", longest_sequence=longest, paths=paths, not_covered=left)
        return passing().but(id=f"model/as-is/vllm/bfloat16/{scenario}", coverage=coverage, log=None)

    short = case("plain", 305, ("batches",), "Drafts left out", "Chunks left out")
    report = night(1, short, case("long", 4358, (), "Drafts left out"))
    for text in shown(report, tmp_path, capsys).values():
        assert "up to 4,358 tokens; batches" in text
        assert ("Drafts left out" in text, "Chunks left out" in text) == (True, False)
    assert b"Covered: sequences of up to 305 tokens; batches.\nNot covered:\n  Drafts left out" in junit(report)
