"""Compute tables of test metrics with their bootstrap intervals."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import polars as pl

from probestack import metrics
from probestack.config.data import SPLITS
from probestack.evaluate.held_out import HeldOutRows
from probestack.methods.rules import DecisionRule, probe_ranking

REFERENCE = "MA"


def with_interval(
    name: str, metric: Callable[..., np.ndarray], groups: np.ndarray
) -> dict[str, np.ndarray]:
    """Return a metric and the ends of its interval. `metric` takes optional bootstrap weights."""
    low, high = metrics.interval(metrics.bootstrap(metric, groups))
    return {name: metric(), f"{name}_low": low, f"{name}_high": high}


def compare_methods(rules: Mapping[str, DecisionRule], held_out: HeldOutRows) -> pl.DataFrame:
    """Return a row of test metrics for each method."""
    labels, names = held_out.labels, list(rules)
    rankings = np.stack([rule.ranking(held_out.values) for rule in rules.values()])
    pairs = [(rule, rule.scores(held_out.values)) for rule in rules.values()]
    predicted = np.stack([row >= rule.threshold for rule, row in pairs])
    probabilities = np.stack([rule.probabilities(row) for rule, row in pairs])

    def gain(weights: np.ndarray | None = None) -> np.ndarray:
        areas = metrics.auroc(rankings, labels, weights)
        return areas - (areas[names.index(REFERENCE)] if REFERENCE in names else np.nan)

    columns: dict[str, object] = {"method": names}
    measured: dict[str, Callable[..., np.ndarray]] = {
        "auroc": partial(metrics.auroc, rankings, labels),
        "macro_f1": partial(metrics.macro_f1, predicted, labels),
        "auprc": partial(metrics.auprc, rankings, labels),
        "brier": partial(metrics.brier, probabilities, labels),
        "over_ma": gain,
    }
    for name, metric in measured.items():
        columns |= with_interval(name, metric, held_out.groups)
    return pl.DataFrame(
        columns
        | {
            "calibration_error": [metrics.calibration_error(row, labels) for row in probabilities],
            "mean_risk": [_mean_risk(row, labels) for row in rankings],
            "description": [rule.description for rule in rules.values()],
        }
    ).fill_nan(None)


def _mean_risk(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the area under the risk-coverage curve."""
    _, coverage, risk = metrics.risk_coverage(scores, labels)
    return float(risk @ np.diff(coverage, prepend=0))


def measure_probes(probes: pl.DataFrame, held_out: HeldOutRows, intervals: bool) -> pl.DataFrame:
    """Add the test `auroc` and `macro_f1` to a table of probes with a `name` and a `threshold`."""
    names, shape = probes["name"], (len(probes), len(held_out.labels))
    scores = np.reshape([held_out.values[name] for name in names], shape)
    rankings = np.reshape([probe_ranking(name, held_out.values) for name in names], shape)
    auroc = partial(metrics.auroc, rankings, held_out.labels)
    predicted = scores >= probes["threshold"].to_numpy()[:, None]
    columns = with_interval("auroc", auroc, held_out.groups) if intervals else {"auroc": auroc()}
    return probes.hstack(
        pl.DataFrame(columns | {"macro_f1": metrics.macro_f1(predicted, held_out.labels)})
    )


def count_verdicts(held_out: HeldOutRows) -> pl.DataFrame:
    """Count the main answers of each split by their verdict."""
    verdict, abstained = pl.col("hallucinated"), pl.col("abstained").fill_null(False)
    counts = (
        held_out.all_rows.filter(draw=0)
        .group_by("split")
        .agg(
            rows=pl.len(),
            right=(~verdict).sum(),
            hallucinated=verdict.sum(),
            abstained=abstained.sum(),
            no_verdict=(verdict.is_null() & ~abstained).sum(),
        )
    )
    share = pl.col("right") / pl.col("rows")
    return counts.with_columns(share_right=share).sort(pl.col("split").cast(pl.Enum(SPLITS)))
