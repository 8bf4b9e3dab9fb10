"""Store label sets. Relabelling commits a new version, and readers use the newest."""

from dataclasses import dataclass

import polars as pl

from probestack.errors import StoreError, listed
from probestack.store import schema
from probestack.store.commits import Commit, check_name, commit_version, newest_record
from probestack.store.files import Files
from probestack.store.strays import own_names, require_own

LABELS_FILE = "labels.parquet"


class LabelsCommit(Commit):
    labeller: dict[str, str]
    """The labeller's `name`, and anything else that determines its verdicts, such as a model."""


@dataclass(frozen=True)
class LabelSet:
    """One version of a label set, with the labeller that made it."""

    name: str
    labeller: dict[str, str]
    table: pl.DataFrame

    @property
    def has_spans(self) -> bool:
        """Whether the set marks the unsupported parts of its answers, in the column `spans`."""
        return "spans" in self.table.columns


def label_set_names(files: Files) -> list[str]:
    return [name for name in own_names(files, "labels") if newest_record(files, f"labels/{name}")]


def find_label_set(files: Files, name: str) -> LabelSet | None:
    """Read the newest version of a label set, or return None if the store has none."""
    if not (path := newest_record(files, f"labels/{check_name(name, 'label set')}")):
        return None
    require_own(files, "labels", name)
    record = LabelsCommit.read(files, path)
    return LabelSet(name, record.labeller, record.scan_table(files, LABELS_FILE).collect())


def read_label_set(files: Files, name: str) -> LabelSet:
    """Read the newest version of a label set that must exist."""
    if (labels := find_label_set(files, name)) is None:
        raise StoreError(
            f"The store {files.location} has no label set '{name}' (it has: "
            f"{listed(label_set_names(files))}); `probestack label` makes one."
        )
    return labels


def write_label_set(files: Files, labels: LabelSet, answers: pl.DataFrame) -> None:
    """Commit a new version of a label set, unless the newest one is the same.

    `answers` holds the keys of all the answers that the labeller was given.
    """

    def revise() -> pl.DataFrame | None:
        table, newest = schema.conform_labels(labels.table), find_label_set(files, labels.name)
        if not newest or newest.labeller != labels.labeller:
            return table
        # Another process may have labelled rows that were added after this one began.
        later = newest.table.join(answers, schema.KEY, "anti", maintain_order="left")
        table = pl.concat([table, later], how="diagonal").select(table.columns)
        return None if newest.table.equals(table) else table

    record = LabelsCommit(labeller=labels.labeller)
    commit_version(files, f"labels/{labels.name}", LABELS_FILE, record, revise)


def describe_labels(labels: LabelSet, samples: pl.LazyFrame) -> str:
    """Count the verdicts on the main answers, in one line of text."""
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
    if labels.has_spans:
        n_spans = table.select(pl.col("spans").list.len().sum()).collect().item()
        listing += f"; {n_spans:,} span{'s' * (n_spans != 1)}" * bool(listing)
    return f"Labels '{labels.name}': {listing or 'no rows'}"
