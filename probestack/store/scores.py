"""Scores from sampled answers. Scoring again commits a new version, and readers take the newest."""

from dataclasses import dataclass

import polars as pl

from probestack.store import schema
from probestack.store.commits import Commit
from probestack.store.files import Files
from probestack.store.versions import commit_version, newest_record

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
    if not (path := newest_record(files, f"derived/{_PREFIX}{name}")):
        return None
    record = ScoreCommit.read(files, path)
    return StoredScore(name, record.helper, record.scan_table(files, SCORES_FILE).collect())


def read_scores(files: Files) -> list[StoredScore]:
    names = (
        name.removeprefix(_PREFIX) for name in files.names("derived") if name.startswith(_PREFIX)
    )
    return [score for name in names if (score := find_score(files, name))]


def write_score(files: Files, score: StoredScore) -> StoredScore:
    """The rows of the newest version stay, unless another helper made them."""

    def revise() -> pl.DataFrame | None:
        table, newest = schema.conform(score.table, schema.SCORES), find_score(files, score.name)
        if not newest or newest.helper != score.helper:
            return table
        table = pl.concat([newest.table, table]).unique(schema.KEY, keep="last").sort(schema.KEY)
        return None if newest.table.sort(schema.KEY).equals(table) else table

    record = ScoreCommit(helper=score.helper)
    commit_version(files, f"derived/{_PREFIX}{score.name}", SCORES_FILE, record, revise)
    return find_score(files, score.name) or score


def describe_score(score: StoredScore) -> str:
    helper = f", by {score.helper['model']}" if score.helper else ""
    return f"Score '{score.name}': {len(score.table):,} questions{helper}"
