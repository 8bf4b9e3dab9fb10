"""Keep the files that a command writes for a user out of every store, and save a query's result."""

import io
import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import polars as pl

from probestack.config.base import expand_home
from probestack.errors import ConfigError, StoreError, first_line, listed
from probestack.formats import FORMATS
from probestack.store.commits import record_path
from probestack.store.files import replace_file
from probestack.store.manifest import MANIFEST
from probestack.store.plans import plan_path
from probestack.store.shards import shard_stem

_MANIFEST_KEYS = b'"format_version"', b'"fingerprint"'
_MANIFEST_HEAD_BYTES = 1024


def _is_store(folder: Path) -> bool:
    """Recognise a store, even a damaged one. Other programs also write a `manifest.json`."""
    with suppress(OSError):
        if (folder / plan_path(0)).exists() or (folder / record_path(shard_stem(0))).exists():
            return True
        with (folder / MANIFEST).open("rb") as file:
            head = file.read(_MANIFEST_HEAD_BYTES)
        return all(key in head for key in _MANIFEST_KEYS)
    return False


def enclosing_store(path: Path) -> Path | None:
    """Return the store that writing to `path` would add to or change, if there is one."""
    path = path.absolute()
    # A writer creates the missing parents, even those that a later `..` leaves again.
    created = [parent for parent in path.parents if not os.path.lexists(parent)]
    # The path also counts as it is spelt, since a store's folders may be links to another disk.
    for each in os.path.normpath(path), *map(os.path.realpath, (path, *created)):
        for folder in Path(each), *Path(each).parents:
            if _is_store(folder):
                return folder
    return None


def require_outside_stores(path: Path) -> None:
    """Refuse an output path that is in a store, directly or through a symbolic link."""
    if store := enclosing_store(path):
        raise StoreError(
            f"{path} is inside the store {store}, which must not be changed; "
            "write to a path outside it."
        )


def require_overwritable(path: Path) -> None:
    """Refuse a path at which overwriting in place, or emptying a folder, could change a store.

    Links are refused wherever they lead, since the other names of a hard link cannot be found.
    """
    require_outside_stores(path)
    for entry in _tree(Path(os.path.realpath(path))):
        if entry.is_symlink() or (entry.is_file() and entry.stat().st_nlink > 1):
            raise StoreError(
                f"Writing to {path} could change a store through the link {entry}; "
                "write to a new path."
            )
        if _is_store(entry):
            raise StoreError(
                f"{path} holds the store {entry}, which must not be changed; write to a new path."
            )


def _tree(root: Path) -> Iterator[Path]:
    yield root
    for folder, folders, files in os.walk(root):
        yield from (Path(folder, name) for name in (*folders, *files))


def output_path(out: Path, suffixes: Collection[str]) -> Path:
    """Check the name of an output file, and return its path with `~` expanded."""
    if out.parts[:1] == ("s3:",):
        raise ConfigError("Expected a local file to write to, not an s3:// URL.")
    if out.suffix not in suffixes:
        raise ConfigError(
            f"Expected a file name that ends in one of {listed(suffixes)}, not '{out.name}'."
        )
    return expand_home(out)


def parquet_bytes(table: pl.DataFrame) -> memoryview:
    buffer = io.BytesIO()
    table.write_parquet(buffer)
    return buffer.getbuffer()


def _json_lines(table: pl.DataFrame) -> bytes:
    rows = json.loads(FORMATS["json"](table))
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


RESULT_WRITERS: dict[str, Callable[[pl.DataFrame], bytes | memoryview]] = {
    ".csv": lambda table: FORMATS["csv"](table).encode(),
    ".json": lambda table: FORMATS["json"](table).encode(),
    ".jsonl": _json_lines,
    ".parquet": parquet_bytes,
}
"""The function that serialises a query's result, by the suffix of the file."""


def save_result(result: pl.DataFrame, path: Path) -> None:
    """Write a query's result atomically, to a path that `output_path` has accepted."""
    try:
        data = RESULT_WRITERS[path.suffix](result)
    except pl.exceptions.PolarsError as error:
        raise StoreError(
            f"The result cannot be saved as {path.suffix} ({first_line(error)}); "
            "cast the column to varchar, or choose another format."
        ) from None
    replace_file(path, data)
