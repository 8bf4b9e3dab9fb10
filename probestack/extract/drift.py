"""Find where the input differs from the rows that a store holds, and say so in a plan."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import polars as pl

from probestack.errors import DataError, listed
from probestack.store.records import sha256
from probestack.store.schema import (
    OPTIONAL_INPUTS,
    optional_inputs,
    with_optional_inputs,
)
from probestack.store.shards import SAMPLES_FILE, ShardCommit
from probestack.store.snapshot import Snapshot

INPUT_KEY = ["id", "input_digest"]
_MIN_ROWS_OF_ANOTHER_SET = 10
_BOOLEAN_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def with_digests(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `input_digest`, which hashes a row's texts, references and split."""
    fields = [pl.col(name).fill_null("") for name in ("question", "context", "response", "split")]
    contents = pl.concat_str(*fields, pl.col("references").list.join("\x1f"), separator="\x1e")
    if optional := optional_inputs(rows):
        # A row without them has the digest that it would have in a file where no row has any.
        has_any = pl.any_horizontal(pl.col(optional).is_not_null())
        encoded = pl.struct(OPTIONAL_INPUTS).struct.json_encode()
        contents += pl.when(has_any).then(encoded).otherwise(pl.lit(""))
    texts = with_optional_inputs(rows).select(contents).to_series()
    digests = [sha256(text.encode())[:16] for text in texts]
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
        note_on_rows(ids, what)
        for what, condition in kinds.items()
        if len(ids := differing.filter(condition)["id"])
    ]


def note_on_rows(ids: pl.Series, what: str) -> str:
    """Say what has happened to some stored rows, as in "have been edited in the input"."""
    return f"{len(ids):,} of the stored rows {what}, and stay as they are (ids: {listed(ids, 5)})."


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


def edited_column_notes(snapshot: Snapshot, rows: pl.DataFrame) -> list[str]:
    """Report stored rows that differ from the input only in the columns under `input`.

    A column is compared only if a row was stored with it and the input still has it.
    """
    edits = []
    for stored in _stored_inputs(snapshot):
        both = stored.join(rows.select(*INPUT_KEY, now="input"), INPUT_KEY, maintain_order="left")
        before, now = _columns(both["input"]), _columns(both["now"])
        for name in (name for name in before if name in now):
            edited = both.filter(_differs(before[name], now[name]))
            edits += [edited.select("id", column=pl.lit(name))] if len(edited) else []
    if not edits:
        return []
    ids, names = (column.unique(maintain_order=True) for column in pl.concat(edits))
    columns = f"the column{'s' * (len(names) > 1)} {listed(names, 5)}"
    return [note_on_rows(ids, f"have been edited in the input ({columns})")]


def _stored_inputs(snapshot: Snapshot) -> list[pl.DataFrame]:
    """Return the stored rows, in one table for each set of columns and types under `input`.

    In a single table, a column that a shard was stored without would look like an empty one.
    """

    def read(shard: ShardCommit) -> pl.DataFrame:
        samples = shard.scan_table(snapshot.files, SAMPLES_FILE)
        return samples.filter(draw=0).select(*INPUT_KEY, "input").collect()

    by_type = defaultdict(list)
    with ThreadPoolExecutor() as pool:
        for table in pool.map(read, snapshot.shards):
            by_type[str(table.schema["input"])].append(table)
    return [pl.concat(tables) for tables in by_type.values()]


def _columns(inputs: pl.Series) -> dict[str, pl.Series]:
    # The series are renamed, because polars would take a name such as "*" for a pattern.
    columns = inputs.struct.unnest() if inputs.dtype == pl.Struct else ()
    return {column.name: column.alias("value") for column in columns}


def _differs(before: pl.Series, now: pl.Series) -> pl.Series:
    """Compare two columns' values. New rows can widen a type, so that 1990 becomes "1990"."""
    if before.dtype == now.dtype:
        return before.ne_missing(now)
    # At most one of the two is text, so equal values are the same number or boolean.
    same = (_as_numbers(before) == _as_numbers(now)).fill_null(False)
    return ~(same | (before.is_null() & now.is_null()))


def _as_numbers(column: pl.Series) -> pl.Series:
    words = column.cast(pl.String).str.to_lowercase()
    return words.replace(_BOOLEAN_WORDS).cast(pl.Float64, strict=False)
