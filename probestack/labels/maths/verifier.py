"""Compare expressions with math-verify, in a process that the system stops at its limits.

math-verify's own time limit works only on the main thread, and cannot interrupt a power such as
9^9^9^9, which is a single call into C. This file is also the program that the process runs.
"""

import atexit
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from typing import Any

CPU_SECONDS = 3.0
"""The limit for one comparison. It is CPU time, so a busy machine gives the same verdicts."""
MEMORY_BYTES = 1 << 30

_LITERAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


class MathVerifier:
    """A process that compares expressions. It starts at the first call, and again if it dies."""

    _process: subprocess.Popen[str] | None

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def equal(self, reference: str, answer: str) -> bool | None:
        """Return whether two LaTeX expressions are equal, or None if a limit is reached first."""
        with self._lock:
            verdict = None
            try:
                verdict = self._ask(json.dumps([reference, answer, CPU_SECONDS]))
            finally:
                # After an interruption, a late reply would be taken for the next one.
                if verdict is None:
                    self._stop()
            return verdict

    def _ask(self, request: str) -> bool | None:
        if self._process is None or self._process.poll() is not None:
            self._start()
        assert self._process
        assert self._process.stdout
        print(request, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or "null")

    def _start(self) -> None:
        self._stop()
        # A session of its own keeps Ctrl-C from it. It ends when its input closes.
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        assert self._process.stdout
        if not self._process.stdout.readline():
            raise ChildProcessError("math-verify could not be started; its error is above.")

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process = None


def _serve() -> None:
    """Answer each line of the input, a reference with an answer, with true, false or null."""
    import logging

    from sympy.parsing import sympy_parser

    logging.disable()
    sympy_parser.parse_expr = _parse_literal
    _compare("(x + 1)^2", "x^2 + 1")  # The first comparison is slow, and must not count.
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    print("ready", flush=True)
    for line in sys.stdin:
        reference, answer, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(_compare(reference, answer)), flush=True)


def _compare(reference: str, answer: str) -> bool | None:
    from math_verify import LatexExtractionConfig, parse, verify

    # The default extraction also takes plain expressions, and hands those to Python's `eval`.
    latex_only = [LatexExtractionConfig(boxed_match_priority=0)]
    try:
        expected, given = (
            parse(f"\\boxed{{{text}}}", latex_only, "first_match", "first_match", None, True)
            for text in (reference, answer)
        )
        return verify(expected, given, timeout_seconds=None, raise_on_error=True)
    except (MemoryError, OverflowError, RecursionError):
        return None
    except Exception:  # SymPy raises errors of any type for things that it cannot compare.
        return False


def _parse_literal(text: str, *_: Any, **__: Any) -> Any:
    """Stand in for SymPy's reader of strings, which evaluates them as Python code."""
    from sympy import Float, Integer, Symbol

    if text.isidentifier():
        return Symbol(text)
    if not _LITERAL.fullmatch(text):
        raise ValueError("Only numbers and names are read from strings.")
    return Integer(int(text)) if text.lstrip("+-").isdigit() else Float(text)


if __name__ == "__main__":
    _serve()
