"""The report, in headless Chromium."""

import shutil
from urllib.parse import unquote

import polars as pl
import pytest
from selenium.webdriver.support.select import Select
from sklearn.metrics import cohen_kappa_score

from probestack import open_store
from probestack.cli import main
from probestack.evaluate import evaluate_probes
from probestack.train import train_probes
from tests.support.browser import chromium, open_report
from tests.support.stores import extract_here, labelled_questions, saved_scores

MARKUP = [
    "<script>document.title = 'ran'</script>",
    "</script><b id=bold>x</b>",
    "{{ 7 * 7 }} {% if x %}",
    "<!-- <script>",
    "<img src=x.png onerror=\"document.title = 'ran'\"> &amp; \u2028 é",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model, trained_store):
    folder = tmp_path_factory.mktemp("report")
    marked = pl.DataFrame({"question": MARKUP, "said": MARKUP, "answer": MARKUP, "topic": MARKUP})
    marked = marked.with_columns(id="question", wrong=True, split=pl.lit("test"))
    plain = labelled_questions(400)[280:].with_columns(split=pl.Series(["train", "test"] * 60))
    stores = [folder / "<b>{{ 7 }}", shutil.copytree(trained_store, folder / "plain")]
    positions = ("last", "prompt_last", "least_likely", "max", "tokens")
    extract_here(
        tiny_model, pl.concat([marked, plain], how="diagonal"), stores[0], positions=positions
    )
    train_probes(stores[0], positions="last", workers=1)
    outputs = "--out", folder / "report.html", "--tables", folder / "tables"
    main(["report", *map(str, [*stores, *outputs]), "--by", "topic"])
    return folder


@pytest.fixture(scope="module")
def page(folder):
    with chromium(folder / "profile") as browser:
        browser.requested = open_report(browser, folder / "report.html")
        yield browser


def texts(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
    return page.execute_script(script, selector)


def test_it_loads_nothing_and_logs_no_error(page, folder):
    requested = {url for url in page.requested if not url.startswith("data:")}
    assert requested == {(folder / "report.html").as_uri()}
    assert page.get_log("browser") == []
    assert str(folder) not in (folder / "report.html").read_text()


def test_markup_in_questions_and_answers_is_text(page):
    cells = "#store-1 .answers td:nth-child({})"
    for column in 1, 3:
        assert texts(page, cells.format(column))[:5] == MARKUP
    assert [
        text.strip()[: len(m)]
        for text, m in zip(texts(page, cells.format(2)), MARKUP, strict=False)
    ] == MARKUP
    assert set(MARKUP) <= set(texts(page, "#store-1 .breakdown td"))
    assert "tiny-llama on <b>{{ 7 }}" in texts(page, "h2")
    assert "ran" not in page.title.split()
    assert texts(page, "b, img") == []


def test_the_verdict_comes_first_and_the_figures_are_the_evaluations(page, folder):
    evaluation = evaluate_probes(folder / "plain")
    assert texts(page, "#store-2 .verdict p") == evaluation.verdict
    shown = texts(page, "#store-2 .methods td:nth-child(2)")
    assert shown == [f"{auroc:.3f}" for auroc in evaluation.methods["auroc"]]


def test_every_chart_is_drawn_with_its_data(page):
    marks = page.execute_script(
        """return [...document.querySelectorAll('#across-stores .chart, #store-2 .chart')].map(
            f => [f.querySelector('h3').textContent, f.querySelectorAll('.role-mark > *').length]
        )"""
    )
    assert [title for title, _ in marks] == [
        "Transfer",
        "Layers, by component and position",
        "Attention heads",
        "Stopping early",
        "ROC",
        "Calibration",
        "Risk and coverage",
    ]
    assert min(n for _, n in marks) >= 4
    assert len(texts(page, "#store-2 .side-by-side [stroke-dasharray='4,4']")) == 3
    assert dict(marks)["Attention heads"] == 4 * 3 * 4


def test_answers_are_searched_filtered_and_sorted(page, folder):
    store = open_store(folder / "plain")
    rows = store.samples().with_columns(score=saved_scores(store, "fused")).filter(split="test")
    search, kind, order, more = page.find_elements(
        "css selector", "#store-2 .answers :is(input, select, button)"
    )
    questions = "#store-2 .answers td:first-child"
    more.click()
    assert texts(page, questions) == rows["question"].to_list()
    search.send_keys("IS 1")
    rows = rows.filter(pl.col("question").str.contains("is 1"))
    assert texts(page, questions) == rows["question"].to_list()
    Select(order).select_by_visible_text("Most suspect first")
    assert texts(page, questions)[0] == rows.sort("score")["question"][-1]
    Select(kind).select_by_value("alarm")
    threshold = store.sql("select threshold from probes where kind = 'fused'").item()
    alarms = rows.filter(~pl.col("hallucinated"), pl.col("score") >= threshold)
    assert set(texts(page, questions)) == set(alarms["question"])


def test_tables_download_as_they_are_written(page, folder):
    links = page.find_elements("css selector", "#store-2 a[download]")
    assert len(links) == 7 * 3 + 1
    for link in links:
        written = folder / "tables" / f"2-{link.get_attribute('download')}"
        assert (
            unquote(link.get_attribute("href").partition(",")[2]) == written.read_bytes().decode()
        )


def test_the_transfer_matrix_and_the_agreement_of_labels(folder):
    cells = pl.read_csv(folder / "tables/transfer.csv")
    across = evaluate_probes(folder / "plain", on=folder / "<b>{{ 7 }}").methods
    assert len(cells) == 4
    assert cells["auroc"][2] == pytest.approx(across.filter(method="fused")["auroc"].item())
    store = open_store(folder / "<b>{{ 7 }}")
    for row in pl.read_csv(folder / "tables/1-labels.csv").to_dicts():
        verdicts = (store.samples(labels=row[key])["hallucinated"] for key in ("first", "second"))
        assert row["kappa"] == pytest.approx(cohen_kappa_score(*verdicts))
