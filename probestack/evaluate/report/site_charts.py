"""Draw a metric by layer and by attention head, and mark the sites that validation chose."""

from typing import Any

import altair as alt
import polars as pl

from probestack.evaluate.report.blocks import Chart
from probestack.evaluate.report.charts import (
    INK,
    ROWS,
    SHARED_DOMAIN,
    extent_of,
    shared_axis,
    shared_colours,
    styled_chart,
)
from probestack.sites import AFTER_TOKENS, CONTEXT_ATTENTION

_ARRAY = "component", "position"
_MAX_TICKS = 6
_HEAD_MAP_TITLES = {"attention": "Attention heads", CONTEXT_ATTENTION: "Attention on the context"}


def site_charts(
    probes: pl.DataFrame, kind: str, metric: tuple[str, str], best: pl.Expr
) -> list[Chart]:
    """Draw a metric, given by its column and title, by layer and by any attention heads.

    `best` gives the index of the best of some probes on validation rows, as Table 2 chooses it.
    """
    sites = probes.filter(~pl.col("position").str.starts_with(AFTER_TOKENS), kind=kind)
    if (sites := sites.drop_nulls("layer")).is_empty():
        return []
    sites = sites.with_columns(chosen=(pl.int_range(pl.len()) == best).over(_ARRAY))
    with_heads = sites.drop_nulls("head").partition_by("component")
    head_maps = (_head_map(heads, *metric) for heads in with_heads)
    return [_layer_curves(sites, kind, best, *metric), *head_maps]


def _layer_curves(sites: pl.DataFrame, kind: str, best: pl.Expr, field: str, metric: str) -> Chart:
    figures = pl.col("head", "chosen", f"^{field}.*$").get(best)
    rows = sites.group_by(*_ARRAY, "layer", maintain_order=True).agg(figures)
    note = (
        f"Test {metric} of the '{kind}' probes, with 95% intervals. A ring marks the site in "
        "Table 2, which was chosen on validation rows and so need not be the highest."
    )
    return _by_layer("Layers, by component and position", note, rows, field, f"Test {metric}")


def change_chart(changes: pl.DataFrame) -> Chart:
    """Draw the change in AUROC from one model to another, by layer."""
    note = "The same probes on the same test questions, with paired 95% intervals."
    rows = changes.with_columns(chosen=False)
    return _by_layer("Change by layer", note, rows, "auroc_change", "Change in test AUROC")


def _by_layer(title: str, note: str, rows: pl.DataFrame, field: str, axis: str) -> Chart:
    """Draw a figure and its interval by layer, with a panel for each position."""
    low, high = f"{field}_low", f"{field}_high"
    # More ticks than steps between the layers would fall on fractions.
    n_ticks = rows.select((pl.max("layer") - pl.min("layer")).clip(1, _MAX_TICKS)).item()
    ticks = alt.Axis(tickCount=n_ticks, format="d")
    layers = alt.X("layer:Q", title="Layer", axis=ticks, scale=alt.Scale(nice=False))
    tooltip = ["component:N", "layer:Q", "head:Q", f"{field}:Q", f"{low}:Q", f"{high}:Q"]
    base = alt.Chart(ROWS, width=215, height=170).encode(x=layers)
    colour = shared_colours(rows["component"], symbolStrokeWidth=0)
    figure = shared_axis(field, axis)
    band = base.mark_area(opacity=0.1).encode(colour, y=shared_axis(low, axis), y2=f"{high}:Q")
    line = base.mark_line(point=alt.OverlayMarkDef(size=10), strokeWidth=1.5)
    ring = _chosen(base).mark_circle(size=110, stroke=INK, strokeWidth=2, opacity=1)
    chart = band + line.encode(colour, y=figure, tooltip=tooltip)
    chart += ring.encode(colour, y=figure, tooltip=tooltip)
    if rows["head"].count():
        note += " For attention, each layer's head is chosen on validation rows, as in Table 2."
    extent = extent_of(axis, rows.select(field, low, high))
    return styled_chart(title, note, chart.facet(_by_position(rows), columns=4), rows, extent)


def _head_map(heads: pl.DataFrame, field: str, metric: str) -> Chart:
    axis = alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=6, ticks=False, domain=False)
    base = alt.Chart(ROWS, width=215, height=150).encode(
        x=alt.X("layer:O", title="Layer", axis=axis),
        y=alt.Y("head:O", title="Head", axis=axis),
        tooltip=["layer:O", "head:O", f"{field}:Q", f"{field}_low:Q", f"{field}_high:Q"],
    )
    shades = alt.Scale(scheme="viridis", domain=SHARED_DOMAIN)
    legend = alt.Legend(title=f"Test {metric}")
    cells = base.mark_rect().encode(color=alt.Color(f"{field}:Q", scale=shades, legend=legend))
    # A dark ring on a light one shows on a cell of any colour.
    for colour, width in ("white", 5), ("black", 2):
        cells += _chosen(base).mark_point(size=150, color=colour, strokeWidth=width, opacity=1)
    rows = heads.select("position", "layer", "head", "chosen", f"^{field}.*$")
    note = (
        f"Test {metric}. A ring marks the head in Table 2, which was chosen on validation rows. "
        "The brightest cell is partly luck."
    )
    extent = extent_of(f"Test {metric} of heads", rows.select(field))
    chart = cells.facet(_by_position(rows), columns=4)
    return styled_chart(_HEAD_MAP_TITLES[heads["component"][0]], note, chart, rows, extent)


def _chosen(chart: Any) -> Any:
    return chart.transform_filter("datum.chosen")


def _by_position(rows: pl.DataFrame) -> alt.Facet:
    return alt.Facet("position:N", sort=rows["position"].unique(maintain_order=True).to_list())
