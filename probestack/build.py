"""Identify this build of probestack."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path


@cache
def build_name() -> str:
    """Return the version with a hash of the source, since two checkouts may share a version."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".cpp", ".h"):
            digest.update(path.read_bytes())
    return f"{version('probestack')}+{digest.hexdigest()[:8]}"
