"""Show notes and progress bars. They go to stderr, so that stdout holds only results."""

import errno
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from html import escape
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_BETWEEN_LOG_LINES = 30
_REDRAWS_PER_SECOND = 2
_READER_GONE = errno.EPIPE, errno.EIO
"""The errors of writing to a pipe or a terminal whose other end has closed."""

NOTES = logging.getLogger("probestack.notes")
"""The logger that also receives every note, so that a flow run can record them."""
NOTES.propagate = False


def note(message: str) -> None:
    """Print a message for the user on stderr. It is dropped if stderr is closed or broken."""
    # Given None, `print` would write to stdout.
    if sys.stderr is not None:
        with _ignoring_broken_stderr():
            print(message, file=sys.stderr, flush=True)
    NOTES.info(message)


@contextmanager
def _ignoring_broken_stderr() -> Iterator[None]:
    with suppress(OSError, ValueError):
        try:
            yield
        except OSError as error:
            if error.errno in _READER_GONE:
                # Otherwise Python's last flush would fail too, and make the exit status 120.
                with Path(os.devnull).open("w") as null:
                    os.dup2(null.fileno(), sys.stderr.fileno())


def ignore_progress(amount: int) -> None:
    """Stand in for a progress bar where nobody watches the work."""


def size_text(n_bytes: float) -> str:
    """Format a number of bytes for a message, such as "1.5 GB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if n_bytes < 1000:
            return f"{n_bytes:.{0 if n_bytes >= 10 or unit == 'bytes' else 1}f} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.1f} TB"


class _Meter:
    """Counts the work that is done, and formats it with its rate and the time left."""

    def __init__(self, total: int, unit: str) -> None:
        self.total, self.unit = total, unit
        self.done = 0
        self.started = self.logged = time.monotonic()

    def __str__(self) -> str:
        count = f"{self.done:,}/{self.total:,} {self.unit}"
        # The first few items take mostly start-up time, so they give no useful rate.
        if not self.done or self.done < min(self.total / 20, 100):
            return count
        elapsed = time.monotonic() - self.started
        rate = self.done / elapsed
        if self.done == self.total:
            return f"{count}, {rate:,.1f}/s, took {timedelta(seconds=round(elapsed))}"
        left = timedelta(seconds=round((self.total - self.done) / rate))
        return f"{count}, {rate:,.1f}/s, {left} left"


@contextmanager
def progress_bar(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, and yield a function to call with each amount of work done.

    Where stderr is neither a terminal nor a notebook, a line is printed from time to time instead.
    """
    console, meter = Console(stderr=True), _Meter(total, unit)
    showing = (
        _notebook_bar(title, meter) if console.is_jupyter else _text_bar(title, meter, console)
    )
    with showing as redraw:

        def advance(amount: int) -> None:
            # Work that is redone after a worker's death is reported twice.
            meter.done = min(total, meter.done + amount)
            redraw()

        yield advance
        meter.done = total
    note(f"{title}: {meter}")


@contextmanager
def _notebook_bar(title: str, meter: _Meter) -> Iterator[Callable[[], None]]:
    """Show the bar as an output that is updated in place. Rich's own would need ipywidgets."""
    from IPython.display import display

    def output() -> dict[str, str]:
        bar = f'<progress max="{meter.total}" value="{meter.done}"></progress>'
        return {"text/plain": f"{title}: {meter}", "text/html": f"{escape(title)} {bar} {meter}"}

    def redraw() -> None:
        if time.monotonic() - meter.logged > 1 / _REDRAWS_PER_SECOND:
            meter.logged = time.monotonic()
            shown.update(output(), raw=True)

    shown = display(output(), raw=True, display_id=True)
    try:
        yield redraw
    finally:
        shown.update(output(), raw=True)


@contextmanager
def _text_bar(title: str, meter: _Meter, console: Console) -> Iterator[Callable[[], None]]:
    columns = TextColumn("{task.description}"), BarColumn(), TextColumn("{task.fields[meter]}")
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=_REDRAWS_PER_SECOND,
        disable=not console.is_terminal,
    )
    task = bar.add_task(title, total=meter.total, meter=meter)

    def redraw() -> None:
        bar.update(task, completed=meter.done)
        due = time.monotonic() - meter.logged > _SECONDS_BETWEEN_LOG_LINES
        if bar.disable and due and meter.done < meter.total:
            meter.logged = time.monotonic()
            note(f"{title}: {meter}")

    if not bar.disable:
        with _ignoring_broken_stderr():
            bar.start()
    try:
        yield redraw
    finally:
        if not bar.disable:
            with _ignoring_broken_stderr():
                bar.stop()
