"""Label sets from verdicts that were given elsewhere."""

from pathlib import Path

import polars as pl

from probestack.errors import DataError, listed
from probestack.extract.labelling import commit_labels, name_for
from probestack.extract.questions.cells import as_boolean, as_text
from probestack.extract.questions.grid import Header
from probestack.extract.questions.table import read_table, refuse_repeated_ids
from probestack.progress import note
from probestack.store import schema
from probestack.store.labels import LabelSet
from probestack.store.snapshot import Snapshot

_GIVEN = {"name": "given"}


def read_verdicts(path: str | Path, *, encoding: str | None = None) -> pl.DataFrame:
    """Read the columns `id` (unique text) and `hallucinated` (null where the cell is empty)."""
    header = Header(needed=frozenset({"id", "hallucinated"}))
    table = read_table(Path(path), header, encoding=encoding)
    id_column, verdict_column = table.find("id"), table.find("hallucinated")
    if id_column is None or verdict_column is None:
        raise DataError(
            f"{table.name}: expected the columns id and hallucinated but found "
            f"{listed(table.columns)}; rename them."
        )
    ids = table.convert(id_column, as_text)
    if None in ids:
        raise DataError(f"{table.place(ids.index(None))}: the id is empty; fill it in.")
    refuse_repeated_ids(table, ids, "keep one verdict for each id")
    return pl.DataFrame(
        {"id": ids, "hallucinated": table.convert(verdict_column, as_boolean)},
        schema={"id": pl.String, "hallucinated": pl.Boolean},
    )


def import_verdicts(
    snapshot: Snapshot, file: Path, name: str | None, encoding: str | None = None
) -> LabelSet:
    """Make a label set from a user's file, noting the ids that do not pair up."""
    verdicts = read_verdicts(file, encoding=encoding)
    stored = snapshot.main_samples.select("id").collect()
    unknown = verdicts.join(stored, "id", "anti", maintain_order="left")["id"]
    missing = stored.join(verdicts, "id", "anti", maintain_order="left")["id"]
    if len(unknown) == len(verdicts):
        raise DataError(
            f"None of the ids in {file} ({listed(unknown, 3)}) is in the store, whose ids are "
            f"{listed(missing, 3)}; take them from `probestack query`."
        )
    if verdicts["hallucinated"].is_null().all():
        raise DataError(f"{file} has no verdict in its column hallucinated; write 1 or 0 there.")
    if len(unknown):
        note(f"Ids in {file} that are unknown to the store: {listed(unknown, 5)}.")
    if len(missing):
        note(f"Ids left without a verdict, being missing from {file}: {listed(missing, 5)}.")
    return store_verdicts(snapshot, verdicts, name_for(snapshot, name, file.stem, _GIVEN))


def store_verdicts(snapshot: Snapshot, verdicts: pl.DataFrame, name: str) -> LabelSet:
    """Make a label set from a table of `id` and `hallucinated`, which speaks of main answers."""
    table = verdicts.select(
        "id", "hallucinated", draw=pl.lit(0, pl.Int32), abstained=False, score=None, raw=None
    )
    return commit_labels(snapshot, name, _GIVEN, table, schema.KEY)
