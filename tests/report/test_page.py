import pytest
from playwright.sync_api import expect

from llm_parity.checkpoints.inspection.codes import file_finding
from llm_parity.checks.verdict import unjudged
from llm_parity.records import run_folder
from llm_parity.records.capture import Failure
from llm_parity.records.evidence import BlockPair, CaseComparison
from llm_parity.records.finding import warning
from llm_parity.report.changes import with_changes
from llm_parity.report.history import rows_of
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


def test_the_first_screen_has_the_version_the_changes_and_what_was_not_covered(opened, tmp_path):
    coverage = passing().coverage.but(longest_sequence=300, not_covered=("Compiled mode. Use --scenario compiled.",))
    good = passing().but(coverage=coverage, settings="a")
    other = good.but(case=good.case.but(engine_args={"max_num_seqs": 8}), settings="b")
    write_page([(tmp_path, night(2, other))], tmp_path / "page.html", night(1, good))
    page = opened("written")
    for words in (good.engine.version, "1 new", "up to 300 tokens", "Compiled mode."):
        expect(page.locator("#overview dd", has_text=words).first).to_be_in_viewport(ratio=1)
    expect(page.locator("#changes")).to_contain_text("It now has max_num_seqs=8.")


def test_a_search_takes_several_words_and_the_level_is_a_filter(opened):
    page = opened()
    page.fill("[name=text]", f" {failing().first_fault}  diverged ")
    expect(page.locator(".case:visible")).to_have_count(1)
    page.select_option("[name=level]", "blocks")
    expect(page.locator(".case:visible")).to_have_count(1)


def test_a_link_to_an_unknown_case_says_so_and_folded_cases_print_a_summary(opened):
    page = opened(link="#case-0000000000")
    expect(page.locator("#unknown-case")).to_be_visible()
    expect(page.locator(".printed").first).to_be_hidden()
    page.emulate_media(media="print")
    expect(page.locator(".printed:visible", has_text=failing().first_fault)).to_have_count(1)


