"""Select a run's training, validation and test rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from probestack.config.data import SPLITS
from probestack.config.extract import LONG_FORM
from probestack.config.train import TrainConfig
from probestack.data.splits import assign_folds, assign_splits
from probestack.errors import ConfigError, DataError
from probestack.progress import note
from probestack.store import schema
from probestack.store.manifest import Manifest
from probestack.store.run_specs import Target
from probestack.store.runs import label_column
from probestack.store.snapshot import Snapshot
from probestack.store.sql import matching_rows
from probestack.train.holdout import splits_by_condition, without_test_questions
from probestack.train.spans.labels import check_spans, span_columns, with_spans_of
from probestack.train.target_source import TargetSource
from probestack.train.targets import require_varied, with_target_values

# With this many questions and the default shares, chance alone rarely leaves a split empty.
_ENOUGH_QUESTIONS = 30


def select_rows(
    snapshots: Sequence[Snapshot], labels: str, config: TrainConfig, with_spans: bool = False
) -> tuple[pl.DataFrame, Target | None]:
    """Select the rows that meet the condition, store by store, and return any target with them.

    Only the first store gives test rows. No store's test question is trained on, so that the run
    can be tested on any of the stores.
    """
    own, *others = snapshots
    source = TargetSource.in_store(own, config) if config.target else None
    if config.with_samples:
        require_sample_activations([each.manifest for each in snapshots])
    parts = [_rows_of(own, labels, config, source, with_spans).drop(schema.TOKEN_SCORES)]
    for number, other in enumerate(others):
        if (theirs := labels and (config.labels or other.labels_like(labels))) != labels:
            note(f"{other.files.location} has no labels '{labels}'; using its '{theirs}'.")
        part = _rows_of(other, theirs, config, source, with_spans)
        parts.append(part.with_columns(store=pl.lit(number)))
    selected = pl.concat([pl.DataFrame(schema=schema.RUN_ROWS), *parts], how="diagonal")
    if config.test_where:
        selected = without_test_questions(selected, config.test_where)
    rows = _without_overlap(selected, _unit_of(own))
    rows = rows.filter(pl.col("store").is_null() | (pl.col("split") != "test")).drop("context")
    _check_splits(snapshots, selected, rows, config)
    rows = rows.with_columns(pl.col("abstained").fill_null(False))
    if with_spans:
        check_spans(rows, labels)
        return rows, None
    if source is None:
        _check_verdicts(rows, labels, config)
        return rows, None
    rows, target = with_target_values(rows, source)
    require_varied(rows, target, config.test_where)
    return rows, target


def _check_verdicts(rows: pl.DataFrame, labels: str, config: TrainConfig) -> None:
    if config.with_samples and rows.filter(pl.col("draw") > 0)["hallucinated"].is_null().all():
        raise DataError(
            f"No sampled training answer has a verdict in the labels '{labels}'; use labels that "
            "come from references, or train without samples."
        )
    for split in ("train", "validation"):
        _require_both_classes(rows.filter(split=split)["hallucinated"].drop_nulls(), split, labels)
    if config.test_where and rows.filter(split="test")["hallucinated"].is_null().all():
        raise DataError(
            f"No row that meets --test-where {config.test_where!r} has a verdict in the labels "
            f"'{labels}'; hold out other rows, or label these."
        )


def _check_splits(
    snapshots: Sequence[Snapshot], selected: pl.DataFrame, rows: pl.DataFrame, config: TrainConfig
) -> None:
    """Refuse an empty training or validation split. A run may be tested on another store later."""
    stored, unit = [each.samples.select("split") for each in snapshots], _unit_of(snapshots[0])
    empty = [split for split in ("train", "validation") if split not in rows["split"]]
    if empty:
        reason = why_empty(
            empty[-1], selected, pl.concat(stored).collect()["split"], dict(config), unit
        )
        also = " The train split is empty too." * (len(empty) > 1)
        raise DataError(f"No {empty[-1]} row is left, and training needs some: {reason}.{also}")
    if "test" not in rows["split"]:
        reason = why_empty("test", rows, stored[0].collect()["split"], dict(config), unit)
        note(f"This run can be evaluated only on another store: {reason}.")


def require_sample_activations(manifests: Sequence[Manifest]) -> None:
    if not any(manifest.recipe.capture.sample_activations for manifest in manifests):
        raise ConfigError(
            "Training with samples needs their activations; extract with --samples and "
            "--sample-activations."
        )


def _rows_of(
    snapshot: Snapshot,
    labels: str,
    config: TrainConfig,
    source: TargetSource | None,
    with_spans: bool,
) -> pl.DataFrame:
    samples = snapshot.labelled_for_run(labels)
    rows = samples.select(*(set(schema.RUN_ROWS) - {"store"}), "context").collect()
    if with_spans:
        rows = rows.with_columns(span_columns(snapshot, labels))
    if source:
        rows = rows.with_columns(target=source.values(snapshot, samples))
    if config.test_where:
        rows = rows.with_columns(split=splits_by_condition(samples, config))
    if (matching := matching_rows(samples, config.where)) is not None:
        if len(rows) and not len(matching):
            raise DataError(
                f"No row has a {'target' if source else 'verdict'} and meets the condition "
                f"{config.where!r}: it matches no row of {snapshot.files.location}, so every split "
                "is empty; change --where."
            )
        rows = rows[matching]
    if source is None and rows["hallucinated"].is_null().all():
        condition = f" and meets the condition {config.where!r}" if config.where else ""
        raise DataError(
            f"No row has a verdict in the labels '{labels}' of {snapshot.files.location}"
            f"{condition}; probes need labelled rows, so give references, verdicts with "
            "`probestack label --from`, or a column to predict with --target."
        )
    if config.resplit_seed is not None and not config.test_where:
        rows = rows.with_columns(split=assign_splits(rows["group"], seed=config.resplit_seed))
    sampled = config.with_samples and snapshot.manifest.recipe.capture.sample_activations
    return rows.filter((pl.col("draw") == 0) | ((pl.col("split") == "train") & sampled))


def training_folds(rows: pl.DataFrame, settings: Mapping[str, Any]) -> np.ndarray:
    """Return a (fold, training row) mask of the rows that each fold holds out."""
    folds = assign_folds(rows.filter(split="train")["group"], settings["folds"], settings["seed"])
    return folds == np.arange(settings["folds"])[:, None]


def can_fold(rows: pl.DataFrame, settings: Mapping[str, Any]) -> bool:
    """Return whether every fold leaves both classes to fit on."""
    rows = rows.drop_nulls("hallucinated")
    labels = rows.filter(split="train")["hallucinated"]
    return all(labels.filter(~fold).n_unique() == 2 for fold in training_folds(rows, settings))


def shuffled(rows: pl.DataFrame, seed: Sequence[int]) -> pl.DataFrame:
    """Permute the labels within each split, so that there is nothing left to learn."""
    labels = rows[label_column(rows)]
    source = np.arange(len(rows))
    for number, split in enumerate(SPLITS):
        indices = np.flatnonzero((rows["split"] == split) & labels.is_not_null())
        source[indices] = np.random.default_rng([*map(abs, seed), number]).permutation(indices)
    if "spans" in rows.columns:
        return with_spans_of(rows, source)
    moved = schema.TARGET_ROWS if labels.name in schema.TARGET_ROWS else [labels.name]
    return rows.with_columns(rows[name][source] for name in moved)


def _unit_of(snapshot: Snapshot) -> str:
    """Name what a store's rows are grouped by."""
    return "source" if snapshot.manifest.recipe.prompt.task == LONG_FORM else "question"


