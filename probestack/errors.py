"""Define the errors that a user can act on. The command line prints them without a traceback."""

import re
from collections.abc import Iterable

# Libraries' errors are recognised by name, since importing the libraries would take seconds.
_TRANSIENT_CLASSES = {
    *("CancelledError", "BrokenExecutor"),  # concurrent.futures and asyncio
    *("KilledWorker", "ClosedClientError", "NoWorkerError"),  # Dask
    *("OutOfMemoryError", "AcceleratorError", "CudaError"),  # torch
    *("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"),  # httpx
    *("ConnectionError", "HTTPClientError", "IncompleteReadError"),  # botocore
    *("APIConnectionError", "ConnectionClosed"),  # openai and websockets
    *("IOException", "OutOfMemoryException"),  # DuckDB
}
_TRANSIENT_HTTP_STATUSES = 408, 429, 500, 502, 503, 504
_DEVICE_FAILURE = re.compile(
    r"\b(CUDA|HIP|cuDNN|NCCL|MIOpen)( \w+)? (error|failure|failed)|(BLAS|DNN|SOLVER)_STATUS_"
    r"|out of memory|CPUAllocator|bad_alloc|can(no|')t allocate memory|can't start new thread",
    re.IGNORECASE,
)
"""Matches the messages with which a plain RuntimeError reports a failed device or allocation."""


class ProbestackError(Exception):
    """The base of every error here. Its message gives the place, the cause and the remedy."""


class ConfigError(ProbestackError, ValueError):
    """A setting is unknown, malformed or at odds with another."""


class DataError(ProbestackError, ValueError):
    """Questions, answers or labels cannot be used as given."""


class ModelError(ProbestackError, RuntimeError):
    """A model cannot be found, loaded or captured."""


class ClusterError(ProbestackError, RuntimeError):
    """Workers or a Prefect server cannot be reached, or keep dying."""


class StoreError(ProbestackError, RuntimeError):
    """A store lacks what was asked for, or cannot take what was offered."""


class TransientError(StoreError):
    """Something cannot be read or added to a store just now. Trying again may help."""


class UnfinishedError(ProbestackError, RuntimeError):
    """Part of a run kept failing. The rest is done and committed."""

    def resumed_by(self, command: str) -> str:
        """Return the message, followed by the command that resumes the run."""
        return f"{self} All else is kept; to resume, run: {command}"


class DamagedStoreError(StoreError):
    """A committed file is missing, or is not what was written."""

    def __init__(self, location: str, path: str, fault: str) -> None:
        super().__init__(location, path, fault)
        self.location, self.path, self.fault = location, path, fault

    def __str__(self) -> str:
        return (
            f"The store {self.location} is damaged: {self.path} {self.fault}; "
            "run `probestack verify --repair` on it."
        )


class ProbestackWarning(UserWarning):
    """A result is usable but may mislead, as one from an unfinished store or a stale run may."""


def listed(items: Iterable[object], most: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest if names else "none"


def first_line(error: Exception) -> str:
    """Return the first line of a library's error message, to be quoted within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def is_transient(error: BaseException) -> bool:
    """Return whether a retry may succeed, because the cause lies outside the program and its input.

    That holds for errors of files, networks, workers, devices and memory, and for no others.
    """
    if isinstance(error, ProbestackError):
        return isinstance(error, TransientError)
    if isinstance(error, OSError | MemoryError):
        return True
    if isinstance(error, RuntimeError) and _DEVICE_FAILURE.search(str(error)):
        return True
    status = getattr(getattr(error, "response", None), "status_code", None)
    names = {base.__name__ for base in type(error).__mro__}
    return status in _TRANSIENT_HTTP_STATUSES or not names.isdisjoint(_TRANSIENT_CLASSES)


def is_bug(error: Exception) -> bool:
    """Return whether an error is neither ours nor transient, so that its traceback is needed."""
    return not (isinstance(error, ProbestackError) or is_transient(error))


def is_worker_death(error: BaseException) -> bool:
    """Recognise Dask's error for a task whose workers kept dying, without importing Dask."""
    return type(error).__name__ == "KilledWorker"


def describe(error: Exception) -> str:
    """Describe any error in a clause that fits within a sentence."""
    if isinstance(error, ProbestackError):
        return str(error).rstrip(".")
    if is_worker_death(error):
        return "its workers died again and again, most likely for lack of memory"
    return f"{type(error).__name__}: {first_line(error)}"
