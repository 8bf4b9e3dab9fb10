"""The rows that a run trains, chooses and tests on."""

import polars as pl

from probestack.config.train import TrainConfig
from probestack.errors import DataError
from probestack.progress import note
from probestack.splits import assign_splits
from probestack.store import schema
from probestack.store.snapshot import Snapshot
from probestack.store.where import matching_rows


def select_rows(snapshot: Snapshot, labels: str, config: TrainConfig) -> pl.DataFrame:
    """The rows that meet the condition, in the store's order."""
    samples = snapshot.labelled(labels)
    rows = samples.select(*schema.RUN_ROWS, "context").collect()
    if (matching := matching_rows(samples, config.where)) is not None:
        rows = rows[matching]
    if rows["hallucinated"].is_null().all():
        condition = f" and meets the condition {config.where!r}" if config.where else ""
        raise DataError(
            f"No row has a verdict in the labels '{labels}'{condition}; probes need labelled "
            "rows, so give references, or verdicts with `probestack label --from`."
        )
    if config.resplit_seed is not None:
        rows = rows.with_columns(split=assign_splits(rows["group"], seed=config.resplit_seed))
    rows = _without_test_questions(rows).drop("context")
    for split in ("train", "validation"):
        _require_both_classes(rows.filter(split=split)["hallucinated"].drop_nulls(), split, labels)
    return rows.with_columns(pl.col("abstained").fill_null(False))


def _without_test_questions(rows: pl.DataFrame) -> pl.DataFrame:
    """Given splits may overlap, and a question may have moved between them as the store grew."""
    in_test = pl.col("split") == "test"
    kept = rows.filter(in_test | ~in_test.any().over("group", "context"))
    if n_dropped := len(rows) - len(kept):
        note(f"Left out {n_dropped:,} train and validation rows whose question is also in test.")
    return kept


def _require_both_classes(verdicts: pl.Series, split: str, labels: str) -> None:
    if verdicts.is_empty():
        found = f"No {split} row has a verdict"
    elif verdicts.n_unique() == 1:
        found = (
            f"All {len(verdicts):,} {split} rows are {'hallucinated' if verdicts[0] else 'right'}"
        )
    else:
        return
    raise DataError(
        f"{found} in the labels '{labels}', and a probe needs both classes; "
        "add questions, or check the references and the labeller."
    )
