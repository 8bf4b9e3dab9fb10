"""Measure the probes of a target on test rows, each beside a baseline that reads no activations."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from probestack.config.data import SPLITS
from probestack.errors import DataError
from probestack.evaluate.analyses import MIN_TO_RESAMPLE, groups_by
from probestack.evaluate.measures import with_interval
from probestack.evaluate.targets.predictions import TargetTest, own_target_test
from probestack.sites import AFTER_TOKENS, describe_layer_and_head
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot

BASELINE = "baseline"


def best_probe(test: TargetTest) -> pl.Expr:
    """Return the index of the probe with the best main metric on validation rows."""
    return pl.col(f"validation_{test.main_metric}").arg_max()


def choose_methods(test: TargetTest) -> dict[str, int]:
    """Return the index in `predictions` of each kind's best site, and last that of the baseline."""
    probes = test.probes.with_row_index()
    # A probe of the first few tokens counts only if no other was trained.
    whole = probes.filter(~pl.col("position").str.starts_with(AFTER_TOKENS))
    kinds = (whole if len(whole) else probes).group_by("kind", maintain_order=True)
    best = kinds.agg(pl.col("index").get(best_probe(test)))
    return dict(best.iter_rows()) | {BASELINE: len(probes)}


def measure(
    test: TargetTest,
    indices: Sequence[int],
    intervals: Sequence[str],
    rows: np.ndarray | slice = slice(None),
) -> pl.DataFrame:
    """Return the test metrics of some predictions. `intervals` names those that get one."""
    predictions, columns = test.predictions[list(indices)][:, rows], dict[str, np.ndarray]()
    for name, metric in predictions.metrics(test.target.type, test.labels[rows]).items():
        wanted = name in intervals
        columns |= with_interval(name, metric, test.groups[rows]) if wanted else {name: metric()}
    return pl.DataFrame(columns).fill_nan(None)


def compare_to_baseline(test: TargetTest) -> pl.DataFrame:
    """Return a row of metrics for each method, with its paired gain in the main one."""
    methods = choose_methods(test)
    indices = list(methods.values())
    main = test.predictions[indices].metrics(test.target.type, test.labels)[test.main_metric]

    def gain(weights: np.ndarray | None = None) -> np.ndarray:
        values = main(weights)
        return values - values[-1]

    details = with_interval("over_baseline", gain, test.groups)
    return (
        pl.DataFrame({"method": list(methods)})
        .hstack(measure(test, indices, list(test.metrics)))
        .hstack(pl.DataFrame(details).fill_nan(None))
        .with_columns(description=pl.Series([_describe(test, index) for index in indices]))
    )


def _describe(test: TargetTest, index: int) -> str:
    if index < len(test.probes):
        probe = test.probes.row(index, named=True)
        site = describe_layer_and_head(probe["layer"], probe["head"])
        return f"best site: {probe['component']}, {probe['position']} ({site})"
    if test.target.type == "number":
        return f"always the training mean, {test.baseline:.4g}"
    return f"always the most common training class, {test.target.classes[int(test.baseline)]!r}"


def main_figures(snapshot: Snapshot, run: ProbeRun) -> dict[str, float]:
    """Return the main metric of each method of a repeat or a shuffle, on its own test rows."""
    assert run.spec.target
    try:
        test = own_target_test(snapshot, run, run.spec.target)
    except DataError:
        # A split may leave one value in test. The column `runs` shows that it did not count.
        return {}
    methods = choose_methods(test)
    figures = measure(test, list(methods.values()), ())[test.main_metric]
    return dict(zip(methods, figures, strict=True))


def break_down_target(test: TargetTest, by: str) -> pl.DataFrame:
    """Measure each method within each value of a column or an SQL expression."""
    methods, parts = choose_methods(test), []
    for value, places in groups_by(test.samples(), by).iter_rows():
        rows = np.array(places)
        measured = measure(test, list(methods.values()), [test.main_metric], rows)
        labels = test.labels[rows]
        size = min(labels.sum(), (~labels).sum()) if test.target.type == "binary" else len(rows)
        if size < MIN_TO_RESAMPLE:
            ends = (f"{test.main_metric}_{end}" for end in ("low", "high"))
            measured = measured.with_columns(**dict.fromkeys(ends, pl.lit(None, pl.Float64)))
        summary = {"value": value, "rows": len(rows), "method": list(methods)}
        parts.append(pl.DataFrame(summary).hstack(measured))
    return pl.concat(parts)


def count_rows(test: TargetTest) -> pl.DataFrame:
    """Count each split's rows by whether they are used. For a number, also give its spread."""
    text, value = pl.col("target"), pl.col("target_value")
    further = {
        "classes": value.drop_nulls().n_unique(),
        "untrained_class": (text.is_not_null() & value.is_null()).sum(),
    }
    if test.target.type == "number":
        further = {"mean": value.mean(), "deviation": value.std()}
    splits = test.all_rows.filter(draw=0).group_by("split")
    counts = splits.agg(rows=pl.len(), used=value.count(), no_target=text.null_count(), **further)
    return counts.sort(pl.col("split").cast(pl.Enum(SPLITS)))


def predicted_against_true(test: TargetTest) -> pl.DataFrame:
    """Return each test row's `id` and `target`, with what the main method `predicted`."""
    predicted = test.predictions.values[next(iter(choose_methods(test).values()))]
    if test.target.type == "number":
        return test.rows.select("id", target="target_value", predicted=pl.Series(predicted))
    names = pl.Series(test.target.classes).gather(predicted.astype(int))
    return test.rows.select("id", "target", predicted=names)


def measure_classes(test: TargetTest) -> pl.DataFrame:
    """Return the main method's precision and recall for each class."""
    rows, trained = predicted_against_true(test), test.run.rows.filter(split="train")["target"]
    counts = []
    for name in test.target.classes:
        is_true, is_predicted = rows["target"] == name, rows["predicted"] == name
        sizes = trained == name, is_true, is_predicted, is_true & is_predicted
        counts.append((name, *(each.sum() for each in sizes)))
    columns = ["class", "train_rows", "test_rows", "predicted", "right"]
    right = pl.col("right")
    return pl.DataFrame(counts, columns, orient="row").with_columns(
        precision=(right / pl.col("predicted")).fill_nan(None),
        recall=(right / pl.col("test_rows")).fill_nan(None),
        f1=(2 * right / (pl.col("predicted") + pl.col("test_rows"))).fill_nan(None),
    )
