"""Store tables that are computed after extraction, in parts, so that no costly work is repeated."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import polars as pl

from probestack.store import schema
from probestack.store.commits import (
    Attempt,
    Commit,
    commit,
    commit_version,
    newest_record,
    next_stem,
    record_path,
    remove_losing_attempts,
)
from probestack.store.files import Files
from probestack.store.records import numbered_records
from probestack.store.strays import own_names

PART_FILE = "part.parquet"
_SECONDS_BETWEEN_SAVES = 15

SCORES_FILE = "scores.parquet"
_PREFIX = "score-"


def read_derived(files: Files, name: str, columns: pl.Schema) -> pl.DataFrame:
    """Read all parts of a table, oldest first. Two processes may each have saved the same row."""
    parts = [
        Commit.read(files, record_path(f"derived/{name}/{number:05d}")).scan_table(files, PART_FILE)
        for number in numbered_records(files, f"derived/{name}")
    ]
    return pl.concat([pl.LazyFrame(schema=columns), *parts], how="diagonal").collect()


@contextmanager
def saving_derived(files: Files, name: str) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yield a function that takes new rows. They are saved periodically, and on any exit."""
    unsaved, saved_at = list[pl.DataFrame](), time.monotonic()

    def add(rows: pl.DataFrame) -> None:
        nonlocal unsaved, saved_at
        unsaved.append(rows)
        if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
            _append(files, name, pl.concat(unsaved))
            unsaved, saved_at = [], time.monotonic()

    try:
        yield add
    finally:
        if unsaved:
            _append(files, name, pl.concat(unsaved))
    remove_losing_attempts(files, [f"derived/{name}"])


def _append(files: Files, name: str, table: pl.DataFrame) -> None:
    folder = f"derived/{name}"

    def write(attempt: Attempt) -> Commit:
        attempt.write_table(PART_FILE, table)
        return Commit()

    while not commit(files, next_stem(files, folder), write):
        pass


class ScoreCommit(Commit):
    helper: dict[str, str]
    """Everything besides the answers that determines the values, such as a helper model."""


@dataclass(frozen=True)
class StoredScore:
    """One version of an uncertainty score."""

    name: str
    helper: dict[str, str]
    table: pl.DataFrame
    """A table with one row for each main answer that was scored."""


def find_score(files: Files, name: str) -> StoredScore | None:
    """Read the newest version of a score, or return None if the store has none."""
    if not (path := newest_record(files, f"derived/{_PREFIX}{name}")):
        return None
    record = ScoreCommit.read(files, path)
    return StoredScore(name, record.helper, record.scan_table(files, SCORES_FILE).collect())


def read_scores(files: Files) -> list[StoredScore]:
    names = (
        name.removeprefix(_PREFIX)
        for name in own_names(files, "derived")
        if name.startswith(_PREFIX)
    )
    return [score for name in names if (score := find_score(files, name))]


def write_score(files: Files, score: StoredScore) -> StoredScore:
    """Commit a new version of a score, and return it.

    The rows of the previous version are kept, unless another helper model computed them.
    """

    def revise() -> pl.DataFrame | None:
        table, newest = schema.conform(score.table, schema.SCORES), find_score(files, score.name)
        if not newest or newest.helper != score.helper:
            return table
        table = pl.concat([newest.table, table]).unique(schema.KEY, keep="last").sort(schema.KEY)
        return None if newest.table.sort(schema.KEY).equals(table) else table

    record = ScoreCommit(helper=score.helper)
    commit_version(files, f"derived/{_PREFIX}{score.name}", SCORES_FILE, record, revise)
    return find_score(files, score.name) or score


def describe_score(score: StoredScore) -> str:
    helper = f", by {score.helper['model']}" if score.helper else ""
    return f"Score '{score.name}': {len(score.table):,} questions{helper}"
