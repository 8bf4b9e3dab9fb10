"""Label sets. Relabelling commits a new version beside the old, and readers take the newest."""

from dataclasses import dataclass

import polars as pl

from probestack.errors import StoreError, listed
from probestack.store import schema
from probestack.store.commits import (
    ATTEMPT_FOLDER,
    COMMITTED_MARK,
    Attempt,
    Commit,
    check_name,
    commit,
    next_stem,
    record_path,
    sweep,
)
from probestack.store.files import Files
from probestack.store.records import numbered_records

LABELS_FILE = "labels.parquet"


class LabelsCommit(Commit):
    labeller: dict[str, str]
    """Its `name`, and whatever else decides its verdicts, such as a model."""


@dataclass(frozen=True)
class LabelSet:
    name: str
    labeller: dict[str, str]
    table: pl.DataFrame


def label_set_names(files: Files) -> list[str]:
    return [name for name in files.names("labels") if _newest_version(files, name) is not None]


def _newest_version(files: Files, name: str) -> int | None:
    """A version whose record was deleted still counts, so that reading it is an error."""
    folder = f"labels/{name}"
    newest = max(numbered_records(files, folder), default=-1)
    for attempt in filter(None, map(ATTEMPT_FOLDER.fullmatch, files.names(folder))):
        number = int(attempt["stem"])
        if number > newest and COMMITTED_MARK in files.names(f"{folder}/{attempt[0]}"):
            newest = number
    return None if newest < 0 else newest


def find_label_set(files: Files, name: str) -> LabelSet | None:
    version = _newest_version(files, check_name(name, "label set"))
    if version is None:
        return None
    record = LabelsCommit.read(files, record_path(f"labels/{name}/{version:05d}"))
    return LabelSet(name, record.labeller, record.scan_table(files, LABELS_FILE).collect())


def read_label_set(files: Files, name: str) -> LabelSet:
    if (labels := find_label_set(files, name)) is None:
        raise StoreError(
            f"The store {files.location} has no label set '{name}' (it has: "
            f"{listed(label_set_names(files))}); `probestack label` makes one."
        )
    return labels


def write_label_set(files: Files, labels: LabelSet, answers: pl.DataFrame) -> None:
    """Commit a new version, unless the newest says the same. `answers` are those considered."""
    folder = f"labels/{labels.name}"

    def write(attempt: Attempt) -> LabelsCommit:
        attempt.write_table(LABELS_FILE, table)
        return LabelsCommit(labeller=labels.labeller)

    while True:
        stem, table = next_stem(files, folder), schema.conform(labels.table, schema.LABELS)
        newest = find_label_set(files, labels.name)
        if newest and newest.labeller == labels.labeller:
            # Another process may have labelled rows that came after we began.
            later = newest.table.join(answers, schema.KEY, "anti", maintain_order="left")
            table = pl.concat([table, later])
            if newest.table.equals(table):
                break
        if commit(files, stem, write):
            break
    sweep(files, [folder])


def describe_labels(labels: LabelSet, samples: pl.LazyFrame) -> str:
    """Of the main answers."""
    table = samples.filter(draw=0).join(labels.table.lazy(), schema.ANSWER_KEY, "left")
    verdicts, abstained = table.select("hallucinated", "abstained").collect()
    n_rows, n_abstained = len(verdicts), int(abstained.sum())
    n_wrong, n_right = int(verdicts.sum()), int((~verdicts).sum())
    counts = {
        "right": n_right,
        "hallucinated": n_wrong,
        "abstained": n_abstained,
        "without a verdict": n_rows - n_right - n_wrong - n_abstained,
    }
    listing = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    return f"Labels '{labels.name}': {listing or 'no rows'}"