def test_images_and_the_tower_are_drawn(opened, cli, tmp_path):
    folder = SAMPLES.with_name("capture-v6")
    assert cli("judge", folder / "images", "--model", folder / "vision-model", "--out", tmp_path / "run").code == 0
    page = opened([(tmp_path / "run", run_folder.load(tmp_path / "run"))])
    expect(page.locator("figure", has_text="of the vision tower").locator(".first .sign")).to_have_count(1)
    expect(page.locator(".images figcaption")).to_have_text("request 0, 40×30")
    assert page.locator(".images img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 40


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


def with_commit(case, commit):
    return case.but(engine=case.engine.but(commit=commit))


def test_the_merge_of_a_release_keeps_the_nights_changes_on_two_kinds_of_hardware(cli, opened, tmp_path):
    before, now = (
        night(1, with_commit(passing(), "aaaa1111")),
        with_commit(passing().but(verdict="crashed"), "bbbb2222"),
    )
    run_folder.save(tmp_path / "night", with_changes(night(2, now), [rows_of(before)]))
    run_folder.save(tmp_path / "suite", night(3, passing().but(hardware=passing().hardware.but(gpus=("H100",)))))
    cli(
        "report",
        tmp_path / "night",
        tmp_path / "suite",
        "--out",
        tmp_path / "page.html",
        "--summary",
        tmp_path / "s.md",
    )
    page = opened("written")
    expect(page.locator("#changes h2")).to_contain_text("Changes (1) since the run of 2026-01-01 02:00 UTC")
    for place in ("header", "#changes", "#trends"):
        expect(page.locator(place)).to_contain_text("at bbbb2222")
    page.select_option("[name=change]", "newly failing")
    expect(page.locator(".case:visible")).to_have_count(1)
    assert "newly failing" in (tmp_path / "s.md").read_text()


def test_no_change_is_cut_off(opened, tmp_path):
    cases = [passing().but(id=f"case{number}") for number in range(30)]
    now = night(2, *(case.but(verdict="crashed") for case in cases))
    box = opened([(tmp_path, with_changes(now, [rows_of(night(1, *cases))]))]).locator("#changes .scroll")
    assert box.evaluate("box => box.scrollHeight <= box.clientHeight")


def test_the_cause_leads_and_its_command_is_reached_by_tab_and_copied(opened, tmp_path):
    refusal = Failure(verdict="load-failed", message="ValueError: no such module")
    judged = unjudged("engine", refusal, [file_finding("adapter-vocabulary-larger", "It has a new token.")])
    case = passing().but(
        verdict=judged.verdict,
        findings=tuple(judged.findings),
        checks=judged.checks,
        next_step="parity repair a --out b",
    )
    page = opened([(tmp_path, night(1, case))])
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    expect(page.locator(".body > :first-child")).to_contain_text("Cause: It has a new token.")
    expect(page.locator(".body > ul li", has_text="not run")).to_have_count(1)
    for term in (case.format, "plain", "eager", "noise floor"):
        expect(page.locator(".terms b", has_text=term)).to_have_count(1)
    page.locator(".case > summary").focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".diagnosis button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "parity repair a --out b"


def test_the_chart_has_the_findings_own_limit_and_texts_keep_their_spaces(opened, tmp_path):
    case = failing()
    blocks = tuple(block.but(limit=3.5) for block in case.evidence.blocks)
    evidence = case.evidence.but(blocks=blocks, parting=case.evidence.parting.but(engine="a    b", near_tie=False))
    page = opened([(tmp_path, night(1, case.but(evidence=evidence, bisect=None)))])
    expect(page.locator("figure", has_text="Error by layer")).to_contain_text("The limit is 3.5")
    assert "a    b" in page.locator(".body dl").inner_text()


def test_a_near_tie_is_not_shown_as_where_the_texts_part(opened, tmp_path):
    evidence = failing().evidence.but(parting=failing().evidence.parting.but(near_tie=True))
    page = opened([(tmp_path, night(1, failing().but(evidence=evidence, bisect=None)))])
    expect(page.locator(".body")).to_contain_text("Token by token")
    expect(page.locator(".body")).not_to_contain_text("Where the texts part")


def test_on_a_phone_a_tap_reads_its_own_point_and_headers_stay_whole(browser, tmp_path):
    write_page([(SAMPLES / "run", sample_report())], tmp_path / "page.html")
    with browser.new_context(has_touch=True, is_mobile=True, viewport={"width": 360, "height": 700}) as phone:
        page = phone.new_page()
        page.goto(f"{(tmp_path / 'page.html').as_uri()}#{anchor(failing().id)}")
        chart = page.locator("figure", has_text="Error by layer")
        box = chart.locator("svg").bounding_box()
        for share, column in ((0.105, "layer in:"), (0.92, "layer out:")):
            chart.locator("svg").tap(position={"x": box["width"] * share, "y": box["height"] / 2})
            expect(chart.locator("output")).to_contain_text(column)
        assert page.locator("#trends th", has_text="Passed").first.bounding_box()["width"] > 50


def test_filters_find_what_did_not_pass_and_folded_findings_and_a_printout_says_so(opened, tmp_path):
    unsure = passing().but(
        id="unsure", verdict="inconclusive", findings=(warning("layers", "required", "It did not run."),)
    )
    warned = passing().but(id="warned", findings=(warning("text", "sampling-defaults", "It applies top_k."),))
    page = opened([(tmp_path, night(1, passing(), unsure, warned, failing().but(bisect=None)))])
    expect(page.locator(f"#{anchor('unsure')} .why")).to_have_text("It did not run.")
    page.fill("[name=text]", "TOP_K")
    expect(page.locator(".case:visible")).to_have_count(1)
    page.fill("[name=text]", "")
    page.select_option("[name=verdict]", "did not pass")
    expect(page.locator(".case:visible")).to_have_count(2)
    page.goto("data:text/html,elsewhere")
    page.go_back()
    expect(page.locator(".case:visible")).to_have_count(2 if page.input_value("[name=verdict]") else 4)
    page.select_option("[name=verdict]", "did not pass")
    page.emulate_media(media="print")
    expect(page.locator("#filtered")).to_be_visible()


def test_two_engines_stand_in_one_chart(opened, tmp_path):
    blocks = [BlockPair(name=f"block{at}", first=1, second=1 + at, nearer="first" if at else None) for at in range(3)]
    pair = CaseComparison(
        identical=False, first_difference="block1", first_case="other", compared="blocks", blocks=blocks
    )
    page = opened([(tmp_path, night(1, passing().but(evidence=passing().evidence.but(comparison=pair))))])
    chart = page.locator("figure", has_text="Both engines")
    chart.locator("svg").focus()
    expect(chart.locator("output")).to_contain_text("first engine 1, second engine 2, block1")
