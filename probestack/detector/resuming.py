"""Keep the ratings of a file's rows as they are made, so that an interrupted `ask` resumes.

They lie in a folder beside the output until that is written, with a file for each part of the rows.
A file is named by a hash of all that decides its ratings, and by a hash of its own bytes.
"""

import re
from contextlib import suppress
from pathlib import Path

import polars as pl

from probestack.build import build_name
from probestack.detector.live import LiveDetector
from probestack.models.prompts import PROMPT_COLUMNS
from probestack.progress import note, progress_bar
from probestack.store.files import replace_file
from probestack.store.outputs import parquet_bytes
from probestack.store.records import digest_of, sha256

_PART_OR_DRAFT = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}\.parquet")


def run_resumably(live: LiveDetector, rows: pl.DataFrame, out: Path | None) -> pl.DataFrame:
    """Rate rows that fit the context, except those that an earlier run has rated for `out`."""
    parts = list(rows.iter_slices(live.rows_at_once))
    keys = _keys(live, parts)
    rated = {key: found for key in keys if out and (found := _read_part(out, key)) is not None}
    to_rate = {key: part for key, part in zip(keys, parts, strict=True) if key not in rated}
    if n_rated := sum(len(rated[key]) for key in keys if key in rated):
        note(f"An earlier run has rated {n_rated:,} of the {len(rows):,} rows.")
    with progress_bar("Asking", sum(map(len, to_rate.values())), "rows") as advance:
        for key, part in to_rate.items():
            rated[key] = live.run_part(part, advance)
            if out:
                data = parquet_bytes(rated[key])
                replace_file(_part_path(out, key, data), data)
    return pl.concat((rated[key] for key in keys), how="diagonal")


def remove_kept_ratings(out: Path) -> None:
    """Remove what was kept for an output that is now written. Any other file stays."""
    with suppress(OSError):
        for path in _folder(out).iterdir():
            if _PART_OR_DRAFT.match(path.name):
                path.unlink()
        _folder(out).rmdir()


def _keys(live: LiveDetector, parts: list[pl.DataFrame]) -> list[str]:
    runner, manifest = live.model.runner, live.saved.manifest.model_dump_json()
    detector = build_name(), manifest, str(runner.engine.model.dtype), type(runner.decoder).__name__
    return [digest_of([detector, part[*PROMPT_COLUMNS, "response"].rows()]) for part in parts]


def _read_part(out: Path, key: str) -> pl.DataFrame | None:
    for path in _folder(out).glob(f"{key}-*.parquet"):
        if path == _part_path(out, key, data := path.read_bytes()):
            return pl.read_parquet(data)
        note(f"{path} is damaged, so it is not used.")
    return None


def _part_path(out: Path, key: str, data: bytes | memoryview) -> Path:
    return _folder(out) / f"{key}-{sha256(data)[:16]}.parquet"


def _folder(out: Path) -> Path:
    return Path(f"{out.resolve()}.unfinished")
