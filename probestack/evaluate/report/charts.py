"""Style the report's charts, and draw those of methods and of transfer, in Vega-Lite."""

from collections.abc import Iterable
from itertools import cycle
from textwrap import fill
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from probestack import metrics
from probestack.evaluate.held_out import RunUnderTest
from probestack.evaluate.measures import REFERENCE
from probestack.evaluate.report.blocks import Chart, Extent
from probestack.evaluate.selection import main_method
from probestack.methods.features import FUSED_EARLY
from probestack.sites import WITH_HEADS

ROWS = alt.NamedData("rows")
SHARED_DOMAIN = alt.ExprRef("extent")
"""The domain of the scale that a chart's `Extent` names."""
INK = "currentColor"
"""The colour of the page's text, so that a chart follows dark mode and print."""
INK_ON_CELLS = "#1f2328"
"""The colour of text on a heat map's cells, which are light on any page."""
_MAX_POINTS = 200
_LONGEST_LABEL_LINE = 22
# This is Okabe and Ito's palette, whose colours colour-blind readers can tell apart.
_COLOURS = ["#1a84c4", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_USUAL_COLOURS = {
    **dict(zip([REFERENCE, "PE", FUSED_EARLY], _COLOURS[1:], strict=False)),
    **dict(zip(["residual", "mlp", *WITH_HEADS], _COLOURS, strict=False)),
}


def styled_chart(
    title: str,
    note: str,
    chart: Any,
    rows: pl.DataFrame,
    extent: Extent | None = None,
    rounded: bool = True,
) -> Chart:
    """Give a chart the report's style, and its `ROWS`."""
    text = {"labelColor": INK, "labelFontSize": 11, "titleColor": INK, "titleFontWeight": "normal"}
    lines = {f"{part}Color": INK for part in ("grid", "domain", "tick")}
    spec = chart.to_dict(validate=False)
    spec["config"] = {
        "font": "system-ui, sans-serif",
        "background": "transparent",
        "view": {"stroke": None},
        "axis": text | lines | {"gridOpacity": 0.12, "domainOpacity": 0.5, "tickOpacity": 0.5},
        "legend": text | {"orient": "top", "title": None, "symbolOpacity": 1, "labelLimit": 0},
        "header": text | {"title": None, "labelFontSize": 12},
        "mark": {"color": _COLOURS[0]},
        "text": {"color": INK},
    }
    numbers = pl.selectors.float().fill_nan(None).cast(float)
    data = rows.with_columns(numbers.round(4) if rounded else numbers).to_dicts()
    spec.setdefault("datasets", {})["rows"] = data
    return Chart(title, note, spec, extent)


def extent_of(scale: str, figures: pl.DataFrame, *also: float) -> Extent:
    """Return the range of a table's figures and of any other numbers, widened to twentieths."""
    values = np.append(figures.to_numpy().astype(float), also)
    low, high = np.floor(20 * np.nanmin(values)) / 20, np.ceil(20 * np.nanmax(values)) / 20
    return Extent(scale, float(min(low, high - 0.05)), float(high))


def shared_domains(charts: Iterable[Chart]) -> dict[str, tuple[float, float]]:
    """Return the domain of each scale, which covers every chart that names it."""
    domains: dict[str, tuple[float, float]] = {}
    for scale, low, high in filter(None, (chart.extent for chart in charts)):
        lowest, highest = domains.get(scale, (low, high))
        domains[scale] = min(low, lowest), max(high, highest)
    return domains


def shared_axis(field: str, title: str) -> alt.Y:
    return alt.Y(f"{field}:Q", title=title, scale=alt.Scale(domain=SHARED_DOMAIN, zero=False))


def shared_colours(names: pl.Series, **legend: Any) -> alt.Color:
    """Colour by a column. A component or a baseline keeps its colour, whatever is drawn with it."""
    shown = names.unique(maintain_order=True).to_list()
    taken = set(map(_USUAL_COLOURS.get, shown))
    free = cycle(colour for colour in _COLOURS if colour not in taken)
    scale = alt.Scale(domain=shown, range=[_USUAL_COLOURS.get(n) or next(free) for n in shown])
    return alt.Color(f"{names.name}:N", scale=scale, legend=alt.Legend(**legend))


def _test_metric(field: str = "auroc") -> alt.Y:
    return shared_axis(field, "Test AUROC")


def _auroc_extent(rows: pl.DataFrame) -> Extent:
    return extent_of("Test AUROC", rows.select("^auroc.*$"))


def token_chart(tokens: pl.DataFrame) -> Chart:
    """Draw AUROC against the number of answer tokens seen."""
    base = alt.Chart(ROWS, width=420, height=190).encode(
        x=alt.X("tokens_seen:O", title="Answer tokens seen", axis=alt.Axis(labelAngle=0))
    )
    band = base.mark_area(opacity=0.15).encode(y=_test_metric("auroc_low"), y2="auroc_high:Q")
    line = base.mark_line(point=True).encode(
        y=_test_metric(), tooltip=["auroc:Q", "share_complete:Q"]
    )
    note = "After the answer's first tokens. Each point is the layer chosen on validation rows."
    return styled_chart("Stopping early", note, band + line, tokens, _auroc_extent(tokens))


def cost_chart(costs: pl.DataFrame) -> Chart:
    """Draw AUROC against cost. Points are numbered, since the names of close ones would collide."""
    rows = costs.with_columns(cost=pl.col("passes") + pl.col("helper_passes"))
    rows = rows.sort("auroc", descending=True, maintain_order=True).with_row_index("rank", 1)
    rows = rows.with_columns(name=pl.format("{}  {}", "rank", "method"))
    cost = alt.X(
        "cost:Q", title="Forward passes a question", scale=alt.Scale(type="log", padding=20)
    )
    base = alt.Chart(ROWS, width=520, height=420).encode(x=cost, y=_test_metric())
    legend = alt.Legend(orient="right", symbolLimit=0, symbolSize=0, labelLimit=0)
    points = base.mark_circle(size=45, opacity=1).encode(
        color=alt.Color("name:N", sort=None, legend=legend, scale=alt.Scale(range=_COLOURS[:1])),
        tooltip=[
            "method:N",
            "auroc:Q",
            "auroc_low:Q",
            "auroc_high:Q",
            "passes:Q",
            "helper_passes:Q",
        ],
    )
    # Numbers take turns among four places, so that neighbours' do not overlap.
    offset = alt.ExprRef("[-22, 10, -10, 22][datum.rank % 4]")
    numbers = base.mark_text(dx=offset, fontSize=10).encode(text="rank:Q")
    note = "Passes of the model and of any helper. Methods are numbered from the highest AUROC."
    return styled_chart("AUROC against cost", note, points + numbers, rows, _auroc_extent(rows))


def method_charts(tested: RunUnderTest) -> list[Chart]:
    """Draw the ROC, calibration and risk-coverage curves of the main method and its baselines."""
    shown = dict.fromkeys([main_method(list(tested.rules)), REFERENCE, "PE", FUSED_EARLY])
    labels, roc, calibration, risk = tested.held_out.labels, {}, {}, {}
    for name in filter(tested.rules.__contains__, shown):
        rule, values = tested.rules[name], tested.held_out.values
        ranking, probabilities = rule.ranking(values), rule.probabilities(rule.scores(values))
        roc[name] = metrics.roc_curve(ranking, labels)
        calibration[name] = metrics.calibration_bins(probabilities, labels)[:2]
        risk[name] = metrics.risk_coverage(ranking, labels)[1:]
    mean = labels.mean()
    return [
        curves_chart(
            "Risk and coverage", risk, "Answers kept", "Hallucinated among them", (mean, mean)
        ),
        curves_chart("ROC", roc, "Right answers flagged", "Hallucinations flagged", (0, 1)),
        curves_chart(
            "Calibration", calibration, "Probability given", "Share hallucinated", (0, 1), True
        ),
    ]


def curves_chart(
    title: str,
    curves: dict[str, tuple[np.ndarray, np.ndarray]],
    x_title: str,
    y_title: str,
    baseline: tuple[float, float],
    points: bool = False,
) -> Chart:
    """Draw a curve for each method. `baseline` is the height of the dashed line at each end."""
    rows = pl.concat(
        pl.DataFrame({"method": name, "x": x, "y": y})[_subsample(len(x))].with_row_index("step")
        for name, (x, y) in curves.items()
    )
    percent = alt.Axis(format="%", tickCount=5)
    axes = (
        alt.X("x:Q", title=x_title, axis=percent, scale=alt.Scale(domain=[0, 1])),
        alt.Y("y:Q", title=y_title, axis=percent, scale=alt.Scale(domain=SHARED_DOMAIN)),
    )
    ends = alt.InlineData([{"x": x, "y": float(y)} for x, y in enumerate(baseline)])
    dashed = alt.Chart(ends).mark_line(color="#9aa0a6", strokeDash=[4, 4], strokeWidth=1)
    lines = alt.Chart(ROWS, width=250, height=250).mark_line(point=points, strokeWidth=1.8)
    lines = lines.encode(
        *axes,
        color=shared_colours(rows["method"], symbolType="stroke", symbolStrokeWidth=3),
        order="step:Q",
        tooltip=["method:N", alt.Tooltip("x:Q", title=x_title), alt.Tooltip("y:Q", title=y_title)],
    )
    extent = extent_of(title, rows.select("y"), 0, *baseline)
    note = "The dashed line is perfect calibration." if points else "The dashed line is chance."
    return styled_chart(title, note, dashed.encode(*axes) + lines, rows, extent)


def _subsample(n_points: int) -> np.ndarray:
    return np.unique(np.linspace(0, n_points - 1, _MAX_POINTS).round().astype(int))


def transfer_chart(cells: pl.DataFrame) -> Chart:
    """Draw a heat map of AUROC by the store trained on and the store tested on."""
    names = cells["trained_on"].unique(maintain_order=True).to_list()
    wrapped = {name: fill(name, _LONGEST_LABEL_LINE) for name in names}
    rows = cells.with_columns(column=pl.col("tested_on").replace_strict(wrapped))
    plain: dict[str, Any] = {"labelLimit": 0, "ticks": False, "domain": False, "labelPadding": 6}
    lines = alt.Axis(labelAngle=0, labelExpr="split(datum.value, '\\n')", **plain)
    # A title would be drawn across names that are longer than Vega's default `maxExtent`.
    whole = alt.Axis(maxExtent=10_000, **plain)
    base = alt.Chart(ROWS, width=alt.Step(150), height=alt.Step(44)).encode(
        x=alt.X("column:N", title="Tested on", sort=list(wrapped.values()), axis=lines),
        y=alt.Y("trained_on:N", title="Trained on", sort=names, axis=whole),
        tooltip=["trained_on:N", "tested_on:N", "auroc:Q", "auroc_low:Q", "auroc_high:Q", "rows:Q"],
    )
    shades = alt.Scale(domain=SHARED_DOMAIN, range=["#f1f6fb", "#5aa7d8"])
    colour = alt.Color("auroc:Q", scale=shades, legend=alt.Legend(title="Test AUROC"))
    figures = base.mark_text(fontSize=14, color=INK_ON_CELLS)
    figures = figures.encode(text=alt.Text("auroc:Q", format=".3f"))
    chart = base.mark_rect(stroke="white").encode(color=colour) + figures
    note = "Test AUROC of each store's main method, on the stores of its model."
    if len(cells) < len(names) ** 2:
        note += " An empty cell is a pair that cannot be tested."
    return styled_chart(
        "From one store to another",
        note,
        chart,
        rows,
        extent_of("Transfer", rows[["auroc"]], 0.5, 1),
    )