def _without_overlap(rows: pl.DataFrame, unit: str) -> pl.DataFrame:
    """Keep a question or a source only in the last of train, validation and test that has it.

    Given splits may overlap, and a question may have moved between splits as the store grew.
    """
    stage = pl.col("split").cast(pl.Enum(SPLITS)).to_physical()
    same = ["group"] if unit == "source" else ["group", "context"]
    kept = rows.filter(stage == stage.max().over(same))
    if n_dropped := len(rows) - len(kept):
        note(f"Left out {n_dropped:,} rows whose {unit} is also in validation or test.")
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
        "add questions, or check any --where, the references and the labeller."
    )


def why_empty(
    split: str,
    selected: pl.DataFrame,
    stored: pl.Series,
    settings: Mapping[str, Any],
    unit: str = "question",
) -> str:
    """Return a clause that says that the split is empty, why, and what to do about it.

    `selected` holds the `group` and `split` of the rows that met the run's condition. `stored`
    holds the splits of all rows in the stores. `settings` are those of the run.
    """
    return f"the {split} split is empty, because {_cause(split, selected, stored, settings, unit)}"


def _cause(
    split: str, selected: pl.DataFrame, stored: pl.Series, settings: Mapping[str, Any], unit: str
) -> str:
    where, is_resplit = settings["where"], settings["resplit_seed"] is not None
    if test_where := settings.get("test_where"):
        n_left = selected.filter(pl.col("split") != "test")["group"].n_unique()
        return f"--test-where {test_where!r} leaves too few other {unit}s ({n_left}); narrow it"
    if split in selected["split"]:
        return (
            f"each of its {unit}s is also in a later split, and is kept only there; give the "
            f"splits different {unit}s, or draw new splits with --resplit-seed"
        )
    if where and not is_resplit and split in stored:
        return f"none of its rows meets the condition {where!r}; change --where"
    if split == "train":
        options = "`splits` (--splits) and any split column include train"
    else:
        options = f"`{split}_share` is above 0 and that `splits` (--splits) includes {split}"
    if (n_questions := selected["group"].n_unique()) >= _ENOUGH_QUESTIONS:
        return (
            f"the extraction put no {unit} in it; check that {options}, or draw new splits with "
            "--resplit-seed"
        )
    rows = f"the rows{f' that meet the condition {where!r}' if where else ''}"
    questions = f"only {n_questions} distinct {unit}{'s' * (n_questions != 1)}"
    repeats = f", and the repeats of a {unit} stay in one split" * (len(selected) > n_questions)
    check = "" if is_resplit else f", and check that {options}"
    return f"{rows} hold {questions}{repeats}; add other {unit}s{check}"
