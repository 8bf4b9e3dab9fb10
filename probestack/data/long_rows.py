"""Tell whether rows are for the task `long_form`, and keep the answers to one source together."""

import polars as pl

from probestack.config.data import SPLITS
from probestack.data import names
from probestack.data.cells import name_key, shown
from probestack.data.long_form import SENTENCE_CHARACTERS
from probestack.data.rows import INPUT_PREFIX
from probestack.data.splits import n_seen_test_rows

_PARAGRAPH_CHARACTERS = 300
_SOURCES_A_REQUEST = 5


def long_form_reason(rows: pl.DataFrame) -> str | None:
    """Say why the rows suit the task `long_form`, or return None if they do not."""
    if rows["spans"].count():
        return "the rows have spans"
    if rows["choices"].count() or rows["references"].list.len().sum():
        return None
    has_sources = 2 * rows["context"].count() > len(rows)
    length = rows.select(pl.col("response").str.len_chars().median().fill_null(0)).item()
    if has_sources and length >= SENTENCE_CHARACTERS:
        return "the rows have long answers and their sources"
    is_plain_question = (rows["question"] != "").any() and not rows["messages"].count()
    if is_plain_question and length >= _PARAGRAPH_CHARACTERS:
        return "the given answers are paragraphs"
    n_sources, n_requests = rows["context"].n_unique(), rows["question"].n_unique()
    if has_sources and not length and n_sources >= _SOURCES_A_REQUEST * n_requests:
        return "the same request is made of many sources, and there are no references"
    return None


def source_texts(rows: pl.DataFrame) -> pl.Series:
    """Return what identifies each row's source: its text, or else its id. It is null without."""
    ids = [
        pl.col(name).cast(pl.String)
        for name in rows.columns
        if name.startswith(INPUT_PREFIX)
        and name_key(name.removeprefix(INPUT_PREFIX)) in names.SOURCE_IDS
    ]
    return rows.select(pl.coalesce("context", *ids)).to_series()


def source_notes(rows: pl.DataFrame) -> list[str]:
    """Say if the splits share sources, or if the sources are too few to fill them."""
    notes = []
    if count := n_seen_test_rows(rows):
        notes.append(f"{count:,} of the test rows have a source that is in train or validation.")
    n_sources = rows["group"].n_unique()
    if n_sources < len(SPLITS) < len(rows) and rows["split"].n_unique() < len(SPLITS):
        notes.append(
            f"The answers to one source stay in one split, and {n_sources} is too few sources "
            "for three splits; add sources to train a detector on these rows."
        )
    return notes


def repeated_answer_notes(rows: pl.DataFrame) -> list[str]:
    """Say if an answer has several rows with different spans, as in a table with a row a span."""
    answer = pl.struct("group", "question", "response")
    repeated = rows.filter(pl.col("spans").is_not_null()).filter(answer.is_duplicated())
    differing = repeated.unique(["group", "question", "response", "spans"], maintain_order=True)
    if (differing := differing.filter(answer.is_duplicated())).is_empty():
        return []
    return [
        f"{len(differing):,} rows repeat an answer with other spans, such as "
        f"{shown(differing['response'][0], 40)}. Each row is an answer of its own, in which the "
        "other rows' spans count as supported; give an answer's spans in one cell."
    ]


def by_source(rows: pl.DataFrame) -> pl.DataFrame:
    """Put each row beside the first of its source, so that the model reads that source once."""
    numbered = rows.with_row_index("_place")
    return numbered.sort(pl.col("_place").min().over("group"), "_place").drop("_place")
