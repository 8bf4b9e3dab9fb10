"""Add data to a store: write an attempt, then commit it unless another process already has.

A unit is a shard, a version of a label set, or a block of probes. It is named by its stem, such as
`shards/00003`. Each attempt to write it has a folder `<stem>-<attempt>`. Readers follow only the
commit records, and nothing committed is ever rewritten.
"""

import errno
import io
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime

import polars as pl
from pydantic import Field
from typing_extensions import TypedDict

from probestack.errors import StoreError, TransientError
from probestack.store.files import TEMPORARY_SUFFIX, Files
from probestack.store.records import (
    Record,
    damaged,
    numbered_records,
    read_committed,
    sha256,
)

COMMITTED_MARK = "committed"
"""The name of an empty file in a winning attempt. It tells a deleted record from a crash."""

ATTEMPT_FOLDER = re.compile(r"(?P<stem>(?:.+/)?(?:\d+|spec))-[0-9a-f]{12}")

SET_ASIDE = "set-aside"
"""The folder that holds what was taken out of a store. Readers ignore it."""

VALID_NAME = re.compile(r"\w[\w.+-]{0,99}")

_PERMANENT_ERRORS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOTDIR,
)


class FileEntry(TypedDict):
    """A committed file. It is a plain dictionary, since a large store has a hundred thousand."""

    size: int
    sha256: str


class Commit(Record):
    """The record that makes an attempt's files part of the store."""

    folder: str = ""
    """The folder of the winning attempt."""
    files: dict[str, FileEntry] = Field(default_factory=dict)

    @property
    def size(self) -> int:
        """The number of bytes in the committed files."""
        return sum(entry["size"] for entry in self.files.values())

    def read_file(self, files: Files, name: str) -> bytes:
        """Read one of the committed files, and check its size and checksum."""
        path, entry = f"{self.folder}/{name}", self.files[name]
        data = read_committed(files, path)
        if len(data) != entry["size"]:
            raise damaged(files, path, f"has {len(data):,} bytes, not {entry['size']:,}")
        if sha256(data) != entry["sha256"]:
            raise damaged(files, path, "does not match its checksum")
        return data

    def scan_table(self, files: Files, name: str) -> pl.LazyFrame:
        return pl.scan_parquet(self.read_file(files, name))


def record_path(stem: str) -> str:
    """Return the path of a unit's commit record."""
    return re.sub("^shards/", "commits/", stem) + ".json"


def is_committed(files: Files, stem: str) -> bool:
    try:
        files.read(record_path(stem))
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


class Attempt:
    """A uniquely named folder that one process fills. Readers ignore it until it is committed."""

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
    """Commit a unit, and return False if another attempt was committed first.

    `write` fills the attempt with files and returns the record that describes them.
    """
    attempt = Attempt(files, stem)
    try:
        described = write(attempt)
        record = described.model_copy(update={"folder": attempt.folder, "files": attempt.entries})
    except Exception as error:
        files.remove(attempt.folder)
        if not isinstance(error, OSError):
            raise
        # The winner removes other attempts, even while they are being written.
        if is_committed(files, stem):
            return False
        raise unwritable(files, stem, error) from None
    try:
        won = record.create(files, record_path(stem))
    except OSError as error:
        # The record may have been created despite the error, so its attempt must stay.
        raise unwritable(files, stem, error) from None
    if won:
        with suppress(OSError):
            files.write(f"{attempt.folder}/{COMMITTED_MARK}", b"")
    else:
        files.remove(attempt.folder)
    return won


def next_stem(files: Files, folder: str) -> str:
    """Return the stem that follows the highest numbered record in a folder."""
    return f"{folder}/{max(numbered_records(files, folder), default=-1) + 1:05d}"


def unwritable(files: Files, what: str, error: OSError) -> StoreError:
    """Turn a failed write into a store error, which is transient if a retry may succeed."""
    return (StoreError if error.errno in _PERMANENT_ERRORS else TransientError)(
        f"Cannot write {what} in {files.location} ({error.strerror or error}); nothing committed "
        "is lost, so fix that and run the same command again."
    )


def remove_losing_attempts(files: Files, folders: Iterable[str]) -> None:
    """Remove the attempts and drafts that have lost, and keep any that may still win."""
    for folder in folders:
        names = files.names(folder)
        present = set(names)
        for name in names:
            path = f"{folder}/{name}".lstrip("/")
            attempt = ATTEMPT_FOLDER.fullmatch(path)
            is_stale_draft = name.endswith(TEMPORARY_SUFFIX) and name.rsplit(".", 2)[0] in present
            has_lost = attempt and _has_lost(files, attempt)
            if has_lost and COMMITTED_MARK in files.names(path):
                # It was committed once, and its record has since been deleted or overwritten.
                files.move(path, f"{new_set_aside_folder()}/{path}")
            elif has_lost or is_stale_draft:
                files.remove(path)


def new_set_aside_folder() -> str:
    """Return an unused folder for things taken out of the store, named by the time in UTC."""
    return f"{SET_ASIDE}/{datetime.now(UTC):%Y-%m-%dT%H%M%S}.{secrets.token_hex(3)}"


def marked_attempts(
    files: Files, folder: str, without: Collection[str] = ()
) -> Iterator[tuple[str, str]]:
    """Yield the stem and the path of each attempt in a folder that is marked as committed."""
    for path in (f"{folder}/{name}" for name in files.names(folder)):
        attempt = ATTEMPT_FOLDER.fullmatch(path)
        if attempt and path not in without and COMMITTED_MARK in files.names(path):
            yield attempt["stem"], path


def _has_lost(files: Files, attempt: re.Match[str]) -> bool:
    stem = attempt["stem"]
    return is_committed(files, stem) and Commit.read(files, record_path(stem)).folder != attempt[0]


def check_name(name: str, what: str) -> str:
    """Return the name of a label set or probe run, after checking that it can name a folder."""
    if not isinstance(name, str):
        raise StoreError(f"Expected the name of a {what} as text, not {type(name).__name__}.")
    if not VALID_NAME.fullmatch(name):
        raise StoreError(
            f"{name!r} cannot name a {what}; use up to 100 letters, digits and . _ + - signs."
        )
    return name


def newest_record(files: Files, folder: str) -> str | None:
    """Return the path of the newest version's record, or None if the folder has no version.

    A version whose record was deleted still counts, so that reading it is an error.
    """
    newest = max(numbered_records(files, folder), default=-1)
    for attempt in filter(None, map(ATTEMPT_FOLDER.fullmatch, files.names(folder))):
        number = int(attempt["stem"]) if attempt["stem"].isdecimal() else -1
        if number > newest and COMMITTED_MARK in files.names(f"{folder}/{attempt[0]}"):
            newest = number
    return None if newest < 0 else record_path(f"{folder}/{newest:05d}")


def commit_version(
    files: Files,
    folder: str,
    name: str,
    record: Commit,
    revise: Callable[[], pl.DataFrame | None],
    beside: Mapping[str, pl.LazyFrame] | None = None,
) -> None:
    """Commit a new version of a table as the file `name`, with any other tables `beside` it.

    `revise` builds the table from the newest version, or returns None if nothing would change. It
    is called again whenever another process commits first.
    """

    def write(attempt: Attempt) -> Commit:
        assert table is not None
        attempt.write_table(name, table)
        for file, other in (beside or {}).items():
            attempt.write_table(file, other.collect())
        return record

    while True:
        # The number is taken first, so this commit loses to a version that appears during `revise`.
        stem, table = next_stem(files, folder), revise()
        if table is None or commit(files, stem, write):
            break
    remove_losing_attempts(files, [folder])
