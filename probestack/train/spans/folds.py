"""Divide the rows of a span run into folds by source. The validation rows are one more fold.

Spans are scarce, so the probes learn from the validation rows too. Every choice is then made on
held-out scores: those that an answer gets from the probe that was fitted without its fold.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from probestack.data.splits import assign_folds

TEST_FOLD = -1


def span_folds(rows: pl.DataFrame, settings: Mapping[str, Any]) -> np.ndarray:
    """Return each row's fold. The folds count from 0, and none of them is empty."""
    folds = np.where(rows["split"] == "test", TEST_FOLD, 0)
    is_trained = (rows["split"] == "train").to_numpy()
    groups = rows["group"].filter(is_trained)
    folds[is_trained] = 1 + assign_folds(groups, settings["folds"], settings["seed"])
    return folds
