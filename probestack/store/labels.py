"""Store label sets. Relabelling commits a new version, and readers use the newest."""

from dataclasses import dataclass

import polars as pl

from probestack.errors import StoreError, listed
from probestack.store import schema
from probestack.store.commits import Commit, check_name, commit_version, newest_record
from probestack.store.files import Files
from probestack.store.outline import OUTLINE_FILE, outline_of
from probestack.store.shards import table_digest
from probestack.store.strays import own_names, require_own

LABELS_FILE = "labels.parquet"


class LabelsCommit(Commit):
    labeller: dict[str, str]
    """The labeller's `name`, and anything else that determines its verdicts, such as a model."""
    shards_digest: str = ""
    """The digest of the shards whose answers are the table's first rows, one for one, if any are.

    While a store has just those shards, its readers need no join, and can use the outline of the
    samples that is committed beside the table.
    """
    source_digest: str = ""
    """The `verdicts_digest` of those first rows."""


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


def find_labels_commit(files: Files, name: str) -> LabelsCommit | None:
    """Read the record of a label set's newest version, or return None if the store has none."""
    if not (path := newest_record(files, f"labels/{check_name(name, 'label set')}")):
        return None
    require_own(files, "labels", name)
    return LabelsCommit.read(files, path)


def read_labels_commit(files: Files, name: str) -> LabelsCommit:
    """Read the record of the newest version of a label set that must exist."""
    if (record := find_labels_commit(files, name)) is None:
        raise StoreError(
            f"The store {files.location} has no label set '{name}' (it has: "
            f"{listed(label_set_names(files))}); `probestack label` makes one."
        )
    return record


def find_label_set(files: Files, name: str) -> LabelSet | None:
    """Read the newest version of a label set, or return None if the store has none."""
    record = find_labels_commit(files, name)
    return _label_set(files, name, record) if record else None


def read_label_set(files: Files, name: str) -> LabelSet:
    """Read the newest version of a label set that must exist."""
    return _label_set(files, name, read_labels_commit(files, name))


def _label_set(files: Files, name: str, record: LabelsCommit) -> LabelSet:
    return LabelSet(name, record.labeller, record.scan_table(files, LABELS_FILE).collect())


def verdicts_digest(labelled: pl.LazyFrame) -> str:
    """Return a hash that changes whenever one of these answers or its label does."""
    used = labelled.select(*schema.ANSWER_KEY, "hallucinated", "^spans$")
    return table_digest(used.sort(schema.KEY).collect())


def write_label_set(
    files: Files, labels: LabelSet, samples: pl.LazyFrame, shards_digest: str = ""
) -> None:
    """Commit a new version of a label set, unless the newest one is the same.

    `samples` has at least the keys of all the answers that the labeller was given. If they are the
    whole samples of a snapshot, `shards_digest` is that snapshot's.
    """
    answers = samples.select(schema.ANSWER_KEY).collect()
    table = schema.conform_labels(labels.table)

    def revise() -> pl.DataFrame | None:
        newest = find_label_set(files, labels.name)
        if not newest or newest.labeller != labels.labeller:
            return table
        # Another process may have labelled rows that were added after this one began.
        later = newest.table.join(answers, schema.KEY, "anti", maintain_order="left")
        whole = pl.concat([table, later], how="diagonal").select(table.columns)
        return None if newest.table.equals(whole) else whole

    record, beside = LabelsCommit(labeller=labels.labeller), {}
    if shards_digest and table.select(schema.ANSWER_KEY).equals(answers):
        digests = {"shards_digest": shards_digest, "source_digest": verdicts_digest(table.lazy())}
        record, beside = record.model_copy(update=digests), {OUTLINE_FILE: outline_of(samples)}
    commit_version(files, f"labels/{labels.name}", LABELS_FILE, record, revise, beside)


def describe_labels(labels: LabelSet, samples: pl.LazyFrame) -> str:
    """Count the verdicts on the main answers, in one line of text."""
    table = samples.filter(draw=0).join(labels.table.lazy(), schema.ANSWER_KEY, "left")
    return describe_verdicts(labels.name, table)


def describe_verdicts(name: str, rows: pl.LazyFrame) -> str:
    """Count the verdicts of some rows of the label set `name`, in one line of text."""
    table = rows.select(schema.VERDICT_COLUMNS).collect()
    verdicts, abstained = table["hallucinated"], table["abstained"]
    n_rows, n_abstained = len(verdicts), int(abstained.sum())
    n_wrong, n_right = int(verdicts.sum()), int((~verdicts).sum())
    counts = {
        "right": n_right,
        "hallucinated": n_wrong,
        "abstained": n_abstained,
        "without a verdict": n_rows - n_right - n_wrong - n_abstained,
    }
    listing = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    if "spans" in table.columns:
        n_spans = table["spans"].list.len().sum()
        listing += f"; {n_spans:,} span{'s' * (n_spans != 1)}" * bool(listing)
    return f"Labels '{name}': {listing or 'no rows'}"
