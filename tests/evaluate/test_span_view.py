"""The report's views of spans in headless Chromium: on made-up predictions, and on a real run."""

import json
import shutil

import polars as pl
import pytest
from selenium.webdriver import Keys

from probestack import Detector, open_store
from probestack.cli import main
from probestack.evaluate import evaluate_probes
from probestack.evaluate.report.blocks import parts_of
from probestack.evaluate.report.downloads import Origin
from probestack.evaluate.report.rendering import render_page
from probestack.evaluate.report.sections import Section
from probestack.evaluate.report.span_answers import span_list
from probestack.evaluate.report.span_runs import span_charts
from probestack.evaluate.spans.comparison import measure_spans
from tests.support.browser import (
    cells,
    chromium,
    each,
    emulating,
    explained_terms,
    open_report,
    texts,
)
from tests.support.latex import assert_fits_the_page
from tests.support.span_predictions import characters, made_up_predictions

MARKUP = "</script><b>{{ 7 }}</b> <img src=x onerror=\"document.title='ran'\"> &amp;\r\n"
ROWS = (
    made_up_predictions(12)
    .with_columns(pl.col("response", "context", "question", "writer") + MARKUP + "x" * 200)
    .with_columns(pl.col("context") + "\n" * 60 + "last")
)
TEST = ROWS.filter(split="test").rows_by_key("id", named=True, unique=True)
# This gives each row's id and answer, and for each code point whether it is underlined or boxed.
READ_ROWS = """return [...document.querySelectorAll('.marked tbody tr')].map(row => {
    const walker = document.createTreeWalker(row.querySelector('.response'), NodeFilter.SHOW_TEXT);
    const marks = [];
    while (walker.nextNode()) {
        const within = tag => !!walker.currentNode.parentElement.closest(tag);
        for (const each of walker.currentNode.data) marks.push([each, within('u'), within('mark')]);
    }
    return [row.querySelector('[data-title=Id]').textContent, marks];
})"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("span-reports")


@pytest.fixture(scope="module")
def browser(folder):
    with chromium(folder / "profile") as browser:
        yield browser


@pytest.fixture(scope="module")
def made_up_report(folder):
    comparison = measure_spans(ROWS)
    parts = parts_of(
        ("Curves", span_charts(comparison)), ("Answers", [span_list(comparison.tested)])
    )
    section = Section("Made up", Origin("made-up", "", {}), parts, verdict=comparison.verdict)
    (folder / "report.html").write_text(render_page("Spans", {"store-1": section}, ""), "utf-8")
    return folder / "report.html"


@pytest.fixture(scope="module")
def real_report(folder, span_folder):
    """The report of a span run and of its copy, whose store has the same name."""
    stores = span_folder / "store", shutil.copytree(span_folder / "store", folder / "copy/store")
    outputs = "--out", folder / "real.html", "--tables", folder / "tables"
    main(["report", *map(str, [*stores, *outputs])])
    return folder / "real.html"


def showing(browser, report):
    if browser.current_url != report.as_uri():
        open_report(browser, report)
    yield browser
    assert browser.get_log("browser") == []


@pytest.fixture
def page(browser, made_up_report):
    yield from showing(browser, made_up_report)


@pytest.fixture
def real(browser, real_report):
    yield from showing(browser, real_report)


def test_exactly_the_spans_are_marked_and_markup_is_text(page):
    shown = dict(page.execute_script(READ_ROWS))
    assert shown.keys() == TEST.keys()
    for name, marks in shown.items():
        true, found = characters(TEST[name]["spans"]), characters(TEST[name]["found"])
        text = TEST[name]["response"]
        assert marks == [[each, n in true, n in found] for n, each in enumerate(text)]
    row = TEST[next(iter(shown))]
    source = page.find_element("css selector", ".marked .source").get_property("textContent")
    assert source == row["question"] + row["context"]
    assert page.find_elements("css selector", "b, img") == []
    assert len(page.find_elements("css selector", ".chart svg")) == 3


def test_the_keyboard_switches_from_the_worst_misses_to_the_worst_false_alarms(page):
    def errors(first, second):
        rows = (TEST[name] for name, _ in page.execute_script(READ_ROWS))
        return [len(characters(row[first]) - characters(row[second])) for row in rows]

    misses = errors("spans", "found")
    page.find_element("name", "order").send_keys(Keys.DOWN)
    for counts in misses, errors("found", "spans"):
        assert counts == sorted(counts, reverse=True)
        assert counts[0] > counts[-1]
    page.switch_to.active_element.send_keys(Keys.TAB)
    page.switch_to.active_element.send_keys(Keys.TAB)
    assert page.switch_to.active_element.get_attribute("class") == "source"


@pytest.mark.parametrize("view", [{"width": 360, "scheme": "dark"}, {"media": "print"}])
def test_marks_need_no_colour_and_nothing_is_cut_off(page, view):
    def style(selector, name):
        return page.find_element("css selector", selector).value_of_css_property(name)

    with emulating(page, **view):
        assert style(".response u", "text-decoration-line") == "underline"
        assert style(".response mark", "border-top-style") == "solid"
        assert style(".response mark", "color") == style("body", "color")
        assert style(".source", "overflow-y") == ("visible" if "media" in view else "auto")
        assert page.execute_script("return document.body.scrollWidth <= innerWidth")


def test_a_search_scrolls_a_source_to_the_word(page):
    is_seen = """const [{startContainer, startOffset, endContainer, endOffset}] =
            [...CSS.highlights.get("found")].filter(r => r.startContainer.data.includes("\\nlast"));
        const range = new Range();
        range.setStart(startContainer, startOffset);
        range.setEnd(endContainer, endOffset);
        const [word, box] = [range, startContainer.parentNode.closest(".source")]
            .map(each => each.getBoundingClientRect());
        return box.top <= word.top && word.bottom <= box.bottom"""
    search = page.find_element("name", "search")
    search.send_keys("last")
    assert all(each(page, ".source", "e.scrollHeight > 2 * e.clientHeight"))
    assert page.execute_script(is_seen)
    search.send_keys(Keys.BACKSPACE * 4)


def test_a_question_that_opens_its_context_is_shown_once():
    asked = ROWS.with_columns(context=pl.format("{}\n\n{}", "question", "context"))
    for row in span_list(measure_spans(asked).tested).rows:
        assert [row["question"], row["source"]] == [
            TEST[row["id"]][k] for k in ("question", "context")
        ]


def test_a_real_run_shows_the_spans_that_its_detector_finds(real, span_folder):
    real.find_element("css selector", "#store-1 .marked button").click()
    shown = dict(real.execute_script(READ_ROWS))
    rows = open_store(span_folder / "store").samples("split = 'test'")
    found = Detector.load(span_folder / "detector").spans(
        *(rows[name].to_list() for name in ("question", "response", "context"))
    )
    assert (len(shown), len(found) > 5) == (len(rows), True)
    for number, row in enumerate(rows.to_dicts()):
        true, boxed = characters(row["spans"]), characters(found.filter(row=number).to_dicts())
        assert shown[row["id"]] == [
            [c, n in true, n in boxed] for n, c in enumerate(row["response"])
        ]
    assert sorted(texts(real, "#store-1 .source")) == sorted(rows["question"] + rows["context"])


def test_real_runs_lead_with_their_verdicts_and_are_compared(real, span_folder):
    evaluation = evaluate_probes(span_folder / "store")
    span_f1 = f"{evaluation.methods['span_f1'][0]:.3f}"
    assert texts(real, "#store-1 .verdict p") == evaluation.verdict
    assert texts(real, ".figure strong") == [span_f1] * 2
    assert [line[0] for line in cells(real, "#store-1 .spans")] == list(
        evaluation.methods["method"]
    )
    assert "Test sources" in texts(real, ".ranking th")
    _, second = cells(real, ".ranking")
    assert second[2].startswith(span_f1)
    assert second[3] == "+0.000 (+0.000 to +0.000), not clear"
    assert second[4].endswith("all shared: paired")
    assert [line[3].split()[0] for line in cells(real, ".span-transfer")] == [span_f1] * 4
    assert {"span", "F1", "AUROC", "new-words", "best baseline"} <= set(explained_terms(real))


def test_a_real_runs_tables_fit_paper_and_a_narrow_window(real, folder, tmp_path):
    with emulating(real, 360):
        assert each(real, "html", "e.scrollWidth <= e.clientWidth") == [True]
    with emulating(real, 718, media="print"):
        assert max(each(real, "table, svg", "e.getBoundingClientRect().right")) <= 718
    tables = [path.read_text() for path in (folder / "tables").glob("*_*.tex")]
    assert all("tiny-llama on store" in table for table in tables)
    assert_fits_the_page(tables, tmp_path)


def test_the_list_is_bounded_and_keeps_the_worst():
    rows = made_up_predictions(170)
    late = pl.struct(pl.element().struct.field("start", "end") + 50_000)
    is_long = pl.col("id") == rows.filter(pl.col("spans").list.len() > 0, split="test")["id"][-1]
    rows = rows.with_columns(
        context=pl.when(is_long).then(pl.lit("source " * 50_000)).otherwise("context"),
        response=pl.when(is_long).then(pl.lit("字" * 99_000)).otherwise("response"),
        spans=pl.when(is_long).then(pl.col("spans").list.eval(late)).otherwise("spans"),
        found=pl.when(is_long).then(pl.col("found").list.head(0)).otherwise("found"),
    )
    listed, test = span_list(measure_spans(rows).tested), rows.filter(split="test")
    assert len(listed.rows) == 300 < len(test)
    assert max(len(json.dumps(row, ensure_ascii=False)) for row in listed.rows) < 13_000
    missed = [len(characters(a) - characters(b)) for a, b in test["spans", "found"].rows()]
    assert sorted(row["missed"] for row in listed.rows)[-100:] == sorted(missed)[-100:]
    (long,) = (row for row in listed.rows if "more characters" in row["source"])
    parts = [part for piece in long["pieces"] for part in piece["parts"]]
    assert sum(len(text) for text, is_true in parts if is_true) == long["missed"] > 0
