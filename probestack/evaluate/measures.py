"""Test metrics with their intervals, as tables."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import polars as pl

from probestack import metrics
from probestack.config.data import SPLITS
from probestack.evaluate.held_out import HeldOutRows
from probestack.methods.rules import DecisionRule

REFERENCE = "MA"


def with_interval(
    name: str, metric: Callable[..., np.ndarray], groups: np.ndarray
) -> dict[str, np.ndarray]:
    """`metric` takes the bootstrap's weights, or nothing."""
    low, high = metrics.interval(metrics.bootstrap(metric, groups))
    return {name: metric(), f"{name}_low": low, f"{name}_high": high}


def compare_methods(rules: Mapping[str, DecisionRule], trial: HeldOutRows) -> pl.DataFrame:
    labels, names = trial.labels, list(rules)
    scores = np.stack([rule.scores(trial.values) for rule in rules.values()])
    pairs = list(zip(rules.values(), scores, strict=True))
    predicted = np.stack([row >= rule.threshold for rule, row in pairs])
    said = np.stack([rule.probabilities(row) for rule, row in pairs])

    def gain(weights: np.ndarray | None = None) -> np.ndarray:
        areas = metrics.auroc(scores, labels, weights)
        return areas - (areas[names.index(REFERENCE)] if REFERENCE in names else np.nan)

    columns: dict[str, object] = {"method": names}
    measured: dict[str, Callable[..., np.ndarray]] = {
        "auroc": partial(metrics.auroc, scores, labels),
        "macro_f1": partial(metrics.macro_f1, predicted, labels),
        "auprc": partial(metrics.auprc, scores, labels),
        "brier": partial(metrics.brier, said, labels),
        "over_ma": gain,
    }
    for name, metric in measured.items():
        columns |= with_interval(name, metric, trial.groups)
    return pl.DataFrame(
        columns
        | {
            "calibration_error": [metrics.calibration_error(row, labels) for row in said],
            "mean_risk": [_mean_risk(row, labels) for row in scores],
            "description": [rule.description for rule in rules.values()],
        }
    ).fill_nan(None)


def _mean_risk(scores: np.ndarray, labels: np.ndarray) -> float:
    """The area under the risk-coverage curve."""
    _, coverage, risk = metrics.risk_coverage(scores, labels)
    return float(risk @ np.diff(coverage, prepend=0))


def measure_probes(probes: pl.DataFrame, trial: HeldOutRows, intervals: bool) -> pl.DataFrame:
    """The probes, which have a `name` and a `threshold`, with their `auroc` and `macro_f1`."""
    scores = np.array([trial.values[name] for name in probes["name"]])
    scores = scores.reshape(len(probes), len(trial.labels))
    auroc = partial(metrics.auroc, scores, trial.labels)
    predicted = scores >= probes["threshold"].to_numpy()[:, None]
    columns = with_interval("auroc", auroc, trial.groups) if intervals else {"auroc": auroc()}
    return probes.hstack(
        pl.DataFrame(columns | {"macro_f1": metrics.macro_f1(predicted, trial.labels)})
    )


def count_verdicts(trial: HeldOutRows) -> pl.DataFrame:
    """Of the main answers."""
    verdict, abstained = pl.col("hallucinated"), pl.col("abstained").fill_null(False)
    counts = (
        trial.all_rows.filter(draw=0)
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
