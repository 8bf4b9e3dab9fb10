"""The `probestack` command. Each command imports what it needs, so quick ones start quickly."""

import atexit
import errno
import gc
import io
import os
import shlex
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

from probestack.cli import detectors, pipeline, stores
from probestack.config.base import explain
from probestack.errors import ProbestackError, ProbestackWarning, UnfinishedError

_INTERRUPTED = 130


def build_app() -> App:
    app = App(
        name="probestack",
        help="Detect hallucinations from inside a language model.",
        version=lambda: version("probestack"),
        default_parameter=Parameter(negative_iterable=(), consume_multiple=True),
        print_error=False,
        suppress_keyboard_interrupt=False,
        exit_on_error=False,
        result_action="return_value",
    )
    commands: list[Any] = [*pipeline.COMMANDS, *detectors.COMMANDS, *stores.COMMANDS]
    for order, command in enumerate(commands):
        app.command(command, sort_key=order)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """A user's mistake ends in one sentence and a non-zero exit, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    # Or Python would spend a second at exit looking over all that Prefect and torch have made.
    atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings(), _ending_as_by_ctrl_c():
            warnings.simplefilter("always", ProbestackWarning)
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            build_app()(arguments)
            sys.stdout.flush()
    except CycloptsError as error:
        cause = error.__cause__
        _fail(f"{explain(cause)}." if isinstance(cause, ValidationError) else str(error), 2)
    except UnfinishedError as error:
        given = sys.argv[1:] if arguments is None else arguments
        _fail(error.resumed_by(shlex.join(["probestack", *given])))
    except ProbestackError as error:
        _fail(str(error))
    except KeyboardInterrupt:
        _fail("Interrupted; the same command resumes from what is committed.", _INTERRUPTED)
    except OSError as error:
        if error.errno != errno.EPIPE:
            _fail(f"{error}.")
        # The reader, such as `head`, has had enough. Python would complain when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _ending_as_by_ctrl_c() -> Iterator[None]:
    """So that `kill` and a closed terminal also cancel Slurm jobs. It leaves nohup be."""
    fatal = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _fail(message: str, status: int = 1) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)
