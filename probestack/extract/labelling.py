"""Labelling a store's answers."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import polars as pl

from probestack.config.experiment import DatasetConfig
from probestack.errors import DataError, listed
from probestack.extract.labellers.base import Answer, Verdict
from probestack.extract.labellers.registry import UserLabeller, find_labeller, judge_answers
from probestack.extract.questions.presets import preset_labeller
from probestack.extract.questions.table import read_verdicts
from probestack.extract.tasks import TASKS
from probestack.store import schema
from probestack.store.labels import LabelSet, find_label_set, write_label_set
from probestack.store.snapshot import Snapshot

GIVEN = "given"
"""The label set of the verdicts that came with the question file."""


def label_set_names(data: DatasetConfig, task: str, rows: pl.DataFrame) -> tuple[str, ...]:
    """The label sets that an extraction makes. The first is the one to train on."""
    if data.labeller not in (None, GIVEN):
        find_labeller(data.labeller)
    given = GIVEN if rows["hallucinated"].is_not_null().any() else None
    has_references = (rows["references"].list.len() > 0).any()
    usual = TASKS[task].labellers if has_references or not given else ()
    return tuple(dict.fromkeys(filter(None, [data.labeller, given, preset_labeller(data), *usual])))


def label_extraction(snapshot: Snapshot, name: str, rows: pl.DataFrame) -> LabelSet:
    """Bring one of `label_set_names` up to date. `rows` are the input's."""
    if name == GIVEN:
        return store_verdicts(snapshot, rows, name)
    return label_store(snapshot, name, name)


def label_store(snapshot: Snapshot, labeller: str | UserLabeller, name: str) -> LabelSet:
    """Judge the answers that the set lacks; all of them, if another labeller made it."""
    identity = {"name": labeller if isinstance(labeller, str) else "function"}
    earlier = find_label_set(snapshot.files, name)
    # Nothing tells whether a function is the one that it was last time.
    reusable = earlier and earlier.labeller == identity and isinstance(labeller, str)
    known = earlier.table if earlier and reusable else pl.DataFrame(schema=schema.LABELS)
    answers = snapshot.samples.select(*schema.ANSWER_KEY, "question", "response", "references")
    new = answers.join(known.lazy(), schema.ANSWER_KEY, "anti", maintain_order="left").collect()
    rows = new.select("question", "response", "references").iter_rows()
    verdicts = judge_answers([Answer(q, text, tuple(refs)) for q, text, refs in rows], labeller)
    judged = new.select(schema.ANSWER_KEY).hstack(_as_table(verdicts))
    return _commit(snapshot, name, identity, pl.concat([known, judged]), schema.ANSWER_KEY)


def store_verdicts(snapshot: Snapshot, verdicts: pl.DataFrame, name: str) -> LabelSet:
    """Make a label set from a table of `id` and `hallucinated`, which speaks of main answers."""
    table = verdicts.select(
        "id",
        "hallucinated",
        draw=pl.lit(0, pl.Int32),
        abstained=False,
        score=None,
        raw=None,
    )
    return _commit(snapshot, name, {"name": GIVEN}, table, schema.KEY)


def import_verdicts(
    snapshot: Snapshot, file: Path, name: str | None, note: Callable[[str], None]
) -> LabelSet:
    """Make a label set from a user's file, and `note` the ids that do not pair up."""
    verdicts = read_verdicts(file)
    stored = snapshot.samples.filter(draw=0).select("id").collect()
    unknown = verdicts.join(stored, "id", "anti", maintain_order="left")["id"]
    missing = stored.join(verdicts, "id", "anti", maintain_order="left")["id"]
    if len(unknown) == len(verdicts):
        raise DataError(
            f"None of the ids in {file} ({listed(unknown, 3)}) is in the store, whose ids are "
            f"{listed(missing, 3)}; take them from `probestack query`."
        )
    if len(unknown):
        note(f"{len(unknown):,} ids in {file} are unknown to the store: {listed(unknown, 5)}.")
    if len(missing):
        note(f"{len(missing):,} ids are missing from {file}: {listed(missing, 5)}.")
    return store_verdicts(snapshot, verdicts, name or re.sub(r"[^\w.+-]", "_", file.stem))


def _as_table(verdicts: Sequence[Verdict]) -> pl.DataFrame:
    columns = {name: [getattr(verdict, name) for verdict in verdicts] for name in schema.VERDICT}
    return pl.DataFrame(columns, schema=schema.VERDICT)


def _commit(
    snapshot: Snapshot, name: str, labeller: dict[str, str], table: pl.DataFrame, key: list[str]
) -> LabelSet:
    answers = snapshot.samples.select(schema.ANSWER_KEY).collect()
    labels = LabelSet(name, labeller, answers.join(table, key, maintain_order="left"))
    write_label_set(snapshot.files, labels)
    return labels
