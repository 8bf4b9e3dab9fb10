"""The report, in headless Chromium. The tests share one browser, with a tab for each report."""

import re
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import polars as pl
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select
from sklearn.metrics import cohen_kappa_score

from probestack import open_store
from probestack.evaluate import evaluate_probes
from tests.support.browser import (
    cells,
    chromium,
    each,
    emulating,
    explained_terms,
    open_report,
    texts,
    wait_for_charts,
)
from tests.support.latex import assert_fits_the_page
from tests.support.reports import MARKED, MARKUP, write_comparison, write_tasks
from tests.support.stores import saved_scores

TITLES = [f"tiny-llama on {MARKED}", "tiny-llama on plain (2)", "tiny-llama on plain (3)"]
NAMES = [TITLES[0], f"{TITLES[1]} under one", f"{TITLES[2]} under two"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model, trained_store):
    folder = tmp_path_factory.mktemp("report")
    write_comparison(folder, tiny_model, trained_store)
    return folder


@pytest.fixture(scope="module")
def browser(folder, tiny_model):
    with chromium(folder / "profile") as driver:
        write_tasks(folder, tiny_model)
        requested, stores = (
            open_report(driver, folder / "stores.html"),
            driver.current_window_handle,
        )
        driver.switch_to.new_window("tab")
        open_report(driver, folder / "tasks.html")
        tasks = driver.current_window_handle
        yield SimpleNamespace(driver=driver, requested=requested, stores=stores, tasks=tasks)


def tab(browser, handle):
    browser.driver.switch_to.window(handle)
    yield browser.driver
    reset = """for (const form of document.querySelectorAll("form.controls")) {
        if (!form.elements.search.value && !form.elements.kind.value) continue;
        form.reset();
        form.elements.search.dispatchEvent(new Event("input", {bubbles: true}));
    }"""
    browser.driver.execute_script(reset)
    assert browser.driver.get_log("browser") == []


@pytest.fixture
def page(browser):
    yield from tab(browser, browser.stores)


@pytest.fixture
def tasks(browser):
    yield from tab(browser, browser.tasks)


def controls(page, section):
    return page.find_elements("css selector", f"{section} .answers :is(input, select, button)")


def search_for(page, section, words):
    """Type a search, and return the number of rows that it finds."""
    controls(page, section)[0].send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE, words)
    return int(texts(page, f"{section} output")[0].split()[0])


def test_it_loads_nothing_and_holds_no_path(page, browser, folder):
    requested = {url for url in browser.requested if not url.startswith("data:")}
    assert requested == {(folder / "stores.html").as_uri()}
    assert str(folder) not in (folder / "stores.html").read_text()


def test_markup_in_questions_and_answers_is_text(page):
    for column in "td:nth-child(1)", "td:nth-child(2) > .tokens", "td:nth-child(3)":
        assert texts(page, f"#store-1 .answers {column}")[:5] == MARKUP
    assert set(MARKUP) <= set(texts(page, "#store-1 .breakdown td"))
    assert texts(page, "h2")[1:4] == NAMES
    assert "ran" not in page.title.split()
    assert texts(page, "b, img") == []


def test_a_section_leads_with_its_verdict_and_has_the_evaluations_figures(page, folder):
    evaluation = evaluate_probes(folder / "one/plain")
    assert texts(page, "#store-2 > header + .verdict p") == evaluation.verdict
    shown = texts(page, "#store-2 .methods td:nth-child(2)")
    assert shown == [f"{auroc:.3f}" for auroc in evaluation.methods["auroc"]]
    row = evaluation.thresholds.row(by_predicate=pl.col("max_error") == 0.25, named=True)
    (line,) = (line for line in cells(page, "#store-2 .thresholds") if line[0] == "25%")
    assert (line[2].split()[0], line[-1]) == (str(row["answers"]), "--max-error 0.25")
    assert "10%" in texts(page, "#store-2 .thresholds td:first-child")


def test_every_chart_is_drawn_with_its_data(page):
    counted = "[e.querySelector('h4').textContent, e.querySelectorAll('.role-mark > *').length]"
    marks = dict(each(page, "#across-stores .chart, #store-2 .chart", counted))
    assert list(marks) == [
        "From one store to another",
        "Risk and coverage",
        "ROC",
        "Calibration",
        "Layers, by component and position",
        "Attention heads",
        "Stopping early",
    ]
    assert min(marks.values()) >= 4
    assert len(texts(page, "#store-2-thresholds [stroke-dasharray='4,4']")) == 3
    assert len(texts(page, "#store-2-sites [aria-roledescription='rect mark']")) == 4 * 3 * 4


