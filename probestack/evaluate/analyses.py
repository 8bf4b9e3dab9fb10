"""Analyse the methods further: AUROC by a column, its spread over runs, and their cost."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import polars as pl

from probestack import metrics
from probestack.errors import ConfigError, DataError, ProbestackWarning
from probestack.evaluate.held_out import HeldOutRows, own_test_rows
from probestack.evaluate.measures import with_interval
from probestack.evaluate.selection import ValidationData, choose_rules, run_values
from probestack.methods.features import positions_read, reads_prompt_only
from probestack.methods.rules import DecisionRule
from probestack.sites import CONTRAST, CONTRAST_PAIR
from probestack.store import schema
from probestack.store.derived import read_scores
from probestack.store.runs import ProbeRun, all_runs
from probestack.store.snapshot import Snapshot
from probestack.store.sql import column_values, input_columns, is_stored_name

_MAX_DISTINCT_NUMBERS = 12
_MAX_VALUES = 40
# With fewer rows than this in either class, a bootstrap interval is far too narrow.
MIN_TO_RESAMPLE = 5


def break_down(rules: Mapping[str, DecisionRule], held_out: HeldOutRows, by: str) -> pl.DataFrame:
    """Measure each method's AUROC within each value of `by`.

    `by` is a column of the samples or of their input, or an SQL expression over them.
    """
    rankings = np.stack([rule.ranking(held_out.values) for rule in rules.values()])
    parts = []
    for value, indices in groups_by(held_out.samples(), by).iter_rows():
        labels = held_out.labels[indices]
        auroc = partial(metrics.auroc, rankings[:, indices], labels)
        summary = {"value": value, "rows": len(indices), "share_hallucinated": labels.mean()}
        measured = with_interval("auroc", auroc, held_out.groups[indices])
        if min(labels.sum(), (~labels).sum()) < MIN_TO_RESAMPLE:
            measured["auroc_low"][:] = measured["auroc_high"][:] = np.nan
        parts.append(pl.DataFrame(summary | {"method": list(rules)} | measured))
    return pl.concat(parts).fill_nan(None)


def groups_by(samples: pl.DataFrame, by: str) -> pl.DataFrame:
    """Return each value of a column or an SQL expression, with the indices of its rows."""
    if by in input_columns(samples.schema) and is_stored_name(samples.schema, by):
        message = f"'{by}' is the store's own column; write input.{by} for that of the input."
        warnings.warn(message, ProbestackWarning, stacklevel=5)
    return _groups(column_values(samples.lazy(), by))


def _groups(column: pl.Series) -> pl.DataFrame:
    """Return each value as text, with its rows.

    Many distinct numbers are grouped into quartiles, and rare values are pooled.
    """
    if column.dtype == pl.Struct:
        raise ConfigError("Break down by one column, or join several: concat_ws(' ', a, b).")
    if column.dtype.is_nested():
        raise ConfigError(f"Cannot break down by the lists in '{column.name}'; try its len(...).")
    rows = column.rename("value").to_frame().with_row_index("place").sort("value", nulls_last=True)
    value = pl.col("value")
    if column.dtype.is_numeric() and column.n_unique() > _MAX_DISTINCT_NUMBERS:
        rows = rows.with_columns(value=_quartiles(rows["value"]))
    rows = rows.with_columns(value.cast(pl.String).fill_null("(none)"))
    counts = rows.group_by("value", maintain_order=True).len()
    common = counts.sort("len", descending=True, maintain_order=True)["value"][:_MAX_VALUES]
    pooled = pl.when(value.is_in(common.to_list())).then(value).otherwise(pl.lit("(others)"))
    return rows.group_by(pooled, maintain_order=True).agg("place")


def _quartiles(numbers: pl.Series) -> pl.Series:
    """Name each number's quartile by its range, with enough digits to tell the four apart."""
    value = pl.col(numbers.name)
    quartile = (value.rank("min") - 1) * 4 // value.count()
    ends = numbers.to_frame().select(
        low=value.min().over(quartile), high=value.max().over(quartile)
    )
    if numbers.dtype.is_float():
        rounded = ends.select(pl.all().round_sig_figs(4))
        ends = rounded if rounded.n_unique() == ends.n_unique() else ends
    low, high = pl.col("low"), pl.col("high")
    span = pl.when(low < high).then(pl.format("{} to {}", low, high)).otherwise(low.cast(pl.String))
    return ends.select(span).to_series()


def spread_over(
    snapshot: Snapshot,
    run: ProbeRun,
    shuffles: bool,
    measure: Callable[[Snapshot, ProbeRun], Mapping[str, float]],
) -> pl.DataFrame | None:
    """Summarise a figure over a run and its finished repeats, or over its finished shuffles.

    `measure` gives the figure of each of a run's methods. Return None if there are no such runs.
    """
    companions = [
        other
        for other in all_runs(snapshot.files)
        if other.spec.companion_of == run.name
        and ("shuffle" in other.spec.settings) == shuffles
        and not other.open_blocks()
    ]
    if not companions:
        return None
    runs = companions if shuffles else [run, *companions]
    found = [pair for each in runs for pair in measure(snapshot, each).items()]
    value = pl.col("value")
    table = pl.DataFrame(found, {"method": pl.String, "value": pl.Float64}, orient="row")
    return table.group_by("method", maintain_order=True).agg(
        runs=pl.len(), mean=value.mean(), deviation=value.std(), least=value.min(), most=value.max()
    )


def method_aurocs(snapshot: Snapshot, run: ProbeRun) -> dict[str, float]:
    """Return the AUROC of each method of a run, on its own test rows."""
    values = run_values(snapshot, run)
    try:
        held_out = own_test_rows(snapshot, run, values, None)
    except DataError:
        # A split may leave one class in test. The column `runs` shows that it did not count.
        return {}
    rules = choose_rules(ValidationData.of(snapshot, run, values), run.kinds)
    return {
        name: float(metrics.auroc(rule.ranking(held_out.values), held_out.labels))
        for name, rule in rules.items()
        if held_out.values.keys() >= set(rule.inputs)
    }


def costs(rules: Mapping[str, DecisionRule], held_out: HeldOutRows) -> pl.DataFrame:
    """Return each method's mean forward passes for a test row.

    `passes` counts those of the model, and `helper_passes` those of any helper model. The prompt
    takes one pass, and each token of an answer takes another. Samples share the prompt's pass.
    """
    lengths = held_out.snapshot.samples.select("id", "draw", n=pl.col("response_ids").list.len())
    sampled = lengths.filter(pl.col("draw") > 0).join(held_out.rows.lazy(), "id", "semi")
    sampling = sampled.select(pl.sum("n")).collect().item() / len(held_out.rows)
    answering = 1 + float(held_out.values["length"].mean())
    helper_passes = {
        score.name: score.table.join(held_out.rows, schema.ANSWER_KEY, "semi")[
            "helper_passes"
        ].mean()
        for score in read_scores(held_out.snapshot.files)
    }

    def cost(rule: DecisionRule) -> tuple[float, object]:
        if rule.inputs[0] in helper_passes:
            return answering + sampling, helper_passes[rule.inputs[0]]
        if reads_prompt_only(rule.inputs):
            return 1, 0
        return answering + len(CONTRAST_PAIR) * (CONTRAST in positions_read(rule.inputs)), 0

    columns = {"passes": pl.Float64, "helper_passes": pl.Float64}
    return pl.DataFrame(list(map(cost, rules.values())), columns, orient="row")
