"""Gather a span run's predictions with the answers that they are about."""

import polars as pl

from probestack.errors import ConfigError, DataError, listed
from probestack.evaluate.held_out import require_test_rows
from probestack.evaluate.spans.baselines import WRITER
from probestack.methods.spans.model import SpanModel
from probestack.methods.spans.signals import by_shard
from probestack.progress import note
from probestack.store import schema
from probestack.store.catalogue import describe_sites, without
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import span_predictions
from probestack.store.sql import column_values, input_columns

_TRUTH = *schema.ANSWER_KEY, "group", "split", "spans"
_READ = "question", "context", "response", "token_ranges", "token_logprobs"
_WRITER_COLUMNS = "writer", "model", "model_name", "model_id", "llm", "generator", "author"
_MAX_WRITERS = 40


def own_predictions(
    snapshot: Snapshot, run: ProbeRun, labels: str | None = None, writer: str | None = None
) -> pl.DataFrame:
    """Return the run's validation and test answers, as `measure_spans` takes them.

    Other `labels` change the test rows' true spans. `writer` is the column that names the writers.
    """
    require_test_rows(snapshot, run, "source")
    rows = span_predictions(run)
    if labels not in (None, run.spec.labels):
        others = span_labelled(snapshot, labels).select(*schema.ANSWER_KEY, other="spans").collect()
        rows = rows.join(others, schema.ANSWER_KEY, "left", maintain_order="left")
        spans = pl.when(split="test").then("other").otherwise("spans")
        rows = rows.with_columns(spans=spans).drop("other")
    return with_answers(snapshot, rows, writer)


def transfer_predictions(
    snapshot: Snapshot, run: ProbeRun, other: Snapshot, labels: str, writer: str | None
) -> pl.DataFrame:
    """Like `own_predictions`, with another store's test answers to sources that the run lacks."""
    learnt, location = run.all_rows.filter(pl.col("split") != "test"), other.files.location
    rows = span_labelled(other, labels).filter(split="test", draw=0).drop_nulls("spans")
    labelled = rows.select(_TRUTH).collect()
    unseen = labelled.join(learnt, "group", "anti", maintain_order="left")
    if unseen.is_empty():
        raise DataError(
            f"{location} has no test answer with span labels whose source the run '{run.name}' has "
            "not learnt from; extract it with other sources, or with a larger `test_share`."
        )
    if n_seen := len(labelled) - len(unseen):
        note(f"Left out {n_seen:,} test answers of {location}, whose sources the run has seen.")
    return rated_elsewhere(snapshot, run, other, unseen, writer)


def rated_elsewhere(
    snapshot: Snapshot,
    run: ProbeRun,
    other: Snapshot,
    rows: pl.DataFrame,
    writer: str | None = None,
) -> pl.DataFrame:
    """Return the run's own validation answers, and its ratings of some rows of another store."""
    model = SpanModel.of_run(snapshot.manifest, run)
    if lacking := without(model.sites, other.arrays):
        raise DataError(
            f"The span detector reads {describe_sites(lacking)}, which {other.files.location} "
            "lacks; add the sites with `probestack capture`."
        )
    rated = model.rate_stored(by_shard(other, rows.select(_TRUTH))).drop("place")
    validation = with_answers(snapshot, span_predictions(run).filter(split="validation"), None)
    # The writers of one store say nothing about those of another.
    parts = validation.drop(WRITER, strict=False), with_answers(other, rated, writer)
    return pl.concat(parts, how="diagonal")


def samples_of(snapshot: Snapshot, rows: pl.DataFrame) -> pl.LazyFrame:
    """Return the stored columns of these rows, with their own `split` and true spans."""
    own = rows.select(_TRUTH)
    own = own.with_columns(hallucinated=pl.col("spans").list.len() > 0)
    stored = snapshot.samples.drop("prompt_ids", "group", "split")
    return own.lazy().join(stored, schema.ANSWER_KEY, "left", maintain_order="left")


def span_labelled(snapshot: Snapshot, labels: str | None) -> pl.LazyFrame:
    """Return the samples with a label set's true spans. Refuse a set that marks none."""
    rows = snapshot.labelled(labels)
    if "spans" not in rows.collect_schema():
        raise DataError(
            f"The labels '{labels}' of {snapshot.files.location} mark no spans, so they cannot "
            "test a span detector; name a label set with spans in --labels."
        )
    return rows


def with_answers(snapshot: Snapshot, rows: pl.DataFrame, writer: str | None) -> pl.DataFrame:
    """Add the columns of the samples that the baselines read, and the writers if any are named."""
    snapshot.places_of(rows)  # This refuses a store that has lost some of the answers.
    samples = samples_of(snapshot, rows)
    writers = _guess_writers(samples) if writer is None else _named_writers(samples, writer)
    rows = rows.hstack(samples.select(_READ).collect())
    return rows if writers is None else rows.with_columns(writers.cast(pl.String).alias(WRITER))


def _guess_writers(samples: pl.LazyFrame) -> pl.Series | None:
    """Return the first input column that has a usual name and a few different values."""
    names = {
        name.strip().lower().replace(" ", "_").replace("-", "_"): name
        for name in input_columns(samples.collect_schema())
    }
    for name in (names[usual] for usual in _WRITER_COLUMNS if usual in names):
        values = column_values(samples, f"input.{name}")
        if not values.dtype.is_nested() and 1 < values.n_unique() <= _MAX_WRITERS:
            return values
    return None


def _named_writers(samples: pl.LazyFrame, writer: str) -> pl.Series:
    values = column_values(samples, writer)
    if values.dtype.is_nested() or values.n_unique() > _MAX_WRITERS:
        found = "lists or objects" if values.dtype.is_nested() else f"{values.n_unique():,} values"
        raise ConfigError(
            f"Expected at most {_MAX_WRITERS} writers in --writer, but '{writer}' has {found}; "
            f"the input's columns are {listed(input_columns(samples.collect_schema()))}."
        )
    return values