def test_legends_have_their_colours_which_are_the_same_in_every_store(page):
    entries = """[e.parentNode.textContent, ...(({fill, stroke, strokeWidth}) => [
        parseFloat(strokeWidth) && stroke != "none" ? stroke : fill, parseFloat(strokeWidth)
            || e.getBoundingClientRect().height])(getComputedStyle(e.firstChild))]"""
    shown = each(page, ".role-legend-symbol", entries)
    assert all(colour.startswith("rgb(") and thickness for _, colour, thickness in shown)
    colours = {(name, colour) for name, colour, _ in shown}
    names = "MA", "PE", "attention", "fused", "fused-early", "mlp", "residual"
    assert sorted(name for name, _ in colours) == list(names)


def test_tables_look_alike_and_break_no_interval(page):
    assert len(set(each(page, "figure.table", "getComputedStyle(e).whiteSpace"))) == 1
    assert set(each(page, ".interval", "e.getClientRects().length")) == {1}
    assert len(texts(page, ".ranking .interval")) == 5


def test_the_plots_mark_the_sites_of_table_2(page):
    def marked(role):
        labels = each(page, f"#store-2-sites [aria-roledescription={role}]", "e.ariaLabel")
        return [dict(pair.split(": ") for pair in label.split("; ")) for label in labels]

    table = [(row[0].split()[0], row[2], row[3]) for row in cells(page, "#store-2 .sites")]
    rings = [
        (ring["component"], f"layer {ring['layer']}, head {ring['head']}", float(ring["auroc"]))
        for ring in marked("circle")
    ]
    assert len(table) == 12
    layers = texts(page, "#store-2-sites [aria-label^=\"X-axis titled 'Layer'\"] text")
    assert layers == ["0", "1", "2", "Layer"] * 8
    assert sorted((c, site.removesuffix(", head null")) for c, site, _ in rings) == sorted(
        row[:2] for row in table
    )
    shown = sorted(float(row[2]) for row in table)
    assert sorted(auroc for *_, auroc in rings) == pytest.approx(shown, abs=6e-4)
    heads = each(page, "#store-2-sites [stroke=black][aria-label]", "e.ariaLabel")
    found = [re.sub(r"Layer: (\d+); Head: (\d+).*", r"layer \1, head \2", head) for head in heads]
    assert sorted(found) == sorted(site for component, site, _ in table if component == "attention")


def test_like_plots_share_a_scale(page):
    scales = each(
        page, "[id^=store] .chart :is(.role-axis, .role-legend)[aria-label]", "e.ariaLabel"
    )
    for start in "Y-axis titled 'Test AUROC'", "Gradient legend", "Y-axis titled 'Hallucinated am":
        alike = [scale for scale in scales if scale.startswith(start)]
        assert len(alike) > 1
        assert len(set(alike)) == 1


def test_several_stores_are_ranked_first_with_what_else_differs(page, folder):
    assert each(page, "figure", "e.className")[0] == "table ranking"
    ranks = pl.read_csv(folder / "tables/ranking.csv")
    assert ranks["value"].is_sorted(descending=True)
    assert ranks["difference"][1:].to_list() == pytest.approx(
        ranks["value"][1:] - ranks["value"][0]
    )
    lines = cells(page, ".ranking")
    assert [line[0] for line in lines] == [f"#{n} {s}" for n, s in ranks["rank", "store"].rows()]
    headlines = dict(zip(TITLES, texts(page, ".figure strong"), strict=True))
    assert [line[2].split()[0] for line in lines] == [headlines[s] for s in ranks["store"]]
    assert each(page, ".ranking .scroll", "e.scrollWidth == e.clientWidth") == [True]
    assert all(line[4].endswith("shared: paired") for line in lines[1:])
    differences = " ".join(line[-1] for line in lines)
    assert "labels ('noisy')" in differences
    assert "prompt (instruction)" in differences
    verdict = " ".join(texts(page, "#across-stores .verdict p"))
    assert "labels differ ('given' and 'noisy')" in verdict
    assert "prompts differ (in their instruction)" in verdict


def test_like_names_and_decoders_are_told_apart(page):
    stores = cells(page, ".stores.table")
    assert [line[1] for line in stores] == ["", "one", "two", "", ""]
    assert [line[4].split()[0] for line in stores] == ["given"] * 3 + ["greedy", "dola"]
    ((store, *_, against),) = cells(page, ".decoders")
    assert f"Caution: {store} is unfinished." in texts(page, "#across-stores .caution")
    assert (f"5. {store}", f"4. {against}") == (stores[4][0], stores[3][0])


