"""Tabulate error against threshold: chosen on validation rows, with its outcome on test rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from probestack import metrics
from probestack.evaluate.held_out import RunUnderTest
from probestack.evaluate.table import CellFormat, ResultTable
from probestack.formats import probability_text
from probestack.methods.error_limit import least_error, threshold_for_error
from probestack.methods.rules import sigmoid
from probestack.store.recipe import Recipe

_USUAL_ERRORS = 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5
_FIGURES = {
    "max_error": pl.Float64,
    "threshold": pl.Float64,
    "validation_coverage": pl.Float64,
    "validation_error": pl.Float64,
    "answers": pl.Int64,
    "coverage": pl.Float64,
    "error": pl.Float64,
    "error_low": pl.Float64,
    "error_high": pl.Float64,
}


def error_thresholds(tested: RunUnderTest, method: str) -> pl.DataFrame:
    """Return what `Detector.ask(max_error=)` would do, for the errors that users ask for.

    `threshold` is the highest probability that is answered, and is null where none holds the
    error. The last row, whose `max_error` is 1, abstains from nothing.
    """
    rule, validation, held_out = tested.rules[method], tested.validation, tested.held_out
    chosen_on, tested_on = rule.ranking(validation.values), rule.ranking(held_out.values)
    errors = {error for error in _USUAL_ERRORS if error < validation.labels.mean() or error <= 0.1}
    if (least := least_error(chosen_on, validation.labels)) > min(errors):
        errors.add(least)
    rows = []
    for max_error in sorted({*errors, 1.0}):
        row: dict[str, Any] = {"max_error": max_error}
        if (limit := threshold_for_error(chosen_on, validation.labels, max_error)) is not None:
            score = sigmoid(np.array(limit)) if rule.has_logits(validation.values) else limit
            kept = chosen_on <= limit
            row |= {
                "threshold": float(rule.probabilities(np.array(score))) if limit < np.inf else 1.0,
                "validation_coverage": kept.mean(),
                "validation_error": validation.labels[kept].mean(),
                **_outcome(tested_on <= limit, held_out.labels, held_out.groups),
            }
        rows.append(row)
    return pl.DataFrame(rows, _FIGURES).select(pl.lit(method).alias("method"), pl.all())


def _outcome(kept: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    outcome = {"answers": int(kept.sum()), "coverage": kept.mean()}
    if not kept.any():
        return outcome
    # The bootstrap would give an error of 0 no width. Repeats of a question count once.
    low, high = metrics.share_interval(error := labels[kept].mean(), len(set(groups[kept])))
    return outcome | {"error": error, "error_low": low, "error_high": high}


def thresholds_table(thresholds: pl.DataFrame, recipe: Recipe, labels: str) -> ResultTable:
    """Lay out the thresholds of a run, whose store has this recipe."""

    def asked(row: Mapping[str, Any]) -> str:
        return f"{100 * row['max_error']:g}%" if row["max_error"] < 1 else "any"

    def threshold(row: Mapping[str, Any]) -> str:
        return "out of reach" if row["threshold"] is None else probability_text(row["threshold"])

    def flag(row: Mapping[str, Any]) -> str:
        applies = row["threshold"] is not None and row["max_error"] < 1
        return f"--max-error {row['max_error']:g}" if applies else ""

    can_ask = recipe.decoding.decoder == "greedy" and recipe.prompt.task != "statement"
    columns: dict[str, CellFormat] = {
        "Error asked": asked,
        "Threshold": threshold,
        "Test answers that remain": "{answers:,} ({coverage:.0%})",
        "Test error, 95% interval": "{error:.1%} ({error_low:.1%} to {error_high:.1%})",
        "Validation: remain": "{validation_coverage:.0%}",
        "Validation: error": "{validation_error:.1%}",
        **({"Flag of probestack ask": flag} if can_ask else {}),
    }
    title = f"Error against threshold: '{thresholds['method'][0]}', {labels}"
    note = (
        "Answers whose probability is above the threshold are withheld, and the error is the share "
        "of the rest that is hallucinated. Thresholds are chosen on validation rows, so the test "
        "error may exceed the one asked."
    )
    return ResultTable("thresholds", title, thresholds, columns, note)
