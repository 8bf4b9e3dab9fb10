"""Compute tables of test metrics with their bootstrap intervals."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import polars as pl

from probestack import metrics
from probestack.config.data import SPLITS
from probestack.evaluate.held_out import HeldOutRows
from probestack.evaluate.selection import ValidationData
from probestack.methods.rules import ANSWER_SCORES, DecisionRule, probe_ranking

REFERENCE = "MA"
FEW_TEST_ROWS = 30
"""With fewer questions than this in a class, the bootstrap's intervals are too narrow."""


def with_interval(
    name: str, metric: Callable[..., np.ndarray], groups: np.ndarray
) -> dict[str, np.ndarray]:
    """Return a metric and the ends of its interval. `metric` takes optional bootstrap weights."""
    low, high = metrics.interval(metrics.bootstrap(metric, groups))
    return {name: metric(), f"{name}_low": low, f"{name}_high": high}


def class_sizes(labels: np.ndarray, groups: np.ndarray) -> tuple[int, int]:
    """Count the questions with a hallucinated answer, and those with a right one."""
    return len(set(groups[labels])), len(set(groups[~labels]))


def auroc_with_interval(
    rankings: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the AUROC and its interval, which on few questions also covers the score interval."""
    found = with_interval("auroc", partial(metrics.auroc, rankings, labels), groups)
    if 0 < min(sizes := class_sizes(labels, groups)) < FEW_TEST_ROWS:
        low, high = metrics.auroc_score_interval(found["auroc"], *sizes)
        found["auroc_low"] = np.fmin(found["auroc_low"], low)
        found["auroc_high"] = np.fmax(found["auroc_high"], high)
    return found


def best_free_score(validation: ValidationData) -> str:
    """Name the answer score, which needs no probe, that has the best validation AUROC."""
    names = list(ANSWER_SCORES)
    scores = np.stack([validation.values[name] for name in names])
    return names[metrics.auroc(scores, validation.labels).argmax()]


def compare_with_free(
    rules: Mapping[str, DecisionRule], held_out: HeldOutRows, validation: ValidationData
) -> pl.DataFrame:
    """Return each method's paired difference in test AUROC from the best free score."""
    free = best_free_score(validation)
    rankings = np.stack([rule.ranking(held_out.values) for rule in rules.values()])

    def gain(weights: np.ndarray | None = None) -> np.ndarray:
        areas = metrics.auroc(rankings, held_out.labels, weights)
        return areas - metrics.auroc(held_out.values[free], held_out.labels, weights)

    gains = pl.DataFrame(with_interval("over_free", gain, held_out.groups)).fill_nan(None)
    return gains.with_columns(free_score=pl.lit(free))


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
    columns |= auroc_with_interval(rankings, labels, held_out.groups)
    measured: dict[str, Callable[..., np.ndarray]] = {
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
    predicted = scores >= probes["threshold"].to_numpy()[:, None]
    if intervals:
        columns = auroc_with_interval(rankings, held_out.labels, held_out.groups)
    else:
        columns = {"auroc": metrics.auroc(rankings, held_out.labels)}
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
