"""Summarise an evaluation in a few sentences, with any reasons for caution."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from probestack import metrics
from probestack.evaluate.held_out import HeldOutRows
from probestack.evaluate.measures import REFERENCE
from probestack.evaluate.table import bracketed
from probestack.methods.rules import DecisionRule

FEW_TEST_ROWS = 30
_FEW_VALIDATION_ROWS = 10
_POOR_CALIBRATION = 0.1


def verdict(
    methods: pl.DataFrame,
    name: str,
    rules: Mapping[str, DecisionRule],
    held_out: HeldOutRows,
    validation_labels: np.ndarray,
) -> list[str]:
    """Return the sentences about the method with this name."""
    rows = {row["method"]: row for row in methods.iter_rows(named=True)}
    main, labels = rows[name], held_out.labels
    sentences = [
        f"'{name}' has an AUROC of {bracketed('auroc').format_map(main)} on "
        f"{len(labels):,} test answers, of which {labels.mean():.0%} are hallucinated by the "
        f"labels '{held_out.label_set}'."
    ]
    if name != REFERENCE and REFERENCE in rows:
        sentences.append(_against_reference(main))
    _, coverage, risk = metrics.risk_coverage(rules[name].ranking(held_out.values), labels)
    half = np.searchsorted(coverage, 0.5)
    sentences.append(
        f"Of the {coverage[half]:.0%} that it trusts most, {risk[half]:.0%} are hallucinated."
    )
    sentences += _cautions(main, rows["length"], held_out)
    if (n_rarer := min(validation_labels.sum(), (~validation_labels).sum())) < _FEW_VALIDATION_ROWS:
        sentences.append(f"Caution: the rarer class has only {n_rarer} of the validation answers.")
    return sentences


def _against_reference(row: Mapping[str, Any]) -> str:
    if row["over_ma_low"] > 0:
        relation = "is better than"
    else:
        relation = "is worse than" if row["over_ma_high"] < 0 else "cannot be told from"
    gain = bracketed("over_ma", "+").format_map(row)
    return f"It {relation} {REFERENCE}, the best single layer: {gain}."


def _cautions(
    main: Mapping[str, Any], length: Mapping[str, Any], held_out: HeldOutRows
) -> Iterator[str]:
    if (n_rarer := min(held_out.labels.sum(), (~held_out.labels).sum())) < FEW_TEST_ROWS:
        yield f"Caution: the rarer class has only {n_rarer} of the test answers."
    if (n_questions := len(set(held_out.groups))) < min(FEW_TEST_ROWS, len(held_out.groups)):
        yield f"Caution: the intervals resample questions, and the test has only {n_questions}."
    if main["auroc_low"] <= 0.5:
        yield "Caution: it is not shown to be better than chance."
    by_length = max(length["auroc"], 1 - length["auroc"])
    if by_length >= main["auroc_low"] and not length["auroc_low"] <= 0.5 <= length["auroc_high"]:
        yield f"Caution: the answer's length alone reaches {by_length:.3f}, so may be all it sees."
    if main["calibration_error"] > _POOR_CALIBRATION:
        yield f"Caution: its probabilities are off by {main['calibration_error']:.2f} on average."
