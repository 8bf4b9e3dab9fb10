"""Tables that are replaced by committing a new version beside the old. Readers take the newest."""

from collections.abc import Callable

import polars as pl

from probestack.store.commits import (
    ATTEMPT_FOLDER,
    COMMITTED_MARK,
    Attempt,
    Commit,
    commit,
    next_stem,
    record_path,
    sweep,
)
from probestack.store.files import Files
from probestack.store.records import numbered_records


def newest_record(files: Files, folder: str) -> str | None:
    """Its path. A version whose record was deleted still counts, so that reading it is an error."""
    newest = max(numbered_records(files, folder), default=-1)
    for attempt in filter(None, map(ATTEMPT_FOLDER.fullmatch, files.names(folder))):
        number = int(attempt["stem"])
        if number > newest and COMMITTED_MARK in files.names(f"{folder}/{attempt[0]}"):
            newest = number
    return None if newest < 0 else record_path(f"{folder}/{newest:05d}")


def commit_version(
    files: Files, folder: str, name: str, record: Commit, revise: Callable[[], pl.DataFrame | None]
) -> None:
    """`revise` makes the table from the newest version, or gives None if that says the same.

    It is asked again whenever another process commits first.
    """

    def write(attempt: Attempt) -> Commit:
        assert table is not None
        attempt.write_table(name, table)
        return record

    while True:
        # The number first: if a version appears while `revise` reads, this commit loses to it.
        stem, table = next_stem(files, folder), revise()
        if table is None or commit(files, stem, write):
            break
    sweep(files, [folder])
