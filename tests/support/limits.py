"""Caps on time and memory for the property tests, so that a blow-up fails instead of hanging."""

import signal
import threading
import time
from contextlib import contextmanager

import psutil

_CHECK_EVERY_SECONDS = 0.05


class LimitExceeded(BaseException):
    """Not an `Exception`, so that no handler in the code under test can swallow it."""


@contextmanager
def within_limits(cpu_seconds=10, n_bytes=2**30):
    """Fail if the block uses more processor time, or grows the process by more memory.

    Processor time does not depend on what else the machine is doing. A block that waits without
    computing fails after twelve times as long on the clock.
    """
    process, ended, exceeded = psutil.Process(), threading.Event(), []
    cpu_before, clock_before = time.process_time(), time.monotonic()
    memory_before = process.memory_info().rss

    def is_over():
        used = time.process_time() - cpu_before, process.memory_info().rss - memory_before
        waited = time.monotonic() - clock_before
        if used[0] > cpu_seconds or used[1] > n_bytes or waited > 12 * cpu_seconds:
            exceeded.append(f"It took {used[0]:.1f} s and {used[1]:,} bytes.")
        return bool(exceeded)

    def watch():
        while not ended.wait(_CHECK_EVERY_SECONDS):
            if is_over():
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                return

    def interrupt(*_):
        if not ended.is_set():
            raise LimitExceeded

    previous = signal.signal(signal.SIGUSR1, interrupt)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except LimitExceeded:
        pass
    finally:
        ended.set()
        watcher.join()
        signal.signal(signal.SIGUSR1, previous)
        assert not is_over(), exceeded[0]
