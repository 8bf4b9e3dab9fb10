"""The report's list of long answers with their spans, in headless Chromium."""

import json

import polars as pl
import pytest
from selenium.webdriver import Keys

from probestack.evaluate.report.blocks import parts_of
from probestack.evaluate.report.downloads import Origin
from probestack.evaluate.report.rendering import render_page
from probestack.evaluate.report.sections import Section
from probestack.evaluate.report.span_answers import span_list
from probestack.evaluate.report.span_runs import span_charts
from probestack.evaluate.spans.comparison import measure_spans
from tests.support.browser import chromium, emulating, open_report
from tests.support.span_predictions import characters, made_up_predictions

MARKUP = "</script><b>{{ 7 }}</b> <img src=x onerror=\"document.title='ran'\"> &amp;\r\n"
ROWS = made_up_predictions(12).with_columns(
    pl.col("response", "context", "question", "writer") + MARKUP + "x" * 200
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
def page(tmp_path_factory):
    folder, comparison = tmp_path_factory.mktemp("spans"), measure_spans(ROWS)
    parts = parts_of(
        ("Curves", span_charts(comparison)), ("Answers", [span_list(comparison.tested)])
    )
    section = Section("Made up", Origin("made-up", "", {}), parts, verdict=comparison.verdict)
    (folder / "report.html").write_text(render_page("Spans", {"store-1": section}, ""), "utf-8")
    with chromium(folder / "profile") as browser:
        open_report(browser, folder / "report.html")
        yield browser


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
    assert page.find_elements("css selector", "b, img") == page.get_log("browser") == []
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
