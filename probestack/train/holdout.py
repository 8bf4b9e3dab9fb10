"""Split a run's rows by `--test-where`, so that no question is on both sides."""

import numpy as np
import polars as pl

from probestack.config.data import SPLITS
from probestack.config.train import TrainConfig
from probestack.data.splits import assign_splits
from probestack.errors import DataError
from probestack.progress import note
from probestack.store.sql import matching_rows


def splits_by_condition(samples: pl.LazyFrame, config: TrainConfig) -> pl.Series:
    """Put the rows that meet the condition in test, and divide the others 80:20 by question."""
    groups = samples.select("group").collect().to_series()
    splits = assign_splits(groups, test_share=0, seed=config.resplit_seed or 0)
    is_test = np.zeros(len(groups), bool)
    is_test[matching_rows(samples, config.test_where)] = True
    return splits.set(pl.Series(is_test), "test")


def without_test_questions(rows: pl.DataFrame, condition: str) -> pl.DataFrame:
    """Drop the other rows of each question that has a test row, and say where the rows went.

    They are not moved to test, which then holds only what the condition asked for.
    """
    is_test, is_own = pl.col("split") == "test", pl.col("store").is_null()
    kept = rows.filter(is_test | ~is_test.any().over("group"))
    subject = f"--test-where {condition!r}"
    if kept.filter(is_test, is_own).is_empty():
        raise DataError(
            f"No row is left to test on: none of the {len(rows.filter(is_own)):,} rows that the "
            f"run may use meets {subject}; change the condition."
        )
    if kept.filter(~is_test).is_empty():
        reason = "row meets" if len(kept) == len(rows) else "question has a row that meets"
        raise DataError(f"No row is left to train on: every {reason} {subject}; narrow it.")
    used = kept.filter(is_own | ~is_test)
    counts = ", ".join(f"{(used['split'] == split).sum():,} {split}" for split in SPLITS)
    dropped = {
        "whose question is also in test": len(rows) - len(kept),
        "of other stores, for meeting it": len(kept) - len(used),
    }
    omissions = "".join(
        f" Left out {n:,} row{'s' * (n > 1)} {which}." for which, n in dropped.items() if n
    )
    note(f"Rows by {subject}: {counts}.{omissions}")
    return kept
