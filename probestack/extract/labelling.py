"""Labelling a store's answers."""

import re
from collections.abc import Iterator

import polars as pl

from probestack.config.label import LabelConfig
from probestack.errors import ConfigError, StoreError, listed
from probestack.extract.labellers.base import Answer, Prepared
from probestack.extract.labellers.registry import UserLabeller, apply_labeller, prepare_labeller
from probestack.extract.uncertainty.labels import ENTROPY_LABELLER, entropy_verdicts
from probestack.progress import progress_bar
from probestack.store import schema
from probestack.store.commits import check_name
from probestack.store.derived import read_derived, saving_derived
from probestack.store.labels import LabelSet, find_label_set, write_label_set
from probestack.store.reader import StoreLike, location_of, warn_if_unfinished
from probestack.store.records import digest_of
from probestack.store.snapshot import Snapshot

_ANSWERS_AT_ONCE = 64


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
    # Afresh, so that rows added since `store` was opened are labelled too.
    snapshot = Snapshot.open(location_of(store))
    warn_if_unfinished(snapshot)
    helper = LabelConfig.parse({"labeller_model": model, "labeller_endpoint": endpoint})
    return apply_to_store(snapshot, labeller, name, helper).name


def apply_to_store(
    snapshot: Snapshot, labeller: str | UserLabeller, name: str | None, helper: LabelConfig
) -> LabelSet:
    """Judge the answers that this labeller has not judged before, and commit the whole set."""
    if labeller == ENTROPY_LABELLER:
        identity, table = entropy_verdicts(snapshot, helper)
        name = name_for(snapshot, name, ENTROPY_LABELLER, identity)
        return commit_labels(snapshot, name, identity, table, schema.ANSWER_KEY)
    prepared = prepare_labeller(labeller, helper)
    title = labeller if isinstance(labeller, str) else getattr(labeller, "__name__", "<function>")
    if name is None and title.startswith("<"):
        # Or the next such function would replace this one's verdicts.
        raise ConfigError("This function has no name of its own; give the label set a `name`.")
    identity = {"name": title, **prepared.identity}
    name = name_for(snapshot, name, title, identity)
    saved_as = f"verdicts-{digest_of(identity)}"
    if prepared.costly:
        known = read_derived(snapshot.files, saved_as, schema.LABELS)
    else:
        # Cheap rules are applied afresh, so that a corrected one takes effect.
        known = pl.DataFrame(schema=schema.LABELS)
    answers = snapshot.samples.select(*schema.ANSWER_KEY, "question", "response", "references")
    if prepared.costly:
        # No probe could use the verdict on a sampled answer that has no activations.
        answers = answers.gather_every(snapshot.array_stride)
    new = answers.join(known.lazy(), schema.ANSWER_KEY, "anti", maintain_order="left").collect()
    if prepared.costly and len(new):
        parts = list(_judge_and_save(snapshot, saved_as, prepared, new))
    else:
        parts = [_judge(prepared, some) for some in new.iter_slices()]
    table = pl.concat([known, *parts]).unique(schema.ANSWER_KEY, keep="first")
    return commit_labels(snapshot, name, identity, table, schema.ANSWER_KEY)


def _judge(prepared: Prepared, rows: pl.DataFrame) -> pl.DataFrame:
    texts = rows.select("question", "response", "references").iter_rows()
    verdicts = apply_labeller([Answer(q, text, tuple(refs)) for q, text, refs in texts], prepared)
    columns = {name: [getattr(verdict, name) for verdict in verdicts] for name in schema.VERDICT}
    return rows.select(schema.ANSWER_KEY).hstack(pl.DataFrame(columns, schema=schema.VERDICT))


def _judge_and_save(
    snapshot: Snapshot, saved_as: str, prepared: Prepared, rows: pl.DataFrame
) -> Iterator[pl.DataFrame]:
    with (
        saving_derived(snapshot.files, saved_as) as save,
        progress_bar("Labelling", len(rows), "answers") as advance,
    ):
        for some in rows.iter_slices(_ANSWERS_AT_ONCE):
            save(verdicts := _judge(prepared, some))
            yield verdicts
            advance(len(some))


def name_for(snapshot: Snapshot, asked: str | None, title: str, labeller: dict[str, str]) -> str:
    """The name asked for, or one made from `title` if no other labeller's set has it."""
    if asked is not None:
        return check_name(asked, "label set")
    name = re.sub(r"[^\w.+-]+", "_", title).strip("_.+-")[:100] or "labels"
    if (taken := find_label_set(snapshot.files, name)) and taken.labeller != labeller:
        raise StoreError(
            f"The label set '{name}' was made by another labeller "
            f"({listed(taken.labeller.values(), 2)}); give another --name to keep both, or "
            f"--name {name} to replace it."
        )
    return name


def commit_labels(
    snapshot: Snapshot, name: str, labeller: dict[str, str], table: pl.DataFrame, key: list[str]
) -> LabelSet:
    answers = snapshot.samples.select(schema.ANSWER_KEY).collect()
    labels = LabelSet(name, labeller, answers.join(table, key, maintain_order="left"))
    write_label_set(snapshot.files, labels, answers)
    return labels
