"""Build the report's charts as Vega-Lite specifications that contain their data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import altair as alt
import numpy as np
import polars as pl

from probestack import metrics
from probestack.evaluate.held_out import RunUnderTest
from probestack.evaluate.measures import REFERENCE
from probestack.evaluate.selection import main_method
from probestack.methods.features import FUSED_EARLY
from probestack.sites import AFTER_TOKENS

ROWS = alt.NamedData("rows")
_MAX_POINTS = 200
# This is Okabe and Ito's palette, whose colours colour-blind readers can tell apart.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    spec: dict[str, Any]


def styled_chart(
    title: str, note: str, chart: Any, rows: pl.DataFrame, rounded: bool = True
) -> Chart:
    """Give a chart the report's style, and its `ROWS`."""
    styled = (
        chart.configure(font="system-ui, sans-serif", background="transparent")
        .configure_view(stroke=None)
        .configure_axis(gridColor="#e8eaed", titleFontWeight="normal", titlePadding=10)
        .configure_legend(orient="top", title=None, symbolOpacity=1)
        .configure_header(title=None, labelFontSize=12)
        .configure_range(category=_COLOURS)
    )
    numbers = pl.selectors.float().fill_nan(None).cast(float)
    data = rows.with_columns(numbers.round(4) if rounded else numbers).to_dicts()
    spec = styled.to_dict(validate=False)
    spec.setdefault("datasets", {})["rows"] = data
    return Chart(title, note, spec)


def _test_metric(field: str = "auroc", metric: str = "AUROC") -> alt.Y:
    return alt.Y(f"{field}:Q", title=f"Test {metric}", scale=alt.Scale(zero=False))


def _auroc_change(field: str) -> alt.Y:
    return alt.Y(f"{field}:Q", title="Change in test AUROC")


def site_charts(probes: pl.DataFrame, kind: str, metric: tuple[str, str]) -> list[Chart]:
    """Draw a metric, given by its column and title, by layer and by any attention heads."""
    sites = probes.filter(~pl.col("position").str.starts_with(AFTER_TOKENS), kind=kind)
    if (sites := sites.drop_nulls("layer")).is_empty():
        return []
    heads = sites.drop_nulls("head")
    return [
        _layer_curves(sites, kind, *metric),
        *([_head_map(heads, *metric)] if len(heads) else []),
    ]


def _layer_curves(sites: pl.DataFrame, kind: str, field: str, metric: str) -> Chart:
    figures = pl.col(f"^{field}.*$").get(pl.col(f"validation_{field}").arg_max())
    rows = sites.group_by("component", "position", "layer", maintain_order=True).agg(figures)
    note = f"Probes of the kind '{kind}', with 95% intervals."
    axis = partial(_test_metric, metric=metric)
    return _by_layer("Layers, by component and position", note, rows, field, axis)


def change_chart(changes: pl.DataFrame) -> Chart:
    """Draw the change in AUROC from one model to another, by layer."""
    note = "The same probes on the same test questions, with paired 95% intervals."
    return _by_layer("Change by layer", note, changes, "auroc_change", _auroc_change)


def _by_layer(
    title: str, note: str, rows: pl.DataFrame, field: str, axis: Callable[[str], alt.Y]
) -> Chart:
    """Draw a figure and its interval by layer, with a panel for each position."""
    low, high = f"{field}_low", f"{field}_high"
    base = alt.Chart(ROWS, width=215, height=170).encode(
        x=alt.X(
            "layer:Q", title="Layer", axis=alt.Axis(tickMinStep=1), scale=alt.Scale(nice=False)
        ),
        color=alt.Color("component:N", sort=None),
    )
    band = base.mark_area(opacity=0.1).encode(y=axis(low), y2=f"{high}:Q")
    line = base.mark_line(point=alt.OverlayMarkDef(size=10), strokeWidth=1.5).encode(
        y=axis(field), tooltip=["component:N", "layer:Q", f"{field}:Q", f"{low}:Q", f"{high}:Q"]
    )
    chart = (band + line).facet(_by_position(rows), columns=4)
    if "attention" in rows["component"]:
        note += " For attention, each layer's best head on validation rows."
    return styled_chart(title, note, chart, rows)


