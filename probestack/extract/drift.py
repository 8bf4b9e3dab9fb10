"""Report how the input differs from the rows that a store already holds."""

import polars as pl

from probestack.errors import DataError, listed
from probestack.store.records import sha256

INPUT_KEY = ["id", "input_digest"]
_MIN_ROWS_OF_ANOTHER_SET = 10


def with_digests(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `input_digest`, which hashes a row's texts, references and split."""
    fields = [pl.col(name).fill_null("") for name in ("question", "context", "response", "split")]
    contents = pl.concat_str(*fields, pl.col("references").list.join("\x1f"), separator="\x1e")
    digests = [sha256(text.encode())[:16] for text in rows.select(contents).to_series()]
    return rows.with_columns(input_digest=pl.Series(digests, dtype=pl.String))


def drift_notes(stored: pl.DataFrame, rows: pl.DataFrame, all_ids: pl.Series) -> list[str]:
    """Report stored rows that the input no longer has as they are; refuse ids that have moved.

    `rows` are the input's within its limit, and `all_ids` also those beyond it.
    """
    differing = stored.join(rows, INPUT_KEY, "anti", maintain_order="left")
    _refuse_moved_ids(differing, rows.select(INPUT_KEY).join(stored, INPUT_KEY, "anti"))
    wanted, known = pl.col("id").is_in(rows["id"].implode()), pl.col("id").is_in(all_ids.implode())
    n_edited = len(differing.filter(wanted))
    if len(differing) == len(stored) and n_edited >= _MIN_ROWS_OF_ANOTHER_SET:
        raise DataError(
            f"All {n_edited:,} rows that share an id with the store differ from it, so this seems "
            "to be another question set; write it to another store."
        )
    kinds = {
        "have been edited in the input (text, references or split)": wanted,
        "have been removed from the input, or edited without an id column": ~known,
        "are beyond the limit": known & ~wanted,
    }
    return [
        f"{len(ids):,} stored rows {what}, and stay in the store as they are: {listed(ids, 5)}."
        for what, condition in kinds.items()
        if len(ids := differing.filter(condition)["id"])
    ]


def _refuse_moved_ids(differing: pl.DataFrame, unmatched: pl.DataFrame) -> None:
    """Refuse stored rows that now have other ids in the input.

    They would be extracted a second time, and the rows that took their ids would never be.
    """
    others = unmatched.unique("input_digest")
    moved = differing.join(others, "input_digest", suffix="_now", maintain_order="left")
    if len(moved):
        raise DataError(
            f"{len(moved):,} stored rows have other ids in the input now, such as "
            f"'{moved['id'][0]}', which is '{moved['id_now'][0]}'; keep each row's id, unique "
            "across the files, or write to another store."
        )
