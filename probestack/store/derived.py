"""Tables computed after extraction, saved part by part so that costly work is never done twice."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import polars as pl

from probestack.store.commits import Attempt, Commit, commit, next_stem, record_path, sweep
from probestack.store.files import Files
from probestack.store.records import numbered_records

PART_FILE = "part.parquet"
_SECONDS_BETWEEN_SAVES = 15


def read_derived(files: Files, name: str, columns: pl.Schema) -> pl.DataFrame:
    """All parts, oldest first. Two processes may each have saved the same row."""
    parts = [
        Commit.read(files, record_path(f"derived/{name}/{number:05d}")).scan_table(files, PART_FILE)
        for number in numbered_records(files, f"derived/{name}")
    ]
    return pl.concat([pl.LazyFrame(schema=columns), *parts], how="diagonal").collect()


@contextmanager
def saving_derived(files: Files, name: str) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yields a function to call with new rows. They are saved now and then, and at any end."""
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
    sweep(files, [f"derived/{name}"])


def _append(files: Files, name: str, table: pl.DataFrame) -> None:
    folder = f"derived/{name}"

    def write(attempt: Attempt) -> Commit:
        attempt.write_table(PART_FILE, table)
        return Commit()

    while not commit(files, next_stem(files, folder), write):
        pass
