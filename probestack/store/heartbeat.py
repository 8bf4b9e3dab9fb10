"""Marks by which a run shows that it is at work on a store. They are advice, and no lock.

A mark is an empty file whose name says whose it is and when it was last renewed. So it needs no
space, appears whole on any file system, and lapses by itself after a crash.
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
_LAPSE_SECONDS = 300
_MARK = re.compile(r"\.running-(?P<began>\d+)-(?P<host>\w+)-(?P<pid>\d+)-(?P<renewed>\d+)")


@contextmanager
def heartbeat(stores: Sequence[Files]) -> Iterator[list[str]]:
    """Yields the stores at which another run has been at work since before this one."""
    began, ended = time.time_ns(), threading.Event()
    owner = f".running-{began}-{_host()}-{os.getpid()}"
    _renew(stores, owner)

    def keep_renewing() -> None:
        while not ended.wait(_RENEW_SECONDS):
            _renew(stores, owner)

    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield [files.location for files in stores if min(_live_runs(files), default=began) < began]
    finally:
        ended.set()
        renewer.join()
        for files in stores:
            _remove(files, owner)


def _host() -> str:
    return sha256(socket.gethostname().encode())[:12]


def _renew(stores: Sequence[Files], owner: str) -> None:
    mark = f"{owner}-{int(time.time())}"
    for files in stores:
        # A store that cannot be written to may still be evaluated.
        with suppress(OSError, StoreError):
            files.write(mark, b"")
            _remove(files, owner, but=mark)


def _remove(files: Files, prefix: str, but: str = "") -> None:
    with suppress(OSError, StoreError):
        for name in files.names(""):
            if name.startswith(prefix) and name != but:
                files.remove(name)


def _live_runs(files: Files) -> Iterator[int]:
    """When each began. The marks of the dead are removed."""
    for mark in filter(None, map(_MARK.fullmatch, files.names(""))):
        lapsed = time.time() - int(mark["renewed"]) > _LAPSE_SECONDS
        if lapsed or (mark["host"] == _host() and not _is_alive(int(mark["pid"]))):
            _remove(files, mark[0])
        else:
            yield int(mark["began"])


def _is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
