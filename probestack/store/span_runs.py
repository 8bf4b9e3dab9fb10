"""Store the results of a span run: a probe run whose last block finds spans in long answers."""

import polars as pl

from probestack.store import schema
from probestack.store.run_specs import FusionBlock
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot

SPAN_BLOCK = FusionBlock(kind="spans")
RATINGS_FILE = "ratings.parquet"
HELD_OUT_FILE = "held_out.parquet"

FOUND_SPANS = pl.List(pl.Struct({"start": pl.Int32, "end": pl.Int32, "probability": pl.Float64}))
SPAN_RATINGS = pl.Schema(
    {
        "token_probabilities": pl.List(pl.Float32),
        "found": FOUND_SPANS,
        "probability": pl.Float64(),
        "flagged": pl.Boolean(),
    }
)
"""What a span detector says of an answer. The last two columns are about the whole answer."""


def marks_spans(snapshot: Snapshot, labels: str) -> bool:
    """Return whether the label set that a run would read has spans."""
    return "spans" in snapshot.labelled_for_run(labels).collect_schema()


def is_span_run(run: ProbeRun) -> bool:
    return SPAN_BLOCK in run.spec.blocks


def span_predictions(run: ProbeRun) -> pl.DataFrame:
    """Return the ratings of the validation and test answers in the run's own store.

    They follow each answer's key, `group`, `split` and true `spans`.
    """
    rows = run.rows.filter(pl.col("store").is_null(), pl.col("split") != "train")
    return rows.select(*schema.ANSWER_KEY, "group", "split", "spans").join(
        run.read_table(run.spec.blocks.index(SPAN_BLOCK), RATINGS_FILE),
        on=schema.ANSWER_KEY,
        maintain_order="left",
    )
