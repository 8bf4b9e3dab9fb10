"""Tables computed after extraction, saved part by part so that costly work is never done twice."""

import polars as pl

from probestack.store.commits import Attempt, Commit, commit, next_stem, record_path
from probestack.store.files import Files
from probestack.store.records import numbered_records

PART_FILE = "part.parquet"


def read_derived(files: Files, name: str, columns: pl.Schema) -> pl.DataFrame:
    """All parts, oldest first. Two processes may each have saved the same row."""
    parts = [
        Commit.read(files, record_path(f"derived/{name}/{number:05d}")).scan_table(files, PART_FILE)
        for number in numbered_records(files, f"derived/{name}")
    ]
    return pl.concat([pl.LazyFrame(schema=columns), *parts], how="diagonal").collect()


def append_derived(files: Files, name: str, table: pl.DataFrame) -> None:
    folder = f"derived/{name}"

    def write(attempt: Attempt) -> Commit:
        attempt.write_table(PART_FILE, table)
        return Commit()

    while not commit(files, next_stem(files, folder), write):
        pass