def _head_map(heads: pl.DataFrame, field: str, metric: str) -> Chart:
    axis = alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=6, ticks=False, domain=False)
    cells = alt.Chart(ROWS, width=215, height=150).mark_rect()
    cells = cells.encode(
        x=alt.X("layer:O", title="Layer", axis=axis),
        y=alt.Y("head:O", title="Head", axis=axis),
        color=alt.Color(f"{field}:Q", scale=alt.Scale(scheme="viridis")),
        tooltip=["layer:O", "head:O", f"{field}:Q", f"{field}_low:Q", f"{field}_high:Q"],
    )
    rows = heads.select("position", "layer", "head", f"^{field}.*$")
    chart = cells.facet(_by_position(rows), columns=4)
    note = f"Test {metric}. The brightest cell is partly luck; Table 2 chooses on validation rows."
    return styled_chart("Attention heads", note, chart, rows)


def _by_position(rows: pl.DataFrame) -> alt.Facet:
    return alt.Facet("position:N", sort=rows["position"].unique(maintain_order=True).to_list())


def token_chart(tokens: pl.DataFrame) -> Chart:
    """Draw AUROC against the number of answer tokens seen."""
    base = alt.Chart(ROWS, width=420, height=190).encode(
        x=alt.X("tokens_seen:O", title="Answer tokens seen", axis=alt.Axis(labelAngle=0))
    )
    band = base.mark_area(opacity=0.15).encode(y=_test_metric("auroc_low"), y2="auroc_high:Q")
    line = base.mark_line(point=True).encode(
        y=_test_metric(), tooltip=["auroc:Q", "share_complete:Q"]
    )
    note = "The best layer on validation rows, after the answer's first tokens."
    return styled_chart("Stopping early", note, band + line, tokens)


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
    return styled_chart("AUROC against cost", note, points + numbers, rows)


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
        _curves("ROC", roc, "Right answers flagged", "Hallucinations flagged", (0, 1)),
        _curves(
            "Calibration", calibration, "Probability given", "Share hallucinated", (0, 1), True
        ),
        _curves("Risk and coverage", risk, "Answers kept", "Hallucinated among them", (mean, mean)),
    ]


def _curves(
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
        alt.Y("y:Q", title=y_title, axis=percent),
    )
    ends = alt.InlineData([{"x": x, "y": float(y)} for x, y in enumerate(baseline)])
    dashed = alt.Chart(ends).mark_line(color="#9aa0a6", strokeDash=[4, 4], strokeWidth=1)
    lines = alt.Chart(ROWS, width=250, height=250).mark_line(point=points, strokeWidth=1.8)
    lines = lines.encode(
        *axes,
        color=alt.Color("method:N", scale=alt.Scale(domain=list(curves))),
        order="step:Q",
        tooltip=["method:N", alt.Tooltip("x:Q", title=x_title), alt.Tooltip("y:Q", title=y_title)],
    )
    return styled_chart(title, "", dashed.encode(*axes) + lines, rows)


def _subsample(n_points: int) -> np.ndarray:
    return np.unique(np.linspace(0, n_points - 1, _MAX_POINTS).round().astype(int))


def transfer_chart(cells: pl.DataFrame) -> Chart:
    """Draw a heat map of AUROC by the store trained on and the store tested on."""
    base = alt.Chart(ROWS, width=alt.Step(130), height=alt.Step(44)).encode(
        x=alt.X("tested_on:N", title="Tested on", sort=None, axis=alt.Axis(labelAngle=-20)),
        y=alt.Y("trained_on:N", title="Trained on", sort=None),
    )
    colour = alt.Color("auroc:Q", scale=alt.Scale(range=["#f1f6fb", "#7db8e0"]), legend=None)
    figures = base.mark_text(fontSize=14).encode(text=alt.Text("auroc:Q", format=".3f"))
    chart = base.mark_rect(stroke="white").encode(color=colour) + figures
    return styled_chart(
        "Transfer",
        "Test AUROC of each store's main method, on the stores of its model.",
        chart,
        cells,
    )