def assert_that_the_bars_stay_in_view(page):
    seen = """const [section] = arguments;
        document.querySelector(`${section} .answers`).scrollIntoView();
        const bar = document.elementFromPoint(innerWidth / 2, 10).closest("header");
        const covered = document.querySelector(`${section} .answers`).getBoundingClientRect().top
            < bar.getBoundingClientRect().bottom;
        return [bar.querySelector("h2").textContent, covered, bar.querySelectorAll(".stores a")];"""
    for number, title in enumerate(NAMES, 1):
        name, covered, links = page.execute_script(seen, f"#store-{number}")
        assert (name, covered) == (title, False)
    assert [link.get_attribute("textContent") for link in links[1:]] == NAMES
    links[2].send_keys(Keys.ENTER)
    assert each(page, "#store-2 h2", "e.getBoundingClientRect().top")[0] == pytest.approx(8, abs=8)


def test_the_stores_name_and_links_stay_in_view(page):
    assert_that_the_bars_stay_in_view(page)


def test_the_transfer_chart_has_whole_names_and_a_legend(page):
    chart = "#across-stores-transfer .chart"
    names = ["".join(name.split()) for name in texts(page, f"{chart} .role-axis-label text")]
    assert names == ["".join(title.split()) for title in TITLES] * 2
    assert texts(page, f"{chart} .role-legend-title") == ["Test AUROC"]
    inside = "e.getBoundingClientRect().left >= e.closest('svg').getBoundingClientRect().left"
    assert all(each(page, f"{chart} text", inside))


def test_the_transfer_matrix_and_the_agreement_of_labels(folder):
    found = pl.read_csv(folder / "tables/transfer.csv")
    across = evaluate_probes(folder / "one/plain", on=folder / MARKED).methods
    cell = found.filter(trained_on=TITLES[1], tested_on=TITLES[0])
    assert cell["auroc"].item() == pytest.approx(across.filter(method="fused")["auroc"].item())
    store = open_store(folder / MARKED)
    for row in pl.read_csv(folder / "tables/1-labels.csv").to_dicts():
        verdicts = (store.samples(labels=row[key])["hallucinated"] for key in ("first", "second"))
        assert row["kappa"] == pytest.approx(cohen_kappa_score(*verdicts))


def test_downloads_name_their_model_and_data_set(page, folder):
    files = dict(each(page, "a[download]", "[e.download, e.href]"))
    assert len(files) == len(texts(page, "a[download]"))
    for name, address in files.items():
        text = unquote(address.partition(",")[2])
        assert text == (folder / "tables" / name).read_bytes().decode()
        assert re.fullmatch(r"tiny-llama[\w.+-]*-on-[\w.+-]*(plain|validation)[\w.+-]*", name)
        assert re.search("tiny-llama|model", text), name
        assert re.search("plain|natural-questions|dola", text), name
    written = pl.read_csv(folder / "tables/tiny-llama-on-plain-3_methods.csv")
    assert written["model", "data_set"].unique().rows() == [("tiny-llama", "plain")]


def test_the_files_and_columns_of_release_1_remain(folder):
    names = "methods", "metrics", "sites", "data", "tokens", "breakdown", "labels"
    for stem in "overview", "transfer", "decoders", *(f"2-{name}" for name in names):
        assert all((folder / f"tables/{stem}.{end}").exists() for end in ("csv", "md", "tex"))
    assert pl.read_csv(folder / "tables/2-probes.csv").columns[:10] == [
        *("kind", "component", "position", "layer", "head", "validation_auroc"),
        *("auroc", "auroc_low", "auroc_high", "macro_f1"),
    ]
    overview = pl.read_csv(folder / "tables/overview.csv")
    assert overview.columns[:5] == ["method", "auroc_1", "auroc_low_1", "auroc_high_1", "auroc_2"]
    key = overview.select("store_3", "model_3", "data_set_3", "labels_3").unique()
    assert key.rows() == [(TITLES[2], "tiny-llama", "plain", "noisy")]


def test_every_table_compiles_within_the_page(folder, tmp_path):
    tables = [path.read_text() for path in (folder / "tables").glob("*_*.tex")]
    assert len(tables) > 20
    assert_fits_the_page(tables, tmp_path)


@pytest.mark.parametrize("report", ["page", "tasks"])
def test_each_acronym_is_explained_where_it_first_appears(request, page, report):
    explained = explained_terms(request.getfixturevalue(report))
    assert {"AUROC", "PE", "F1", "LT"} <= set(explained)


