import pytest
from playwright.sync_api import expect

from llm_parity.records import run_folder
from llm_parity.report.html import anchor, write_page
from tests.browser import chromium
from tests.report.hostile import hostile_run
from tests.stored import SAMPLES, failing, night, passing, sample_report

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def opened(browser, tmp_path):
    """No page may log an error or ask the network for anything."""
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))

    def open_page(runs=None, link=""):
        if runs != "written":
            write_page(runs or [(SAMPLES / "run", sample_report())], tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri() + link)
        return page

    yield open_page
    page.close()
    assert trouble == []


def test_filters_narrow_the_list_and_a_link_still_opens_its_case(opened):
    page = opened()
    expect(page.locator("h1")).to_contain_text("Fails: diverged")
    page.select_option("[name=verdict]", "diverged")
    expect(page.locator(".case:visible")).to_have_count(1)
    page.fill("[name=text]", "no such words")
    expect(page.locator("#shown")).to_contain_text("0 of")
    page.locator("#matrix a:has(.pass)").first.click()
    expect(page.locator(".case[open] .checks")).to_contain_text("layers: passed")


def test_a_charts_values_are_read_with_the_keyboard(opened):
    case = failing()
    page = opened(link=f"#{anchor(case.id)}")
    block = next(block for block in case.evidence.blocks if block.name == case.first_fault)
    chart = page.locator("figure", has_text="Error by layer")
    expect(chart.locator("svg")).to_contain_text("first fault")
    chart.locator("svg").focus()
    expect(chart.locator("output")).to_contain_text(f"MLP {max(block.prefill, block.decode):g}")
    page.keyboard.press("ArrowRight")
    expect(chart.locator("output")).not_to_contain_text("faulty")
    page.locator("button.token").first.focus()
    expect(page.locator(".text output", has_text="reference:")).to_have_count(1)
    expect(page.locator(".bisect")).to_contain_text("the divergence goes")


def test_it_fits_a_phone_and_has_a_dark_theme(opened):
    page = opened(link=f"#{anchor(failing().id)}")
    page.set_viewport_size({"width": 375, "height": 700})
    expect(page.locator("figure").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 28)")


def test_merged_runs_show_changes_stand_ins_and_what_did_not_run(cli, opened, tmp_path):
    good = passing()
    run_folder.save(tmp_path / "old", night(1, good))
    run_folder.save(tmp_path / "new", night(2, good.but(verdict="crashed"), pending=("big/bin/vllm/float16/plain",)))
    run_folder.save(tmp_path / "more", night(3, good.but(id="small", model="small", stand_in_for="Llama-2")))
    assert (
        cli(
            "report",
            tmp_path / "new",
            tmp_path / "more",
            "--baseline",
            tmp_path / "old",
            "--out",
            tmp_path / "page.html",
        ).code
        == 0
    )
    page = opened("written")
    for place, words in (
        ("#changes", "newly failing"),
        ("#matrix", "not run"),
        ("#matrix", "stand-in"),
        ("header", "STAND-IN"),
    ):
        expect(page.locator(place)).to_contain_text(words)


def test_untrusted_text_stays_text(opened, tmp_path):
    page = opened([(tmp_path, hostile_run(tmp_path))])
    expect(page.locator(".body pre").last).to_contain_text("<img src=x")
    assert (page.locator("img").count(), page.locator("script").count(), page.evaluate("window.pwned")) == (0, 1, None)
