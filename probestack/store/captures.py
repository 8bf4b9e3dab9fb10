"""Store the captures that are added after extraction. Each has a spec, and a part for each shard.

A capture holds values that follow from a shard's tokens. Its `kind` says which values those are,
and a reader passes over the kinds that it does not know.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from probestack.errors import DamagedStoreError
from probestack.sites import ArrayName
from probestack.store.arrays import ArrayEntry, Chunk
from probestack.store.commits import Attempt, Commit, commit, is_committed, record_path
from probestack.store.files import Files
from probestack.store.manifest import Manifest
from probestack.store.plans import fingerprint_problem
from probestack.store.records import Record, damaged, digest_of, numbered_records
from probestack.store.shards import ShardCommit, shard_stem
from probestack.store.strays import own_names

CAPTURES = "captures"
SITES = "sites"
"""The kind of capture that holds the activations of further components, positions or layers."""

PART_RECORD = re.compile(rf"{CAPTURES}/[^/]+/(?P<shard>\d+)\.json")

Sites = dict[ArrayName, tuple[int, ...]]
"""Some arrays, each with its layers in ascending order."""


class AddedCapture(Record):
    """The spec of a capture, which says what each of its parts holds."""

    kind: str
    contents: dict[str, Any]
    """What the kind needs to know. For `sites`, it gives each array's layers by its name."""
    fingerprint: str
    """The fingerprint of the store."""
    created: datetime

    @classmethod
    def of_sites(cls, manifest: Manifest, sites: Sites) -> "AddedCapture":
        contents = {str(array): list(layers) for array, layers in sites.items()}
        now = datetime.now(UTC)
        return cls(kind=SITES, contents=contents, fingerprint=manifest.fingerprint, created=now)

    @cached_property
    def name(self) -> str:
        """The capture's name. Two commands that add the same thing share one."""
        return f"{self.kind}-{digest_of(self.contents)[:8]}"

    @property
    def folder(self) -> str:
        return f"{CAPTURES}/{self.name}"

    @cached_property
    def sites(self) -> Sites:
        """The sites that the capture adds. Other kinds add none."""
        arrays = self.contents if self.kind == SITES else {}
        return {ArrayName(*name.split("/")): tuple(layers) for name, layers in arrays.items()}

    def part_stem(self, shard: int) -> str:
        return f"{self.folder}/{shard:05d}"


class PartCommit(Commit):
    """The values that one capture adds to one shard."""

    capture: AddedCapture
    """A spare copy of the spec, for repair."""
    shard_folder: str
    """The winning attempt of the shard whose tokens were read."""
    pieces: tuple[dict[str, ArrayEntry], ...] = ()
    """The arrays of each run of consecutive rows. A shard was sized for the sites that it began
    with, so those added later may not fit in memory all at once."""
    logprob_drift: float = 0.0
    """The mean absolute difference between the replay's log-probabilities and the stored ones."""
    versions: dict[str, str]

    def chunks(self, array: ArrayName, layer: int) -> list[Chunk]:
        """Return the chunks of one layer, in the order of their rows."""
        place = self.capture.sites[array].index(layer)
        return [
            Chunk(f"{self.folder}/{piece_folder(number)}", array, piece[str(array)], place)
            for number, piece in enumerate(self.pieces)
        ]


@dataclass(frozen=True)
class StoredCapture:
    """A capture with its parts for some shards."""

    spec: AddedCapture
    parts: dict[int, PartCommit]
    missing: list[int]
    """The numbers of the shards that have no part yet."""


def piece_folder(number: int) -> str:
    return f"{number:03d}"


def spec_path(folder: str) -> str:
    return record_path(f"{folder}/spec")


def capture_folders(files: Files) -> list[str]:
    return [f"{CAPTURES}/{name}" for name in own_names(files, CAPTURES)]


def read_captures(
    files: Files, manifest: Manifest, shards: Mapping[int, ShardCommit]
) -> list[StoredCapture]:
    """Read every capture with its parts for these shards, oldest first."""
    captures = []
    for folder in capture_folders(files):
        numbers = [number for number in numbered_records(files, folder) if number in shards]
        # Parts without a spec mean that it was deleted, which reading it reports.
        if not numbers and not is_committed(files, f"{folder}/spec"):
            continue
        spec = AddedCapture.read(files, spec_path(folder))
        paths = [record_path(f"{folder}/{number:05d}") for number in numbers]
        parts = dict(zip(paths, PartCommit.read_all(files, paths), strict=True))
        for error in (
            *foreign_specs(files, manifest, [spec]),
            *foreign_parts(files, parts, shards),
        ):
            raise error
        by_shard = dict(zip(numbers, parts.values(), strict=True))
        captures.append(StoredCapture(spec, by_shard, [n for n in shards if n not in by_shard]))
    return sorted(captures, key=lambda capture: capture.spec.created)


def foreign_specs(
    files: Files, manifest: Manifest, specs: Iterable[AddedCapture]
) -> Iterator[DamagedStoreError]:
    """Yield an error for each capture that came from a store with other settings."""
    for spec in specs:
        if problem := fingerprint_problem(spec.fingerprint, manifest):
            yield damaged(files, spec_path(spec.folder), problem)


def foreign_parts(
    files: Files, parts: Mapping[str, PartCommit], shards: Mapping[int, ShardCommit]
) -> Iterator[DamagedStoreError]:
    """Yield an error for each part, given by its path, that was not read from the store's shard."""
    for path, part in parts.items():
        shard = shards.get(shard_of(path))
        if shard is None or shard.folder != part.shard_folder:
            problem = f"was captured from {part.shard_folder}, which is not a shard of this store"
            yield damaged(files, path, problem)


def shard_of(part_record: str) -> int:
    """Return the number of the shard that the part with this record belongs to."""
    return int(part_record.rpartition("/")[2].removesuffix(".json"))


def shard_record(part_record: str) -> str:
    """Return the path of the commit of the shard that the part with this record belongs to."""
    return record_path(shard_stem(shard_of(part_record)))


def write_part(
    files: Files, capture: AddedCapture, shard: int, write: Callable[[Attempt], PartCommit]
) -> bool:
    """Commit a capture's part for a shard, and return False if it was committed already.

    The spec is committed just before the first part, so a capture that fails or is interrupted
    before that leaves the store nothing to finish.
    """

    def write_with_spec(attempt: Attempt) -> PartCommit:
        part = write(attempt)
        if not is_committed(files, f"{capture.folder}/spec"):
            capture.create(files, spec_path(capture.folder))
        return part

    return commit(files, capture.part_stem(shard), write_with_spec)