def test_answers_are_searched_filtered_and_sorted(page, folder):
    store = open_store(folder / "one/plain")
    rows = store.samples().with_columns(score=saved_scores(store, "fused")).filter(split="test")
    search, kind, order, _, more = controls(page, "#store-2")
    questions = "#store-2 .answers td:first-child"
    more.click()
    assert texts(page, questions) == rows["question"].to_list()
    search.send_keys('"IS 1"')
    rows = rows.filter(pl.col("question").str.contains("is 1"))
    assert texts(page, questions) == rows["question"].to_list()
    Select(order).select_by_visible_text("Most suspect first")
    assert texts(page, questions)[0] == rows.sort("score")["question"][-1]
    Select(kind).select_by_value("alarm")
    threshold = store.sql("select threshold from probes where kind = 'fused'").item()
    alarms = rows.filter(~pl.col("hallucinated"), pl.col("score") >= threshold)
    assert set(texts(page, questions)) == set(alarms["question"])


def test_a_search_finds_every_word_in_what_is_shown(tasks, folder):
    rows = open_store(folder / "sums").samples("split = 'test'")
    assert search_for(tasks, "#store-2", "hidden") == 0
    assert search_for(tasks, "#store-2", " ODD  what abacus ") == sum(
        "odd" in response for response in rows["response"]
    )
    assert all(each(tasks, "#store-2 .answers details", "e.open"))
    highlighted = "return CSS.highlights.get('found').size"
    assert tasks.execute_script(highlighted) == 3 * len(cells(tasks, "#store-2 .answers"))
    assert search_for(tasks, "#store-2", '"odd what"') == 0
    assert search_for(tasks, "#store-1", "elm CA") == len(
        open_store(folder / "quiz").samples("split = 'test'")
    )


def test_controls_and_rows_agree_after_a_reload_and_after_back(tasks, folder):
    def state():
        values = each(tasks, "#store-2 .controls :is(input[type=search], select)", "e.value")
        return values, cells(tasks, "#store-2 .answers")

    everything = state()
    search, kind, order, *_ = controls(tasks, "#store-2")
    search.send_keys("is 1")
    Select(kind).select_by_value("hallucinated")
    Select(order).select_by_visible_text("Most suspect first")
    chosen = state()
    assert chosen[0] == ["is 1", "hallucinated", "-rank"]
    assert 0 < len(chosen[1]) < len(everything[1])
    tasks.find_element("css selector", "#store-2 a[href='#glossary']").click()
    (folder / "elsewhere.html").write_text("<link rel=icon href=data:,>")
    tasks.get((folder / "elsewhere.html").as_uri())
    for step in tasks.back, tasks.refresh, tasks.back:
        step()
        wait_for_charts(tasks)
        assert state() == chosen


def test_choices_show_their_probabilities_after_the_turns(tasks, folder):
    row = open_store(folder / "quiz").samples("split = 'test'").row(0, named=True)
    first = "#store-1 .answers tbody tr:first-child"
    turns = each(tasks, f"{first} .turn", "({role: e.dataset.role, content: e.textContent})")
    assert turns == row["messages"]
    expected = [
        f"{letter}. {text}{'picked · ' * (letter == row['response'])}{'right · ' * (letter == 'A')}"
        f"{round(probability, 3):.0%}"
        for letter, text, probability in zip(
            "ABC", row["choices"], row["choice_probabilities"], strict=True
        )
    ]
    assert texts(tasks, f"{first} .choice") == expected


def test_thinking_is_folded_and_the_final_answer_stands_apart(tasks, folder):
    response = open_store(folder / "sums").samples("split = 'test'")["response"][0]
    thinking, reply = response.split("> ")
    cell = "#store-2 .answers tbody tr:first-child td:nth-child(2)"
    assert texts(tasks, f"{cell} .tokens") == [f"{thinking}>", reply]
    assert texts(tasks, f"{cell} .final") == re.findall(r"\d+", reply)
    assert "Carry" not in each(tasks, cell, "e.innerText")[0]


def test_long_answers_have_their_sources_and_a_map_for_each_kind_of_head(tasks, folder):
    rows = open_store(folder / "essays").samples("split = 'test'")
    assert texts(tasks, "#store-5 td:first-child details > div") == rows["context"].to_list()
    counted = "[e.querySelector('h4').textContent, e.querySelectorAll('[stroke=black]').length]"
    rings = dict(each(tasks, "#store-5-sites .chart", counted))
    assert rings["Attention heads"] == rings["Attention on the context"] == 1


