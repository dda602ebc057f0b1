"""The report, read in headless Chromium."""

import re
import shutil

import pandas as pd
import pytest
from markupsafe import Markup

import latentprog as lp
from latentprog.plots import page as pages
from tests.horizon.planted import sparse_study, sweep
from tests.plots.samples import AWKWARD, rows_of, swept, with_transcripts

MARKUP = [
    "</script><script>document.title = 'ran'</script>",
    "<img src=x onerror=\"document.title = 'ran'\"><!--<script>",
    "</pre></option></select> &amp; {{ 7 * 7 }} ${7} \\u0041 '\"",
    "line\u2028paragraph\u2029null\x00 emoji \U0001f600\r\n",
    "half \ud83d of a pair",
]
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture(scope="module")
def result():
    # 100 steps of 72 rows are 36,000 generated tokens at a stride of 5.
    long = with_transcripts(swept(), ["total += 1\n"] * 100, rows=72).examples
    result = with_transcripts(swept(), MARKUP)
    result.examples.extend([*long, swept().examples[0]])
    return result


@pytest.fixture(scope="module")
def report(result, tmp_path_factory):
    return result.report(tmp_path_factory.mktemp("report") / "report.html")


@pytest.fixture
def page(browser, report):
    """The open report. It must log no error, and ask for nothing but itself."""
    page = browser.new_page(offline=True)
    faults, requests = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(report.as_uri())
    yield page
    page.close()
    assert faults == []
    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]


def each(page, selector, expression):
    return page.eval_on_selector_all(selector, f"all => all.map(e => {expression})")


def test_the_report_has_the_summary_figures_and_tables(page, result):
    lead, table, notes = result._summary()
    assert each(page, "#section-1 p", "e.textContent") == [*filter(None, lead), *notes]
    assert each(page, "#section-1 th", "e.textContent") == list(table.columns)
    assert each(page, "img", "e.naturalWidth > 0") == [True] * 7
    assert result.horizon("solved").explained_by in page.text_content("#section-2")
    rows = each(page, "tr", "[...e.cells].map(cell => cell.textContent)")
    position = next(row for row in rows if row[-1] == result.baselines["position"])
    for analysis, k, column in (("current", 0, 1), ("pooled", 1, 3), ("matched", 1, 5)):
        cell = rows_of(result, "solved", analysis, "position").iloc[k]
        shown = re.findall(r"[-+]?\d\.\d+", " ".join(position[column : column + 2]))
        names = [f"{name}{end}" for name in ("auc", "lead") for end in ("", "_low", "_high")]
        assert list(map(float, shown)) == pytest.approx(list(cell[names]), abs=0.00501)
    assert ["k_max", "12"] in rows
    assert ["1", *(str(len(part)) for part in result.split[1])] in rows


def test_transcripts_stay_text(page):
    # Code points, as a lone surrogate would not survive the trip out of the browser.
    code_points = "[...e.textContent].map(c => c.codePointAt(0))"
    for selector in (".written span:first-child", ".step details pre"):
        assert each(page, selector, code_points) == [list(map(ord, text)) for text in MARKUP]
    assert page.title() == "Latent programming horizons"
    assert page.locator("#transcript img, #transcript script").count() == 0
    assert each(page, "#run option", "e.textContent")[0] == MARKUP[0]
    assert each(page, "#property option", "e.textContent")[2] == AWKWARD


