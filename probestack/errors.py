"""Define the errors that a user can act on. The command line prints them without a traceback."""

from collections.abc import Iterable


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
    """Return whether a retry may succeed. Our own errors are mistakes, which would recur."""
    return isinstance(error, TransientError) or not isinstance(error, ProbestackError)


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