def test_targets_list_their_rows_with_the_predictions(tasks, folder):
    rows = open_store(folder / "sums").samples("split = 'test'").unnest("input")
    assert [line[3] for line in cells(tasks, "#store-3 .answers")] == rows["topic"][:25].to_list()
    assert texts(tasks, "#store-3-predictions .role-legend-title") == ["Share of the true class"]
    _, kind, order, *_ = controls(tasks, "#store-4")
    Select(kind).select_by_visible_text("Too high")
    Select(order).select_by_visible_text("Largest errors first")
    errors = [float(line[4]) - float(line[3]) for line in cells(tasks, "#store-4 .answers")]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] > 0


def test_the_keyboard_reaches_every_control_and_shows_where_it_is(tasks):
    def press(*keys):
        ActionChains(tasks).send_keys(*keys).perform()
        return tasks.execute_script("""const e = document.activeElement;
            const {left, top, height} = e.getBoundingClientRect();
            const isSeen = e.contains(document.elementFromPoint(left + 4, top + height / 2));
            return [e.name || e.tagName, isSeen && getComputedStyle(e).outlineStyle != "none"]""")

    tasks.find_element("css selector", "a[href='#store-2-answers']").send_keys(Keys.ENTER)
    stops = [press(Keys.TAB) for _ in range(4)]
    assert stops == [[name, True] for name in ("search", "kind", "order", "numbered")]
    press(Keys.SPACE)
    number = "getComputedStyle(e, '::after').content"
    assert re.fullmatch(r'"\d\.\d\d"', each(tasks, "#store-2 td > .tokens span", number)[0])
    assert press(Keys.TAB, Keys.ENTER) == ["SUMMARY", True]
    assert each(tasks, "#store-2 details", "e.open")[0]
    controls(tasks, "#store-1")[-1].send_keys(Keys.ENTER)
    assert tasks.execute_script("return document.activeElement.sectionRowIndex") == 25


def test_a_narrow_window_shows_whole_rows_and_scrolls_only_within_blocks(page):
    with emulating(page, 360):
        assert_that_the_bars_stay_in_view(page)
        assert each(page, "html", "e.scrollWidth <= e.clientWidth") == [True]
        widths = each(page, ":is(.answers, .ranking) td:not(:empty)", "e.clientWidth")
        assert min(widths) > 300
        wide = "e.scrollWidth > e.clientWidth"
        assert not any(each(page, "[id^=store] .chart .scroll, .ranking .scroll", wide))
        assert all(each(page, ".scroll", f"({wide}) == (e.tabIndex == 0)"))
        says_so = "getComputedStyle(e, '::before').content.includes('Scroll')"
        assert each(page, ".scroll", says_so) == each(page, ".scroll", wide)


def least_contrast(page):
    """Return WCAG's contrast of the faintest text, and the page's own luminance."""
    colours = """(() => {
        let holder = e;
        const behind = () => getComputedStyle(holder).backgroundColor;
        while (behind().startsWith("rgba")) holder = holder.parentElement;
        return [getComputedStyle(e)[e.matches("text") ? "fill" : "color"], behind()].join();
    })()"""
    selector = "body, h2, h3, p, a, td, dt, dd, output, select, summary, [class*=role-axis] text"
    pairs = dict.fromkeys(each(page, f"{selector}, .role-legend text", colours))
    channels = np.array([re.findall(r"\d+", pair) for pair in pairs], float).reshape(-1, 2, 3) / 255
    linear = np.where(channels < 0.04, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    luminance = linear @ [0.2126, 0.7152, 0.0722]
    return ((luminance.max(1) + 0.05) / (luminance.min(1) + 0.05)).min(), luminance[0, 1]


@pytest.mark.parametrize(("scheme", "is_dark"), [("light", False), ("dark", True)])
def test_text_is_legible_in_either_scheme(tasks, scheme, is_dark):
    with emulating(tasks, scheme=scheme):
        contrast, background = least_contrast(tasks)
    assert contrast >= 4.5
    assert (background < 0.1) == is_dark


def test_print_is_light_and_cuts_nothing_off(page):
    # This is the width of A4 paper between Chromium's margins.
    with emulating(page, 718, "dark", "print"):
        assert least_contrast(page)[1] == 1
        assert max(each(page, "table, svg", "e.getBoundingClientRect().right")) <= 718
        assert not any(each(page, "nav, .controls, .downloads", "e.checkVisibility()"))
        assert all(each(page, "h2, output, .terms", "e.checkVisibility()"))
