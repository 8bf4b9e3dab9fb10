"""Make the revision that identifies a model. Stores hold it, so no rule here may change."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from probestack.models.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, portable_settings
from probestack.store.records import sha256

HASHED = "sha256:"
"""The start of a folder's revision. A hub model's starts with its commit."""

IN_MEMORY = "+in-memory"
"""The end of the revision of a model that a caller had loaded, and that no checkpoint equalled."""

WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")

# Other JSON files are left out, so that results saved beside a model do not change its hash.
_CONFIG_FILES = [
    *("*config.json", "*.index.json", "chat_template.json", "*.jinja"),
    *("tokenizer*.json", "*_tokens*.json", "tekken.json", "vocab.*", "merges.txt", "*.model"),
]
_SUFFIX_DIGITS = 12


def hash_model(folder: Path) -> str:
    """Return the revision of a folder that holds a whole model."""
    return _digest(hash_files(_matching(folder, *_CONFIG_FILES, *WEIGHT_FILES)))


def hash_adapter(folder: Path) -> str:
    """Return the revision of an adapter's own folder, which does not depend on its base's path."""
    hashes = hash_files(_matching(folder, *_CONFIG_FILES, *ADAPTER_WEIGHTS))
    return _digest(hashes | {ADAPTER_CONFIG: portable_settings(folder)})


def of_loaded(**parts: object) -> str:
    """Return the revision of a model in memory, from a description of each of its parts."""
    return HASHED + sha256(json.dumps(parts, sort_keys=True).encode()) + IN_MEMORY


def hash_files(paths: Iterable[Path]) -> dict[str, object]:
    return {path.name: _hash_file(path, path.stat().st_ctime_ns) for path in paths}


def extended(revision: str, **parts: object) -> str:
    """Return a revision that also covers other parts of a model, such as its base or its code."""
    digest = _digest([revision, parts])
    if revision.startswith(HASHED):
        return digest
    return f"{commit_of(revision)}+{digest.removeprefix(HASHED)[:_SUFFIX_DIGITS]}"


def commit_of(revision: str) -> str:
    """Return the commit in a hub model's revision."""
    return revision.partition("+")[0]


def _matching(folder: Path, *patterns: str) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def _digest(value: object) -> str:
    return HASHED + sha256(json.dumps(value).encode())


@cache
def _hash_file(path: Path, changed_at: int) -> str:
    """Hash a file. The cache saves doing so again for each of a model's data sets."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
