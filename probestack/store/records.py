"""Read and write records: JSON files that name their own path and end in their own checksum."""

import errno
import hashlib
import json
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from probestack.errors import DamagedStoreError
from probestack.garbage_collection import collection_paused
from probestack.store.files import Files, read_each

_TRAILER_LENGTH = len(b',\n"checksum": ""\n}\n') + 64


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of(value: Any) -> str:
    """Return a short hash of any value that JSON can hold."""
    return sha256(json.dumps(value, sort_keys=True).encode())[:16]


def damaged(files: Files, path: str, fault: str) -> DamagedStoreError:
    return DamagedStoreError(files.location, path, fault)


def read_committed(files: Files, path: str, start: int = 0, length: int | None = None) -> bytes:
    """Read a committed file, and report a missing or unreadable one as damage.

    A permission error is not damage, since a repair would then un-commit good data.
    """
    try:
        return files.read(path, start, length)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise damaged(files, path, "is missing") from None
    except OSError as error:
        if error.errno == errno.EIO:
            raise damaged(files, path, "cannot be read (input/output error)") from None
        raise


class StoredFields(BaseModel):
    """The base of stored models. It ignores unknown keys, so that later releases can add some."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Record(StoredFields):
    def create(self, files: Files, path: str) -> bool:
        """Write the record unless the path is taken, and return whether the path now holds it."""
        fields = {**self.model_dump(mode="json"), "path": path}
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
        body = ("{\n" + ",\n".join(lines)).encode()
        data = body + _checksum_trailer(body)
        # A create that is retried over a network can lose to its own first try.
        return files.create(path, data) or files.read(path) == data

    @classmethod
    def read(cls, files: Files, path: str) -> Self:
        """Read a record, and check its checksum and its path."""
        fields = read_fields(files, path)
        if fields["path"] != path:
            raise damaged(files, path, f"holds the record of {fields['path']}")
        return cls.model_validate(fields)

    @classmethod
    def read_all(cls, files: Files, paths: Sequence[str]) -> list[Self]:
        """Read and check thousands of records, several times as fast as one by one."""
        texts = read_each(partial(_read_checked, files), paths)
        with collection_paused():
            return list(map(partial(cls._parse, files), paths, texts))

    @classmethod
    def _parse(cls, files: Files, path: str, data: bytes) -> Self:
        """Parse a record's checked bytes. If they name another path, `read` says which."""
        names_its_path = f'\n"path": {json.dumps(path)},\n'.encode() in data
        return cls.model_validate_json(data) if names_its_path else cls.read(files, path)


def read_fields(files: Files, path: str) -> dict[str, Any]:
    """Read a record's fields and check its checksum, but not its path."""
    return json.loads(_read_checked(files, path))


def _read_checked(files: Files, path: str) -> bytes:
    data = read_committed(files, path)
    if data[-_TRAILER_LENGTH:] != _checksum_trailer(data[:-_TRAILER_LENGTH]):
        raise damaged(files, path, "does not match its checksum" if data else "is empty")
    return data


def _checksum_trailer(body: bytes) -> bytes:
    return f',\n"checksum": "{sha256(body)}"\n}}\n'.encode()


def numbered_records(files: Files, folder: str) -> list[int]:
    """Return the sorted numbers of a folder's records, such as 3 for `00003.json`."""
    stems = (name.removesuffix(".json") for name in files.names(folder) if name.endswith(".json"))
    return sorted(int(stem) for stem in stems if stem.isdecimal())