def test_shading_and_timeline_follow_the_property(page, result):
    steps = result.examples[0].steps
    for index, name, labels in (
        (0, "solved", ["no"] * 2 + ["yes"] * 3),
        (2, AWKWARD, ["unknown"] * 5),
    ):
        page.select_option("#property", index=index)
        values = [p for step in steps for p in step.probabilities[name]]
        assert each(page, ".written span", "Number(e.title)") == values
        colours = each(page, ".written span", "e.style.backgroundColor.match(/[\\d.]+/g)")
        for p, (red, _, blue, *alpha) in zip(values, colours, strict=True):
            assert (int(blue) > int(red)) == (p >= 0.5)
            assert float(*alpha or [1]) == pytest.approx(abs(2 * p - 1), abs=0.005)
        dots = re.findall(r"M([\d.]+) ", page.get_attribute("#rows", "d"))
        assert list(map(float, dots)) == values
        assert each(page, "#steps i", "e.classList[1]") == labels
    assert each(page, "#steps .edit", "e.textContent != ''") == [step.is_edit for step in steps]
    page.select_option("#property", index=1)
    assert "no probe" in page.text_content("#status")
    assert set(each(page, ".written span", "e.style.backgroundColor")) == {""}


@pytest.mark.parametrize("width", [1280, 375])
def test_clicking_a_step_of_a_long_run_scrolls_to_it(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.select_option("#run", index=1)
    assert page.locator(".written span").count() == 7200
    page.locator("#steps button").nth(73).click()
    top = page.locator("#transcript").bounding_box()["y"]
    assert page.locator(".step").nth(73).bounding_box()["y"] == pytest.approx(top, abs=2)
    page.wait_for_selector("#steps button:nth-child(74).in-view")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_output_stands_under_the_label_that_it_reports(page):
    headings = each(page, ".step h3", "e.textContent")
    assert [re.search(r"before this step: label (.)", text)[1] for text in headings] == list(
        "00111"
    )
    above_outputs = each(page, ".step details", "e.previousElementSibling.textContent")
    assert above_outputs == [f"After this step: label {y}" for y in (0, 1, 1, 1, "unknown")]


def test_text_that_no_row_read_is_not_shaded(page):
    assert each(page, ".written", "e.lastChild.nodeName + e.lastChild.data") == ["#textunread"] * 5


def test_a_run_without_text_shows_its_rows_as_cells(page, result):
    page.select_option("#run", index=2)
    values = [p for step in result.examples[2].steps for p in step.probabilities["solved"]]
    assert each(page, ".cells span", "Number(e.title)") == values


def test_the_viewer_shades_the_tokens_that_a_probe_attended_to(browser, tmp_path):
    study = sparse_study(tmp_path / "store", 0, tasks=20)
    result = sweep(*study, 0, probe=lp.AttentionProbe(epochs=4), baselines=False, matched=False)
    page = browser.new_page()
    page.goto(result.report(tmp_path / "report.html").as_uri())
    shares = [share for step in result.examples[0].steps for share in step.attention["solved"]]
    assert each(page, ".cells span", "e.title") == [f"attention {share:.3f}" for share in shares]
    assert "attention" in page.text_content("#legend")
    assert len(re.findall("M", page.get_attribute("#rows", "d"))) == 8


def test_the_policy_stops_a_script_that_got_into_a_page(browser, tmp_path):
    script = Markup("<script>document.title = 'ran'</script>")
    path = pages.write_page(tmp_path / "page.html", "kept", {"A": [script]})
    page = browser.new_page(offline=True)
    page.goto(path.as_uri())
    assert page.title() == "kept"


def test_a_bare_sweep_says_what_it_left_out(tmp_path):
    bare = swept(0, ("solved",), matched=False, baselines=False, layers=(2,))
    text = bare.report(tmp_path / "new" / "report.html").read_text(encoding="utf-8")
    assert "did not look ahead" in text and "baselines=False" in text
    with pytest.raises(IsADirectoryError, match="Name a file"):
        pages.write_page(tmp_path, "title", {})


def test_a_page_escapes_its_text(tmp_path):
    text = "<i>\ud83d"
    blocks = [pages.paragraph(text), pages.preformatted(text)]
    blocks.append(pages.table(pd.DataFrame({"<i>": ["<i>"]}), text))
    written = pages.write_page(tmp_path / "page.html", text, {text: blocks}).read_text("utf-8")
    assert "<i>" not in written and written.count("&lt;i&gt;") == 9
