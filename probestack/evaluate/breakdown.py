"""Each method's AUROC within each value of a column."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import polars as pl

from probestack import metrics
from probestack.errors import ConfigError
from probestack.evaluate.measures import with_interval
from probestack.evaluate.trials import Trial
from probestack.store.sql import query_tables
from probestack.train.rules import Rule

_MOST_NUMBERS = 12
_MOST_VALUES = 40
# Of each class. Resamples of fewer give an interval that is far too narrow.
_FEWEST_TO_RESAMPLE = 5


def break_down(rules: Mapping[str, Rule], trial: Trial, by: str) -> pl.DataFrame:
    """`by` is a column of the samples or of their input, or an SQL expression over them."""
    scores = np.stack([rule.scores(trial.values) for rule in rules.values()])
    parts = []
    for value, places in _groups(_column(trial.samples(), by)).iter_rows():
        labels = trial.labels[places]
        auroc = partial(metrics.auroc, scores[:, places], labels)
        facts = {"value": value, "rows": len(places), "share_hallucinated": labels.mean()}
        measured = with_interval("auroc", auroc, trial.groups[places])
        if min(labels.sum(), (~labels).sum()) < _FEWEST_TO_RESAMPLE:
            measured["auroc_low"][:] = measured["auroc_high"][:] = np.nan
        parts.append(pl.DataFrame(facts | {"method": list(rules)} | measured))
    return pl.concat(parts).fill_nan(None)


def _column(samples: pl.DataFrame, by: str) -> pl.Series:
    if samples["input"].dtype == pl.Struct:
        taken = {name.lower() for name in samples.columns}
        fields = samples["input"].struct.unnest()
        samples = samples.hstack([field for field in fields if field.name.lower() not in taken])
    if by in samples.columns:
        return samples[by]
    numbered = {"samples": samples.with_row_index("_place").lazy()}
    found = query_tables(f"select ({by}\n) from samples order by _place", numbered)
    if found.shape != (len(samples), 1):
        raise ConfigError(f"Expected one value for each row to break down by, not {by!r}.")
    return found.to_series()


def _groups(column: pl.Series) -> pl.DataFrame:
    """Each value as text, with its rows. Many numbers make quartiles; rare values are pooled."""
    if column.dtype == pl.Struct:
        raise ConfigError("Break down by one column, or join several: concat_ws(' ', a, b).")
    if column.dtype.is_nested():
        raise ConfigError(f"Cannot break down by the lists in '{column.name}'; try its len(...).")
    rows = column.rename("value").to_frame().with_row_index("place").sort("value", nulls_last=True)
    value = pl.col("value")
    if column.dtype.is_numeric() and column.n_unique() > _MOST_NUMBERS:
        rows = rows.with_columns(value=_quartiles(rows["value"]))
    rows = rows.with_columns(value.cast(pl.String).fill_null("(none)"))
    counts = rows.group_by("value", maintain_order=True).len()
    common = counts.sort("len", descending=True, maintain_order=True)["value"][:_MOST_VALUES]
    pooled = pl.when(value.is_in(common.to_list())).then(value).otherwise(pl.lit("(others)"))
    return rows.group_by(pooled, maintain_order=True).agg("place")


def _quartiles(numbers: pl.Series) -> pl.Series:
    """For each number, the range of its quartile, in as many digits as keep the four apart."""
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
