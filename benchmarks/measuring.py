"""Measure the time and memory of a call, or of a command with all its processes."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Usage:
    seconds: float
    driver_bytes: int
    worker_bytes: int
    """The peak resident memory of the largest process that the command started."""


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def median_seconds(call: Callable[[], object], repeats: int = 7) -> float:
    """Time the call several times, after one call that warms it up."""
    call()
    return statistics.median([seconds_of(call) for _ in range(repeats)])


def run_probestack(*arguments: object) -> None:
    subprocess.run(_command(arguments), check=True, capture_output=True)


def usage_of(*arguments: object) -> Usage:
    """Measure a probestack command. The kernel records each peak, so polling misses none."""
    started, peaks = time.perf_counter(), dict[int, int]()
    driver = psutil.Popen(_command(arguments), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while driver.poll() is None:
        with suppress(psutil.NoSuchProcess, OSError, StopIteration):
            for process in driver, *driver.children(recursive=True):
                peaks[process.pid] = _peak_bytes(process.pid)
        time.sleep(0.2)
    if driver.returncode:
        sys.exit(f"Failed: {driver.args}")
    seconds = time.perf_counter() - started
    return Usage(seconds, peaks.pop(driver.pid), max(peaks.values(), default=0))


def _command(arguments: tuple[object, ...]) -> list[str]:
    return [sys.executable, "-m", "probestack", *map(str, arguments)]


def _peak_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
