"""Label sets from verdicts that were given elsewhere."""

from pathlib import Path

import polars as pl

from probestack.errors import DataError, listed
from probestack.extract.labelling import commit_labels, name_for
from probestack.extract.questions.table import read_verdicts
from probestack.progress import note
from probestack.store import schema
from probestack.store.labels import LabelSet
from probestack.store.snapshot import Snapshot

_GIVEN = {"name": "given"}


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
