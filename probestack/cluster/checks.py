"""Whether a worker can take part: it has our probestack and enough memory, and sees our files."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from distributed import Client, get_worker
from distributed.system import MEMORY_LIMIT

from probestack.build import build_name
from probestack.cluster.resources import ResourceRequest
from probestack.cluster.workers import SharedFile
from probestack.errors import ClusterError, first_line
from probestack.store.files import files_at
from probestack.store.records import sha256

FileHashes = tuple[tuple[SharedFile, str], ...]
"""Files with the hashes that the driver sees. A newly written file tells a store from its copy."""


def hash_files(files: Iterable[SharedFile]) -> FileHashes:
    return tuple((file, sha256(files_at(file.location).read(file.path))) for file in files)


def check_workers(client: Client, seen: FileHashes) -> None:
    # A local function is sent by value, so it also runs where probestack is old or missing.
    def build_there() -> str:
        try:
            from probestack.build import build_name
        except ImportError:
            return "missing or older"
        return build_name()

    # A worker that dies meanwhile is no reason to stop.
    for address, build in client.run(build_there, on_error="ignore").items():
        _require_same_build(address, build, build_name())
    for found in client.run(_check_here, build_name(), seen, on_error="return").values():
        if isinstance(found, ClusterError):
            raise found


def check_memory(client: Client, request: ResourceRequest) -> None:
    for address, n_bytes in client.run(_memory_here, on_error="ignore").items():
        request.require_room(n_bytes, f"the worker {address}", "give it more")


def _memory_here(dask_worker: Any) -> int:
    """Dask's limit for the worker, or else that of its machine or container."""
    return dask_worker.memory_manager.memory_limit or MEMORY_LIMIT


def check_this_worker(build: str, seen: FileHashes) -> None:
    """Check the worker that a task runs on, which may have joined since `check_workers`."""
    _check_once(get_worker().address, build, seen)


def _check_here(build: str, seen: FileHashes, dask_worker: Any) -> None:
    _check_once(dask_worker.address, build, seen)


@lru_cache(maxsize=16)
def _check_once(address: str, build: str, seen: FileHashes) -> None:
    _require_same_build(address, build_name(), build)
    for (location, path), digest in seen:
        try:
            fault = sha256(files_at(location).read(path)) != digest and f"it has another {path}"
        except Exception as error:
            fault = first_line(error)
        if fault:
            raise ClusterError(
                f"The worker {address} cannot see {location} ({fault}); every worker needs it at "
                "the same path on a shared file system, or the credentials for S3."
            )


def _require_same_build(address: str, theirs: str, ours: str) -> None:
    if theirs != ours:
        raise ClusterError(
            f"The probestack of the worker {address} is {theirs}, and this one is {ours}; "
            "install the same everywhere, and start the workers again."
        )
