"""Draw what a target's best probe predicts against the truth."""

import altair as alt
import polars as pl

from probestack.evaluate.report.blocks import Chart
from probestack.evaluate.report.charts import INK_ON_CELLS, ROWS, styled_chart
from probestack.evaluate.targets.measures import predicted_against_true
from probestack.evaluate.targets.predictions import TargetTest

_FEW_DOTS, _MAX_DOTS = 300, 2000
_MAX_CLASSES_WITH_COUNTS = 20
_LONGEST_LABEL = 400


def prediction_chart(test: TargetTest) -> Chart:
    rows = predicted_against_true(test)
    return _scatter(rows) if test.target.type == "number" else _confusion(rows, test.target.classes)


def _confusion(rows: pl.DataFrame, classes: tuple[str, ...]) -> Chart:
    cells = rows.group_by("target", "predicted", maintain_order=True).len("rows")
    cells = cells.with_columns(share=pl.col("rows") / pl.sum("rows").over("target"))
    has_counts = len(classes) <= _MAX_CLASSES_WITH_COUNTS
    side, order = alt.Step(36 if has_counts else 12), alt.Scale(domain=list(classes))
    whole = alt.Axis(labelLimit=_LONGEST_LABEL, maxExtent=_LONGEST_LABEL + 10)
    base = alt.Chart(ROWS, width=side, height=side).encode(
        x=alt.X("predicted:N", title="Predicted", scale=order, axis=whole),
        y=alt.Y("target:N", title="True", scale=order, axis=whole),
        tooltip=["target:N", "predicted:N", "rows:Q", "share:Q"],
    )
    shades = alt.Scale(domain=[0, 1], range=["#f1f6fb", "#4a9ad0"])
    legend = alt.Legend(title="Share of the true class", format="%")
    chart = base.mark_rect(stroke="white").encode(alt.Color("share:Q", scale=shades, legend=legend))
    counts = base.mark_text(color=INK_ON_CELLS).encode(text="rows:Q")
    note = "The test rows, shaded by their share of the true class."
    return styled_chart("Confusion matrix", note, chart + counts if has_counts else chart, cells)


def _scatter(rows: pl.DataFrame) -> Chart:
    free = alt.Scale(zero=False)
    base = alt.Chart(ROWS, width=320, height=320).encode(
        x=alt.X("target:Q", title="True", scale=free)
    )
    size, opacity = (45, 0.9) if len(rows) < _FEW_DOTS else (18, 0.5)
    dots = base.mark_circle(size=size, opacity=opacity).encode(
        y=alt.Y("predicted:Q", title="Predicted", scale=free),
        tooltip=["id:N", "target:Q", "predicted:Q"],
    )
    diagonal = base.mark_line(color="#9aa0a6", strokeDash=[4, 4], strokeWidth=1)
    chart = diagonal.encode(y=alt.Y("target:Q", title="Predicted", scale=free)) + dots
    shown = rows.gather_every(-(-len(rows) // _MAX_DOTS))
    note = (
        f"{len(shown):,} of the {len(rows):,} test rows. The dashed line is a perfect prediction."
    )
    return styled_chart("Predicted against true", note, chart, shown, rounded=False)
