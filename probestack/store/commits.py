"""The one way that data enters a store: write an attempt, then commit it if nobody else has.

A unit (a shard, a version of a label set, a block of probes) is named by its stem, such as
`shards/00003`. Each attempt at it has a folder `<stem>-<attempt>`. Readers follow commit records
alone, and nothing committed is ever rewritten.
"""

import errno
import io
import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress

import polars as pl
from pydantic import Field

from probestack.errors import StoreError, TransientError
from probestack.store.files import TEMPORARY_SUFFIX, Files
from probestack.store.records import (
    Record,
    StoredFields,
    damaged,
    numbered_records,
    read_committed,
    sha256,
)

COMMITTED_MARK = "committed"
"""An empty file left in a winning attempt, by which a deleted record can be told from a crash."""

ATTEMPT_FOLDER = re.compile(r"(?P<stem>(?:.+/)?(?:\d+|spec))-[0-9a-f]{12}")

_LASTING = errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR


class FileEntry(StoredFields):
    size: int
    sha256: str


class Commit(Record):
    folder: str = ""
    """The winning attempt."""
    files: dict[str, FileEntry] = Field(default_factory=dict)

    def read_file(self, files: Files, name: str) -> bytes:
        path, entry = f"{self.folder}/{name}", self.files[name]
        data = read_committed(files, path)
        if len(data) != entry.size:
            raise damaged(files, path, f"has {len(data):,} bytes, not {entry.size:,}")
        if sha256(data) != entry.sha256:
            raise damaged(files, path, "does not match its checksum")
        return data

    def scan_table(self, files: Files, name: str) -> pl.LazyFrame:
        return pl.scan_parquet(self.read_file(files, name))


def record_path(stem: str) -> str:
    return re.sub("^shards/", "commits/", stem) + ".json"


def is_committed(files: Files, stem: str) -> bool:
    try:
        files.read(record_path(stem))
    except FileNotFoundError:
        return False
    return True


class Attempt:
    def __init__(self, files: Files, stem: str) -> None:
        self._files = files
        self.folder = f"{stem}-{secrets.token_hex(6)}"
        self.entries: dict[str, FileEntry] = {}

    def write(self, name: str, data: bytes | memoryview) -> None:
        self._files.write(f"{self.folder}/{name}", data)
        self.entries[name] = FileEntry(size=len(data), sha256=sha256(data))

    def write_table(self, name: str, table: pl.DataFrame) -> None:
        buffer = io.BytesIO()
        table.write_parquet(buffer, compression="zstd")
        self.write(name, buffer.getvalue())


def commit(files: Files, stem: str, write: Callable[[Attempt], Commit]) -> bool:
    """Let `write` fill an attempt and describe it, then commit. False if another attempt won."""
    attempt = Attempt(files, stem)
    try:
        described = write(attempt)
        record = described.model_copy(update={"folder": attempt.folder, "files": attempt.entries})
    except Exception as error:
        files.remove(attempt.folder)
        if not isinstance(error, OSError):
            raise
        # The winner sweeps other attempts away, also while they are being written.
        if is_committed(files, stem):
            return False
        raise unwritable(files, stem, error) from None
    try:
        won = record.create(files, record_path(stem))
    except OSError as error:
        # The record may stand all the same, so its attempt is left for a sweep to judge.
        raise unwritable(files, stem, error) from None
    if won:
        with suppress(OSError):
            files.write(f"{attempt.folder}/{COMMITTED_MARK}", b"")
    else:
        files.remove(attempt.folder)
    return won


def next_stem(files: Files, folder: str) -> str:
    return f"{folder}/{max(numbered_records(files, folder), default=-1) + 1:05d}"


def unwritable(files: Files, what: str, error: OSError) -> StoreError:
    return (StoreError if error.errno in _LASTING else TransientError)(
        f"Cannot write {what} in {files.location} ({error.strerror or error}); nothing committed "
        "is lost, so mend that and run the same command again."
    )


def remove_losing_attempts(files: Files, folders: Iterable[str]) -> None:
    """Remove the attempts and drafts that have lost. Any that may still win are left alone."""
    for folder in folders:
        names = files.names(folder)
        present = set(names)
        for name in names:
            path = f"{folder}/{name}".lstrip("/")
            attempt = ATTEMPT_FOLDER.fullmatch(path)
            beaten_draft = name.endswith(TEMPORARY_SUFFIX) and name.rsplit(".", 2)[0] in present
            if beaten_draft or (attempt and _has_lost(files, attempt)):
                files.remove(path)


def _has_lost(files: Files, attempt: re.Match[str]) -> bool:
    stem = attempt["stem"]
    return is_committed(files, stem) and Commit.read(files, record_path(stem)).folder != attempt[0]


def check_name(name: str, what: str) -> str:
    """Names of label sets and probe runs become folders."""
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise StoreError(
            f"{name!r} cannot name a {what}; use up to 100 letters, digits and . _ + - signs."
        )
    return name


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
    remove_losing_attempts(files, [folder])
