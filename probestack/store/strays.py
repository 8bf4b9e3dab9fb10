"""Tell the store's own runs, label sets, captures and derived tables from copied or renamed ones.

Each record names its own path, so the records in such a stray folder all name another. Readers pass
over a stray folder, and `verify --repair` sets it aside.
"""

import re
from contextlib import suppress

from probestack.errors import DamagedStoreError, StoreError
from probestack.store.commits import VALID_NAME
from probestack.store.files import Files
from probestack.store.records import read_fields

_PARENTS = "captures", "derived", "labels", "probes"
_RECORD_NAME = re.compile(r"(\d+|spec)\.json")


def own_names(files: Files, parent: str) -> list[str]:
    """List the names in a folder such as `probes` or `labels`, leaving out the stray folders."""
    names = filter(VALID_NAME.fullmatch, files.names(parent))
    return [name for name in names if not _stray_problem(files, parent, name)]


def find_strays(files: Files) -> dict[str, str]:
    """Return the path of each stray folder, with a phrase that says what is wrong with it."""
    return {
        f"{parent}/{name}": problem
        for parent in _PARENTS
        for name in files.names(parent)
        if (problem := _stray_problem(files, parent, name))
    }


def require_own(files: Files, parent: str, name: str) -> None:
    """Refuse a stray folder that a user has asked for by name."""
    if problem := _stray_problem(files, parent, name):
        raise StoreError(f"In {files.location}, {parent}/{name} {problem}.")


def _stray_problem(files: Files, parent: str, name: str) -> str | None:
    """Say why a folder is a stray. For one of the store's own, this reads only one record."""
    folder, origin = f"{parent}/{name}", None
    for record in filter(_RECORD_NAME.fullmatch, files.names(folder)):
        with suppress(DamagedStoreError):
            origin = read_fields(files, f"{folder}/{record}")["path"].rpartition("/")[0]
        if origin == folder:
            return None
    if origin and not files.names(origin):
        return f"was renamed from {origin}, and can be read again if it is renamed back"
    return origin and f"is a copy of {origin}, and only that original can be read"
