"""Labelling a store's answers."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from probestack.config.experiment import DatasetConfig
from probestack.config.label import LabelConfig
from probestack.errors import DataError, listed
from probestack.extract.labellers.base import Answer, Prepared
from probestack.extract.labellers.registry import UserLabeller, apply_labeller, prepare_labeller
from probestack.extract.questions.presets import preset_labeller
from probestack.extract.questions.table import read_verdicts
from probestack.extract.tasks import TASKS
from probestack.progress import note, progress_bar
from probestack.store import schema
from probestack.store.commits import check_name, sweep
from probestack.store.derived import append_derived, read_derived
from probestack.store.labels import LabelSet, find_label_set, write_label_set
from probestack.store.reader import StoreLike, snapshot_of, warn_if_unfinished
from probestack.store.records import digest_of
from probestack.store.snapshot import Snapshot

GIVEN = "given"
"""The label set of the verdicts that came with the question file."""

_ANSWERS_AT_ONCE = 64
_SECONDS_BETWEEN_SAVES = 15


def label_store(
    store: StoreLike,
    labeller: str | UserLabeller,
    *,
    name: str | None = None,
    model: str | None = None,
    endpoint: str | None = None,
) -> str:
    """Add a label set to a store, or bring one up to date. The store's model is not needed.

    Args:
        store: A store, or its path or URL.
        labeller: A labeller's name, or a function `f(question, response, references)` that
            returns True (hallucinated), False or None.
        name: The label set's name; by default the labeller's.
        model: For `nli` and `judge`, the model that gives the verdicts.
        endpoint: For `judge`, the base URL of an OpenAI-compatible API that serves `model`.

    Returns:
        The label set's name.
    """
    snapshot = snapshot_of(store)
    warn_if_unfinished(snapshot)
    helper = LabelConfig.parse({"labeller_model": model, "labeller_endpoint": endpoint})
    return apply_to_store(snapshot, labeller, name, helper).name


def extraction_label_sets(data: DatasetConfig, task: str, rows: pl.DataFrame) -> tuple[str, ...]:
    """The label sets that an extraction makes. The first is the one to train on."""
    given = GIVEN if rows["hallucinated"].is_not_null().any() else None
    if data.labeller != given or data.labeller_model or data.labeller_endpoint:
        prepare_labeller(data.labeller or "match", data)
    has_references = (rows["references"].list.len() > 0).any()
    usual = TASKS[task].labellers if has_references or not given else ()
    return tuple(dict.fromkeys(filter(None, [data.labeller, given, preset_labeller(data), *usual])))


def label_extraction(
    snapshot: Snapshot, name: str, data: DatasetConfig, rows: pl.DataFrame
) -> LabelSet:
    """Bring one of `extraction_label_sets` up to date. `rows` are the input's."""
    if name != GIVEN:
        return apply_to_store(
            snapshot, name, name, data if name == data.labeller else LabelConfig()
        )
    verdicts = rows.select("id", "hallucinated")
    if earlier := find_label_set(snapshot.files, GIVEN):
        # A row that has left the input stays in the store, and so must its verdict.
        verdicts = pl.concat([verdicts, earlier.table.select(verdicts.columns)])
    return store_verdicts(snapshot, verdicts.unique("id", keep="first"), GIVEN)


def apply_to_store(
    snapshot: Snapshot, labeller: str | UserLabeller, name: str | None, helper: LabelConfig
) -> LabelSet:
    """Judge the answers that this labeller has not judged before, and commit the whole set."""
    title = labeller if isinstance(labeller, str) else getattr(labeller, "__name__", "function")
    prepared = prepare_labeller(labeller, helper)
    name = check_name(name or _as_name(title), "label set")
    identity = {"name": title, **prepared.identity}
    saved_as = f"verdicts-{digest_of(identity)}"
    if prepared.costly:
        known = read_derived(snapshot.files, saved_as, schema.LABELS)
    else:
        # Cheap rules are applied afresh, so that a corrected one takes effect.
        known = pl.DataFrame(schema=schema.LABELS)
    answers = snapshot.samples.select(*schema.ANSWER_KEY, "question", "response", "references")
    new = answers.join(known.lazy(), schema.ANSWER_KEY, "anti", maintain_order="left").collect()
    if prepared.costly and len(new):
        parts = list(_judge_and_save(snapshot, saved_as, prepared, new))
    else:
        parts = [_judge(prepared, new)]
    table = pl.concat([known, *parts]).unique(schema.ANSWER_KEY, keep="first")
    return _commit(snapshot, name, identity, table, schema.ANSWER_KEY)


def _judge(prepared: Prepared, rows: pl.DataFrame) -> pl.DataFrame:
    texts = rows.select("question", "response", "references").iter_rows()
    verdicts = apply_labeller([Answer(q, text, tuple(refs)) for q, text, refs in texts], prepared)
    columns = {name: [getattr(verdict, name) for verdict in verdicts] for name in schema.VERDICT}
    return rows.select(schema.ANSWER_KEY).hstack(pl.DataFrame(columns, schema=schema.VERDICT))


def _judge_and_save(
    snapshot: Snapshot, saved_as: str, prepared: Prepared, rows: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    unsaved: list[pl.DataFrame] = []
    saved_at = time.monotonic()
    try:
        with progress_bar("Labelling", len(rows), "answers") as advance:
            for some in rows.iter_slices(_ANSWERS_AT_ONCE):
                unsaved.append(_judge(prepared, some))
                yield unsaved[-1]
                advance(len(some))
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    append_derived(snapshot.files, saved_as, pl.concat(unsaved))
                    unsaved, saved_at = [], time.monotonic()
    finally:
        if unsaved:
            append_derived(snapshot.files, saved_as, pl.concat(unsaved))
    sweep(snapshot.files, [f"derived/{saved_as}"])


def import_verdicts(
    snapshot: Snapshot, file: Path, name: str | None, encoding: str | None = None
) -> LabelSet:
    """Make a label set from a user's file, noting the ids that do not pair up."""
    verdicts = read_verdicts(file, encoding=encoding)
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
    return store_verdicts(snapshot, verdicts, name or _as_name(file.stem))


def store_verdicts(snapshot: Snapshot, verdicts: pl.DataFrame, name: str) -> LabelSet:
    """Make a label set from a table of `id` and `hallucinated`, which speaks of main answers."""
    table = verdicts.select(
        "id", "hallucinated", draw=pl.lit(0, pl.Int32), abstained=False, score=None, raw=None
    )
    return _commit(snapshot, name, {"name": GIVEN}, table, schema.KEY)


def _as_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("_.+-")[:100] or "labels"


def _commit(
    snapshot: Snapshot, name: str, labeller: dict[str, str], table: pl.DataFrame, key: list[str]
) -> LabelSet:
    answers = snapshot.samples.select(schema.ANSWER_KEY).collect()
    labels = LabelSet(name, labeller, answers.join(table, key, maintain_order="left"))
    write_label_set(snapshot.files, labels)
    return labels
