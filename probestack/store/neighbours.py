"""Find the stores beside a store, and the probe run by which one of them steers another."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from probestack.errors import StoreError
from probestack.store.manifest import MANIFEST
from probestack.store.records import digest_of
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot


def stores_beside(location: str) -> Iterator[Snapshot]:
    """Yield the readable stores in the same local folder as this one."""
    if "://" in location:
        return
    for manifest in sorted(Path(location).parent.glob(f"*/{MANIFEST}")):
        with suppress(StoreError, OSError):
            yield Snapshot.open(manifest.parent)


def guide_digest(snapshot: Snapshot, run: ProbeRun) -> str:
    """Return the hash by which the recipe of a steered store names this run."""
    return digest_of([snapshot.manifest.fingerprint, run.spec.digest])
