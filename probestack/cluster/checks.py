"""Check that each worker has the driver's probestack and enough memory, and sees its files."""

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
"""Files and their hashes on the driver. A newly written file tells a store from a copy of it."""


def hash_files(files: Iterable[SharedFile]) -> FileHashes:
    """Read the files on the driver, and return each with its hash."""
    return tuple((file, sha256(files_at(file.location).read(file.path))) for file in files)


def check_workers(client: Client, file_hashes: FileHashes) -> None:
    """Refuse any worker that has another build of probestack, or cannot read the same files."""

    # A local function is sent by value, so it also runs where probestack is old or missing.
    def build_on_worker() -> str:
        try:
            from probestack.build import build_name
        except ImportError:
            return "missing or older"
        return build_name()

    # A worker that dies during the check does not stop the run.
    for address, build in client.run(build_on_worker, on_error="ignore").items():
        _require_same_build(address, build, build_name())
    for result in client.run(
        _check_on_worker, build_name(), file_hashes, on_error="return"
    ).values():
        if isinstance(result, ClusterError):
            raise result


def check_memory(client: Client, request: ResourceRequest) -> None:
    """Refuse any worker that has less memory than the request needs."""
    for address, n_bytes in client.run(_memory_limit, on_error="ignore").items():
        request.require_memory(n_bytes, f"the worker {address}", "give it more")


def _memory_limit(dask_worker: Any) -> int:
    """Return Dask's memory limit for the worker, or else that of its machine or container."""
    return dask_worker.memory_manager.memory_limit or MEMORY_LIMIT


def check_this_worker(build: str, file_hashes: FileHashes) -> None:
    """Check the worker that a task runs on, which may have joined since `check_workers`."""
    _check_once(get_worker().address, build, file_hashes)


def _check_on_worker(build: str, file_hashes: FileHashes, dask_worker: Any) -> None:
    _check_once(dask_worker.address, build, file_hashes)


@lru_cache(maxsize=16)
def _check_once(address: str, build: str, file_hashes: FileHashes) -> None:
    _require_same_build(address, build_name(), build)
    for (location, path), digest in file_hashes:
        try:
            problem = sha256(files_at(location).read(path)) != digest and f"it has another {path}"
        except Exception as error:
            problem = first_line(error)
        if problem:
            raise ClusterError(
                f"The worker {address} cannot see {location} ({problem}); every worker needs it at "
                "the same path on a shared file system, or the credentials for S3."
            )


def _require_same_build(address: str, worker_build: str, driver_build: str) -> None:
    if worker_build != driver_build:
        raise ClusterError(
            f"The probestack of the worker {address} is {worker_build}, and this one is "
            f"{driver_build}; install the same everywhere, and start the workers again."
        )
