"""Define the file operations that a store needs, and implement them for a local folder."""

import errno
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Protocol, TypeVar

from probestack.config.base import expand_home, without_credentials
from probestack.errors import StoreError

TEMPORARY_SUFFIX = ".tmp"

_UNSUPPORTED = errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS
_N_BATCHES = 128
_THREAD_SECONDS_A_FILE = 1e-4
"""The time that threads lose on each file, as they take turns with Python's lock."""

_Item = TypeVar("_Item")


class Files(Protocol):
    """The files of one store.

    Paths are relative to the store, with forward slashes. Every write is durable when it returns.
    """

    location: str

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        """Read part of a file, or all of it.

        A short file gives fewer bytes, and a missing one raises `FileNotFoundError`.
        """

    def write(self, path: str, data: bytes | memoryview) -> None:
        """Write a file that nobody reads yet. A crash may leave part of it."""

    def create(self, path: str, data: bytes) -> bool:
        """Create a file atomically unless it exists, and return whether this call created it."""

    def replace(self, path: str, data: bytes | memoryview) -> None:
        """Write a file atomically. After a crash it holds either the new data or the old."""

    def names(self, folder: str) -> list[str]:
        """List a folder's files and folders in sorted order. A missing folder has none."""

    def walk(self, folder: str = "") -> list[str]:
        """List every file under a folder, also those behind a link to another folder."""

    def remove(self, path: str) -> None:
        """Remove a file or a whole folder, if it is there."""

    def move(self, path: str, target: str) -> None:
        """Move a file or a whole folder, if it is there, to a path that is not taken."""

    def require_atomic_create(self) -> None:
        """Refuse a place where `create` cannot work. The check is cheap, and leaves nothing."""

    def free_bytes(self) -> int | None:
        """Return the free space in bytes, or None where there is no limit."""


def files_at(location: str | os.PathLike[str]) -> Files:
    """Return the files in a folder, or at a `file://` or `s3://` URL."""
    given = os.fspath(location) if isinstance(location, os.PathLike) else location
    if not isinstance(given, str) or "\0" in given:
        found = repr(given) if isinstance(given, str) else type(given).__name__
        raise StoreError(f"Expected the location as a folder's path or an s3:// URL, not {found}.")
    scheme, is_url, rest = given.partition("://")
    if not is_url:
        return LocalFiles(Path(given))
    try:
        without_credentials(given)
    except ValueError as error:
        raise StoreError(f"For a store, {error}.") from None
    if scheme == "file":
        return LocalFiles(Path(rest))
    if scheme == "s3":
        from probestack.store.s3 import S3Files

        return S3Files(given)
    raise StoreError(f"A store lives in a folder or at an s3:// URL, not at '{location}'.")


def read_each(read: Callable[[_Item], bytes], items: Sequence[_Item]) -> list[bytes]:
    """Read a file for each item, and return their contents in order.

    Thousands of files go in batches, since a task for each would cost more than reading it. The
    first batch shows whether the files are slow enough to repay more than one thread.
    """
    size, started = max(1, len(items) // _N_BATCHES), time.perf_counter()
    first = [*map(read, items[:size])]
    is_quick = time.perf_counter() - started < size * _THREAD_SECONDS_A_FILE
    batches = (items[start : start + size] for start in range(size, len(items), size))
    with ThreadPoolExecutor(1 if is_quick else None) as pool:
        return [*chain(first, *pool.map(lambda batch: [*map(read, batch)], batches))]


def replace_file(path: Path, data: bytes | memoryview) -> None:
    """Write an output file, such as a report, so that an interruption never leaves a part of it."""
    target = expand_home(path).resolve()
    if target.exists() and not target.is_file():
        # A pipe or a device, such as /dev/null, is written to and never replaced.
        target.write_bytes(data)
    else:
        LocalFiles(target.parent).replace(target.name, data)


def path_from(location: str, target: str | Path) -> str | None:
    """Return the path from a store to `target`, or None if the store is at a URL.

    The path is relative, because nothing stored may hold an absolute one.
    """
    return None if "://" in location else os.path.relpath(target, Path(location).resolve())


class LocalFiles:
    """A folder on a local or shared file system that has hard links."""

    def __init__(self, root: Path) -> None:
        # The path is absolute, because workers need not share the driver's working directory.
        self._root = expand_home(root).absolute()
        self.location = str(self._root)

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        # Joining a `Path` would take as long as reading a small file.
        with open(f"{self.location}/{path}", "rb") as file:  # noqa: PTH123
            file.seek(start)
            return file.read(length)

    def write(self, path: str, data: bytes | memoryview) -> None:
        target = self._root / path
        _make_folder(target.parent)
        with target.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(target.parent)

    def create(self, path: str, data: bytes) -> bool:
        target = self._root / path
        draft = f"{path}.{secrets.token_hex(6)}{TEMPORARY_SUFFIX}"
        try:
            self.write(draft, data)
            self._link(self._root / draft, target)
        except (FileExistsError, FileNotFoundError):
            # A missing draft means that the winner has already removed it.
            if not target.exists():
                raise
            return False
        finally:
            self.remove(draft)
        _sync_folder(target.parent)
        return True

    def _link(self, source: Path, target: Path) -> None:
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.EPERM):
                raise
            raise StoreError(
                f"The file system of {self.location} has no hard links ({error.strerror}), which "
                "a safe commit needs; FAT, exFAT, SMB and mounted buckets often have none. Write "
                "to a local disk, NFS or Lustre and copy the result, or use an s3:// URL."
            ) from None

    def require_atomic_create(self) -> None:
        # Any other failure is left to the first real write, since there may be none to make.
        with (
            suppress(OSError),
            tempfile.TemporaryDirectory(prefix=".", dir=self._nearest_folder()) as folder,
        ):
            Path(folder, "file").touch()
            self._link(Path(folder, "file"), Path(folder, "link"))

    def replace(self, path: str, data: bytes | memoryview) -> None:
        target, draft = self._root / path, f"{path}.{secrets.token_hex(6)}{TEMPORARY_SUFFIX}"
        try:
            self.write(draft, data)
            # A private file stays private. There may be no earlier file, or no modes at all.
            with suppress(OSError):
                shutil.copymode(target, self._root / draft)
            (self._root / draft).replace(target)
        finally:
            self.remove(draft)
        _sync_folder(target.parent)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(entry.name for entry in (self._root / folder).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self, folder: str = "") -> list[str]:
        return sorted(
            Path(parent, name).relative_to(self._root).as_posix()
            for parent, _, names in os.walk(self._root / folder, followlinks=True)
            for name in names
        )

    def remove(self, path: str) -> None:
        target = self._root / path
        if target.is_dir():
            # Another process may be writing or removing it too. A later clean-up removes the rest.
            shutil.rmtree(target, ignore_errors=True)
        else:
            with suppress(FileNotFoundError, NotADirectoryError):
                target.unlink()

    def move(self, path: str, target: str) -> None:
        source, destination = self._root / path, self._root / target
        if os.path.lexists(source):
            _make_folder(destination.parent)
            shutil.move(source, destination)
            _sync_folder(destination.parent)
            _sync_folder(source.parent)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._nearest_folder()).free

    def _nearest_folder(self) -> Path:
        return next(folder for folder in (self._root, *self._root.parents) if folder.exists())


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """Sync a folder, since a new name in it survives a power cut only after that."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE mounts cannot sync a folder, and offer no other way.
        if error.errno not in (*_UNSUPPORTED, errno.EINVAL):
            raise
    finally:
        os.close(descriptor)
