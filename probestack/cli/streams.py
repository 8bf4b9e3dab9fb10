"""Keep a command running when its standard output or standard error cannot be written."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

_STDERR_DESCRIPTOR = 2


class GuardedStream:
    """A text stream that records its first write error, and discards all output from then on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._recording_errors():
            self._stream.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        with self._recording_errors():
            self._stream.flush()

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = self.error or error
            # Otherwise new child processes, and Python's own flush at exit, would fail too.
            with suppress(io.UnsupportedOperation), open(os.devnull, "wb") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self._stream.fileno())


@contextmanager
def guarded_streams() -> Iterator[GuardedStream]:
    """Guard standard output and standard error, and yield the former."""
    _reserve_standard_descriptors()
    stdout = GuardedStream(sys.stdout or _reopened(1))
    stderr = GuardedStream(sys.stderr or _reopened(_STDERR_DESCRIPTOR))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    with redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            yield stdout
        finally:
            stdout.flush()
            stderr.flush()


def _reserve_standard_descriptors() -> None:
    """Open the null device in place of each standard stream that is closed.

    Otherwise a file of the store would take the stream's descriptor, and receive whatever a
    library prints.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR_DESCRIPTOR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _reopened(descriptor: int) -> TextIO:
    return open(descriptor, "w", encoding="utf-8", errors="backslashreplace", closefd=False)
