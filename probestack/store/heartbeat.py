"""Show that a run is using a store, by a heartbeat. A heartbeat is advisory, and is not a lock.

A heartbeat is an empty file whose name holds its owner and the time of its last renewal. So it
needs no space, appears atomically on any file system, and expires by itself after a crash.
"""

import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

from probestack.errors import StoreError
from probestack.store.files import Files
from probestack.store.records import sha256

_RENEW_SECONDS = 30
_EXPIRY_SECONDS = 300
_HEARTBEAT_FILE = re.compile(
    r"\.running-(?P<started>\d+)-(?P<host>\w+)-(?P<pid>\d+)-(?P<renewed>\d+)"
)


@contextmanager
def heartbeat(stores: Sequence[Files]) -> Iterator[list[str]]:
    """Keep a heartbeat in each store, and yield the locations that an earlier run still uses."""
    started, ended = time.time_ns(), threading.Event()
    owner = f".running-{started}-{_host()}-{os.getpid()}"
    _renew(stores, owner)

    def keep_renewing() -> None:
        while not ended.wait(_RENEW_SECONDS):
            _renew(stores, owner)

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield [
            files.location for files in stores if min(_live_runs(files), default=started) < started
        ]
    finally:
        ended.set()
        renewer.join()
        for files in stores:
            _remove(files, owner)


def _host() -> str:
    return sha256(socket.gethostname().encode())[:12]


def _renew(stores: Sequence[Files], owner: str) -> None:
    name = f"{owner}-{int(time.time())}"
    for files in stores:
        # A store that cannot be written to may still be evaluated.
        with suppress(OSError, StoreError):
            files.write(name, b"")
            _remove(files, owner, keep=name)


def _remove(files: Files, prefix: str, keep: str = "") -> None:
    with suppress(OSError, StoreError):
        for name in files.names(""):
            if name.startswith(prefix) and name != keep:
                files.remove(name)


def _live_runs(files: Files) -> Iterator[int]:
    """Yield the start time of each live run, and remove the heartbeats of dead runs."""
    for beat in filter(None, map(_HEARTBEAT_FILE.fullmatch, files.names(""))):
        expired = time.time() - int(beat["renewed"]) > _EXPIRY_SECONDS
        if expired or (beat["host"] == _host() and not _is_alive(int(beat["pid"]))):
            _remove(files, beat[0])
        else:
            yield int(beat["started"])


def _is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
