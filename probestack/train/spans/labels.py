"""Give the rows of a span run their true spans, or for a control those of other rows."""

import numpy as np
import polars as pl

from probestack.errors import DataError
from probestack.progress import note
from probestack.store import schema
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import marks_spans

_HAS_SPANS = pl.col("spans").list.len() > 0


def span_columns(snapshot: Snapshot, labels: str) -> pl.DataFrame:
    """Return every sample's `spans` and `characters`. One without span labels has no verdict."""
    if not marks_spans(snapshot, labels):
        raise DataError(
            f"The labels '{labels}' of {snapshot.files.location} mark no spans, so that store "
            "cannot help to train a span detector; leave it out, or label its spans."
        )
    characters = pl.col("response").str.len_chars()
    samples = snapshot.labelled(labels)
    return samples.select("spans", characters=characters, hallucinated=_HAS_SPANS).collect()


def check_spans(rows: pl.DataFrame, labels: str) -> None:
    """Refuse rows that leave some fold no span to learn from, and note what cannot be measured."""
    labelled = rows.drop_nulls("spans")
    marked = labelled.filter(_HAS_SPANS)["split"]
    for split in "train", "validation":
        if split not in marked:
            raise DataError(
                f"None of the {len(labelled.filter(split=split)):,} {split} answers in the labels "
                f"'{labels}' has a span, and a span detector needs some; add answers with spans, "
                "or draw other splits with --resplit-seed."
            )
    if "test" in rows["split"] and "test" not in marked:
        note(
            "No test answer has a span, so this run can be neither evaluated here nor exported; "
            "add answers with spans, or draw other splits with --resplit-seed."
        )
    if labelled.filter(pl.col("split") != "test")["hallucinated"].all():
        note(
            "Every answer to learn from has a span, so the detector will flag every whole answer, "
            "and only its spans will tell anything; add clean answers."
        )


def with_spans_of(rows: pl.DataFrame, donors: np.ndarray) -> pl.DataFrame:
    """Give each row its donor's spans, stretched so that they cover the same share of the text."""
    lengths = rows["characters"].to_numpy()
    stretches = lengths / np.maximum(1, lengths[donors])
    moved = [
        spans and _stretched(spans, stretch)
        for spans, stretch in zip(rows["spans"][donors].to_list(), stretches, strict=True)
    ]
    rows = rows.with_columns(spans=pl.Series(moved, dtype=schema.SPANS))
    return rows.with_columns(hallucinated=_HAS_SPANS)


def _stretched(spans: list[dict[str, int]], stretch: float) -> list[dict[str, int]]:
    scaled = ({side: round(offset * stretch) for side, offset in span.items()} for span in spans)
    return [span for span in scaled if span["start"] < span["end"]]
