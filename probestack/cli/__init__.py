"""Define the `probestack` command. Each subcommand imports what it needs, to start quickly."""

import atexit
import gc
import inspect
import shlex
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

from probestack.cli import (
    asking,
    capture,
    detectors,
    housekeeping,
    pipeline,
    recalibrate,
    serving,
    stores,
)
from probestack.cli.flags import with_negative_lists_joined
from probestack.cli.streams import guarded_streams
from probestack.cluster.process import as_command
from probestack.config.base import explain, shortened
from probestack.errors import ProbestackError, ProbestackWarning, UnfinishedError

_INTERRUPTED = 130
_MAX_MESSAGE = 500

_OVERVIEW = """Detect hallucinations from inside a language model.

The usual sequence of commands is:

```sh
probestack extract --model MODEL --data questions.csv --out runs/first
probestack train runs/first
probestack evaluate runs/first
probestack export runs/first --out runs/detector
probestack ask runs/detector "Who wrote Emma?"
```

`run` does the first three steps for each model and data set of an experiment file.
`probestack COMMAND --help` describes a command and gives an example.
"""


def build_app() -> App:
    app = App(
        name="probestack",
        help=_OVERVIEW,
        version=lambda: version("probestack"),
        default_parameter=Parameter(negative_iterable=(), consume_multiple=True),
        print_error=False,
        suppress_keyboard_interrupt=False,
        exit_on_error=False,
        result_action="return_value",
    )
    commands: list[Any] = [
        *pipeline.COMMANDS,
        *capture.COMMANDS,
        *detectors.COMMANDS,
        *asking.COMMANDS,
        *serving.COMMANDS,
        *recalibrate.COMMANDS,
        *stores.COMMANDS,
        *housekeeping.COMMANDS,
    ]
    for order, command in enumerate(commands):
        app.command(command, help=_description(command), sort_key=order)
    return app


def _description(command: Callable[..., None]) -> str:
    """Return the summary and the example from a command's docstring."""
    text = (inspect.getdoc(command) or "").partition("\nArgs:")[0]
    # Cyclopts would take a bare "Example:" for a section of the docstring, and leave it out.
    return text.replace("\nExample:", "\n**Example:**")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. A user's mistake ends in a message and a non-zero status, with no traceback.

    A command runs to its end and keeps its own status, even if nothing reads its output.
    """
    # Otherwise the garbage collector spends a second at exit on Prefect's and torch's objects.
    atexit.register(gc.freeze)
    with as_command(), guarded_streams() as stdout:
        _run(arguments)
        stdout.flush()
        # A reader such as `head` closes the pipe when it has enough, which is not a failure.
        if stdout.error and not isinstance(stdout.error, BrokenPipeError):
            _fail(f"The command ended, but its output was lost: {stdout.error.strerror}.")


def _run(arguments: Sequence[str] | None) -> None:
    given = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings(), _signals_as_interrupts():
            warnings.simplefilter("always", ProbestackWarning)
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            build_app()(with_negative_lists_joined(given))
    except CycloptsError as error:
        _fail(_usage_message(error), 2)
    except UnfinishedError as error:
        _fail(error.resumed_by(shlex.join(["probestack", *given])))
    except ProbestackError as error:
        _fail(str(error))
    except KeyboardInterrupt:
        _fail("Interrupted; the same command resumes from what is committed.", _INTERRUPTED)
    except OSError as error:
        _fail(f"{shortened(str(error), _MAX_MESSAGE)}.")


def _usage_message(error: CycloptsError) -> str:
    if isinstance(error.__cause__, ValidationError):
        return f"{explain(error.__cause__)}."
    return shortened(str(error), _MAX_MESSAGE)


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Treat `kill` and a closed terminal like Ctrl-C, so that they also cancel Slurm jobs.

    A signal that is ignored, as under nohup, stays ignored.
    """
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
