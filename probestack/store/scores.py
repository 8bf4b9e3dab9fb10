"""Scores from sampled answers. Scoring again commits a new version, and readers take the newest."""

from dataclasses import dataclass

import polars as pl

from probestack.store import schema
from probestack.store.commits import Attempt, Commit, commit, next_stem, record_path, sweep
from probestack.store.files import Files
from probestack.store.records import numbered_records

SCORES_FILE = "scores.parquet"
_PREFIX = "score-"


class ScoreCommit(Commit):
    helper: dict[str, str]
    """Whatever decides the values besides the answers, such as a model."""


@dataclass(frozen=True)
class StoredScore:
    name: str
    helper: dict[str, str]
    table: pl.DataFrame
    """One row for each main answer that was scored."""


def find_score(files: Files, name: str) -> StoredScore | None:
    folder = f"derived/{_PREFIX}{name}"
    if not (versions := numbered_records(files, folder)):
        return None
    record = ScoreCommit.read(files, record_path(f"{folder}/{versions[-1]:05d}"))
    return StoredScore(name, record.helper, record.scan_table(files, SCORES_FILE).collect())


def read_scores(files: Files) -> list[StoredScore]:
    names = (
        name.removeprefix(_PREFIX) for name in files.names("derived") if name.startswith(_PREFIX)
    )
    return [score for name in names if (score := find_score(files, name))]


def write_score(files: Files, score: StoredScore) -> StoredScore:
    """The rows of the newest version stay, unless another helper made them."""
    folder = f"derived/{_PREFIX}{score.name}"

    def write(attempt: Attempt) -> ScoreCommit:
        attempt.write_table(SCORES_FILE, table)
        return ScoreCommit(helper=score.helper)

    while True:
        stem, table = next_stem(files, folder), schema.conform(score.table, schema.SCORES)
        newest = find_score(files, score.name)
        if newest and newest.helper == score.helper:
            table = pl.concat([newest.table, table])
            table = table.unique(schema.KEY, keep="last").sort(schema.KEY)
            if newest.table.sort(schema.KEY).equals(table):
                break
        if commit(files, stem, write):
            break
    sweep(files, [folder])
    return StoredScore(score.name, score.helper, table)


def describe_score(score: StoredScore) -> str:
    helper = f", by {score.helper['model']}" if score.helper else ""
    return f"Score '{score.name}': {len(score.table):,} questions{helper}"
