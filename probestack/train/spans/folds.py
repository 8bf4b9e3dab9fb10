"""Divide the rows of a span run into folds by source. The validation rows are one more fold.

Spans are scarce, so the probes learn from the validation rows too. Every choice is then made on
held-out scores: those that an answer gets from the probe that was fitted without its fold.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from probestack.data.splits import assign_folds
from probestack.errors import DataError

TEST_FOLD = -1


def span_folds(rows: pl.DataFrame, settings: Mapping[str, Any]) -> np.ndarray:
    """Return each row's fold. The folds count from 0, and none of them is empty."""
    folds = np.where(rows["split"] == "test", TEST_FOLD, 0)
    is_trained = (rows["split"] == "train").to_numpy()
    groups = rows["group"].filter(is_trained)
    folds[is_trained] = 1 + assign_folds(groups, settings["folds"], settings["seed"])
    return folds


def require_spans_in_folds(rows: pl.DataFrame, settings: Mapping[str, Any]) -> None:
    """Refuse rows on which some fold's probe would never see a span."""
    rows = rows.drop_nulls("hallucinated")
    folds = set(span_folds(rows, settings)[rows["hallucinated"].to_numpy()]) - {TEST_FOLD}
    if len(folds) < 2:
        raise DataError("Too few sources have an answer with a span to train on; add answers.")
