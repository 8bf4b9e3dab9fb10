"""JSON records that name their own path and end in their own checksum."""

import errno
import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from probestack.errors import DamagedStoreError
from probestack.store.files import Files

_SEAL_LENGTH = len(b',\n"checksum": ""\n}\n') + 64


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of(value: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return sha256(json.dumps(value, sort_keys=True).encode())[:16]


def damaged(files: Files, path: str, fault: str) -> DamagedStoreError:
    return DamagedStoreError(files.location, path, fault)


def read_committed(files: Files, path: str, start: int = 0, length: int | None = None) -> bytes:
    """Lack of permission is no damage: a repair would throw good data away."""
    try:
        return files.read(path, start, length)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise damaged(files, path, "is missing") from None
    except OSError as error:
        if error.errno == errno.EIO:
            raise damaged(files, path, "cannot be read (input/output error)") from None
        raise


class StoredFields(BaseModel):
    """Unknown keys are passed over, so that later releases can add some within a format."""

    model_config = ConfigDict(frozen=True, extra="ignore")


class Record(StoredFields):
    def create(self, files: Files, path: str) -> bool:
        """Write the record unless one is there. Returns whether this one now stands."""
        fields = {**self.model_dump(mode="json"), "path": path}
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
        body = ("{\n" + ",\n".join(lines)).encode()
        data = body + _seal(body)
        # A create that is retried over a network can lose to its own first try.
        return files.create(path, data) or files.read(path) == data

    @classmethod
    def read(cls, files: Files, path: str) -> Self:
        data = read_committed(files, path)
        if data[-_SEAL_LENGTH:] != _seal(data[:-_SEAL_LENGTH]):
            raise damaged(files, path, "does not match its checksum" if data else "is empty")
        fields = json.loads(data)
        if fields["path"] != path:
            raise damaged(files, path, f"holds the record of {fields['path']}")
        return cls.model_validate(fields)


def _seal(body: bytes) -> bytes:
    return f',\n"checksum": "{sha256(body)}"\n}}\n'.encode()


def numbered_records(files: Files, folder: str) -> list[int]:
    """The numbers of the records such as `00003.json` in a folder, in order."""
    stems = (name.removesuffix(".json") for name in files.names(folder) if name.endswith(".json"))
    return sorted(int(stem) for stem in stems if stem.isdecimal())
