"""The rows that a run trains, chooses and tests on."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from probestack.config.train import TrainConfig
from probestack.errors import DataError
from probestack.progress import note
from probestack.splits import assign_splits
from probestack.store import schema
from probestack.store.snapshot import Snapshot
from probestack.store.where import matching_rows


def select_rows(snapshots: Sequence[Snapshot], labels: str, config: TrainConfig) -> pl.DataFrame:
    """The rows that meet the condition, store by store. Only the first store gives test rows.

    No store's test question is trained on, so that the run can be tested on any of them.
    """
    own, *others = snapshots
    parts = [_rows_of(own, labels, config).drop(schema.TOKEN_SCORES)]
    for number, other in enumerate(others):
        rows = _rows_of(other, config.labels or other.labels_like(labels), config)
        parts.append(rows.with_columns(store=pl.lit(number)))
    rows = _without_test_questions(pl.concat(parts, how="diagonal"))
    rows = pl.concat([pl.DataFrame(schema=schema.RUN_ROWS), rows], how="diagonal")
    rows = rows.filter(pl.col("store").is_null() | (pl.col("split") != "test")).drop("context")
    for split in ("train", "validation"):
        _require_both_classes(rows.filter(split=split)["hallucinated"].drop_nulls(), split, labels)
    return rows.with_columns(pl.col("abstained").fill_null(False))


def _rows_of(snapshot: Snapshot, labels: str, config: TrainConfig) -> pl.DataFrame:
    samples = snapshot.labelled(labels)
    rows = samples.select(*(set(schema.RUN_ROWS) - {"store"}), "context").collect()
    if (matching := matching_rows(samples, config.where)) is not None:
        rows = rows[matching]
    if rows["hallucinated"].is_null().all():
        condition = f" and meets the condition {config.where!r}" if config.where else ""
        raise DataError(
            f"No row has a verdict in the labels '{labels}' of {snapshot.files.location}"
            f"{condition}; probes need labelled rows, so give references, or verdicts with "
            "`probestack label --from`."
        )
    if config.resplit_seed is None:
        return rows
    return rows.with_columns(split=assign_splits(rows["group"], seed=config.resplit_seed))


def shuffled(rows: pl.DataFrame, seed: Sequence[int]) -> pl.DataFrame:
    """The verdicts change places within each split, so that nothing is left to be learnt."""
    verdicts = rows["hallucinated"]
    source = np.arange(len(rows))
    for number, split in enumerate(("train", "validation", "test")):
        places = np.flatnonzero((rows["split"] == split) & verdicts.is_not_null())
        source[places] = np.random.default_rng([*map(abs, seed), number]).permutation(places)
    return rows.with_columns(verdicts[source])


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
