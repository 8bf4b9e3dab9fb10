"""Label a store's answers with a labeller or with given verdicts, and commit the label set."""

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import polars as pl

from probestack.cluster.factory import open_cluster
from probestack.cluster.helper_runs import running_helper
from probestack.cluster.workers import Cluster
from probestack.config.base import require_optional_texts
from probestack.config.cluster import IN_PROCESS, ClusterConfig
from probestack.config.extract import LONG_FORM
from probestack.config.labels import LabelConfig
from probestack.data.spans import spans_series
from probestack.errors import ConfigError, StoreError, listed
from probestack.labels.answers import (
    UserLabeller,
    apply_in_batches,
    apply_labeller,
    is_judged_as_written,
    label_config,
    prepare_labeller,
)
from probestack.labels.base import (
    RULES_VERSION,
    AnswerLabeller,
    AnswerToLabel,
    StoreLabeller,
    Verdict,
)
from probestack.labels.registry import GIVEN, SPAN_LABELLER
from probestack.labels.versions import outlasts_its_rules, same_labeller, without_rules
from probestack.progress import note, progress_bar
from probestack.store import schema
from probestack.store.commits import check_name
from probestack.store.derived import read_derived, saving_derived
from probestack.store.heartbeat import heartbeat
from probestack.store.labels import LabelSet, find_label_set, write_label_set
from probestack.store.reader import StoreLike, location_of, warn_if_unfinished
from probestack.store.recipe import Recipe
from probestack.store.records import digest_of
from probestack.store.snapshot import Snapshot

_ANSWERS_AT_ONCE = 64

GIVEN_LABELLER = {"name": GIVEN}
"""What a set records as its labeller if its verdicts come from a file."""


def label_store(
    store: StoreLike,
    labeller: str | UserLabeller,
    *,
    name: str | None = None,
    model: str | None = None,
    endpoint: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> str:
    """Add a label set to a store, or bring one up to date. The store's model is not needed.

    Args:
        store: A store, or its path or URL.
        labeller: A labeller's name, or a function `f(question, response, references)` that
            returns True (hallucinated), False or None.
        name: The label set's name; by default the labeller's.
        model: For `nli`, `judge` and `spans`, the model that gives the verdicts.
        endpoint: For `judge` and `spans`, the URL of an OpenAI-compatible API that serves `model`.
        workers: The number of local workers or Slurm jobs that run `model`.
        scheduler: "local", "in-process", "slurm", or the address of a running Dask scheduler.
            Without this and `workers`, the model runs in the calling process.

    Returns:
        The label set's name.
    """
    require_optional_texts(name=name)
    config = label_config(model, endpoint)
    where = {"workers": workers, "scheduler": scheduler or (None if workers else IN_PROCESS)}
    cluster = open_cluster(ClusterConfig.parse(where, "label_store"))
    # The store is opened again, so that rows added since `store` was opened are labelled too.
    snapshot = Snapshot.open(location_of(store))
    warn_if_unfinished(snapshot)
    with cluster, heartbeat([snapshot.files]):
        return apply_to_store(snapshot, labeller, name, config, cluster).name


def apply_to_store(
    snapshot: Snapshot,
    labeller: str | UserLabeller,
    name: str | None,
    config: LabelConfig,
    cluster: Cluster | None = None,
) -> LabelSet:
    """Label a store's answers, and commit the whole set.

    A labeller's model runs on the cluster's workers, or without a cluster in this process.
    """
    prepared = prepare_labeller(labeller, config)
    title = labeller if isinstance(labeller, str) else getattr(labeller, "__name__", "<function>")
    if name is None and title.startswith("<"):
        # Otherwise the next such function would replace this one's verdicts.
        raise ConfigError("This function has no name of its own; give the label set a `name`.")
    if isinstance(prepared, StoreLabeller):
        details, table = prepared.label(snapshot)
        identity = {"name": title, **details}
        name = name_for(snapshot, name, title, identity)
    else:
        identity = {"name": title, **prepared.identity, "rules": RULES_VERSION}
        if prepared.marks_spans:
            require_long_form(snapshot.manifest.recipe)
        # The name is settled first, so that a clash shows before any costly work.
        name = name_for(snapshot, name, title, identity)
        table = _label_each_answer(snapshot, prepared, identity, cluster)
        prepared.review(table["raw"])
        if not prepared.marks_spans:
            _suggest_spans(snapshot, table)
        earlier = find_label_set(snapshot.files, name)
        if earlier and outlasts_its_rules(earlier, identity, table):
            return earlier
    return commit_labels(snapshot, name, identity, table, schema.ANSWER_KEY)


def _suggest_spans(snapshot: Snapshot, table: pl.DataFrame) -> None:
    if snapshot.manifest.recipe.prompt.task == LONG_FORM and not table["hallucinated"].count():
        note(
            "This labeller needs references, and gave no verdict; to have a judge go by the "
            f"sources, use --labeller {SPAN_LABELLER}."
        )


def _label_each_answer(
    snapshot: Snapshot, labeller: AnswerLabeller, identity: dict[str, str], cluster: Cluster | None
) -> pl.DataFrame:
    """Return a verdict for each stored answer.

    A costly labeller judges only the answers that have no saved verdict. A cheap one judges them
    all again, so that fixes to its rules take effect.
    """
    answers = snapshot.samples.select(
        *schema.ANSWER_KEY,
        "question",
        "response",
        "references",
        pl.selectors.by_name("choices", require_all=False),
        *([_sources(snapshot)] if labeller.marks_spans else []),
        cut_off=pl.col("finish_reason").replace_strict(
            {"length": True, "eos": False}, default=None, return_dtype=pl.Boolean
        ),
    )
    if not labeller.costly:
        parts = [
            _as_table(batch, apply_labeller(_answers(batch), labeller))
            for batch in answers.collect().iter_slices()
        ]
        return pl.concat([pl.DataFrame(schema=schema.LABELS), *parts])
    snapshot.files.require_atomic_create()
    saved_as = _saved_as(identity)
    if labeller.marks_spans:
        known = read_derived(snapshot.files, saved_as, schema.SPAN_LABELS)
    else:
        known = read_derived(snapshot.files, saved_as, schema.LABELS)
        known = pl.concat([known, _still_valid(snapshot, identity, answers)])
    # No probe could use the verdict on a sampled answer that has no activations.
    answers = answers.gather_every(snapshot.array_stride)
    new = answers.join(known.lazy(), schema.ANSWER_KEY, "anti", maintain_order="left").collect()
    # Even with nothing to save, this removes what a killed command left in the table's folder.
    with saving_derived(snapshot.files, saved_as) as save:
        parts = list(_judge_and_save(labeller, new, save, cluster)) if len(new) else []
    return pl.concat([known, *parts]).unique(schema.ANSWER_KEY, keep="first")


def _sources(snapshot: Snapshot) -> pl.Expr:
    """Return each answer's source: its context, and the turns that came before its question."""
    if "messages" not in snapshot.samples.collect_schema():
        return pl.col("context")
    turn = pl.element().struct.field("role") + ": " + pl.element().struct.field("content")
    turns = pl.col("messages").list.eval(turn.slice(0, pl.len() - 1)).list.join("\n\n")
    whole = pl.concat_str(turns, "context", separator="\n\n", ignore_nulls=True)
    return whole.str.strip_chars().alias("context")


def _saved_as(identity: dict[str, str]) -> str:
    return f"verdicts-{digest_of(identity)}"


def _still_valid(
    snapshot: Snapshot, identity: dict[str, str], answers: pl.LazyFrame
) -> pl.DataFrame:
    """Return the verdicts saved under version 1 of the rules whose prompt is the same today."""
    saved = read_derived(snapshot.files, _saved_as(without_rules(identity)), schema.LABELS)
    rows = saved.join(answers.collect(), schema.ANSWER_KEY).filter(~pl.col("abstained"))
    same = pl.Series(map(is_judged_as_written, _answers(rows)), dtype=pl.Boolean)
    return rows.filter(same).select(saved.columns)


def _answers(rows: pl.DataFrame) -> list[AnswerToLabel]:
    return [
        AnswerToLabel(
            row["question"],
            row["response"],
            tuple(row["references"]),
            tuple(row.get("choices") or ()),
            row["cut_off"],
            row.get("context"),
        )
        for row in rows.iter_rows(named=True)
    ]


def _as_table(
    rows: pl.DataFrame, verdicts: list[Verdict], with_spans: bool = False
) -> pl.DataFrame:
    columns = {name: [getattr(verdict, name) for verdict in verdicts] for name in schema.VERDICT}
    table = rows.select(schema.ANSWER_KEY).hstack(pl.DataFrame(columns, schema=schema.VERDICT))
    return table.with_columns(spans_series(v.spans for v in verdicts)) if with_spans else table


def _judge_and_save(
    labeller: AnswerLabeller,
    rows: pl.DataFrame,
    save: Callable[[pl.DataFrame], None],
    cluster: Cluster | None,
) -> Iterator[pl.DataFrame]:
    batches = list(rows.iter_slices(_ANSWERS_AT_ONCE))
    running = (
        running_helper(cluster, labeller.job, len(batches))
        if labeller.job
        else nullcontext(partial(map, labeller.label))
    )
    with running as label_batches, progress_bar("Labelling", len(rows), "answers") as advance:
        judged = apply_in_batches(map(_answers, batches), label_batches, not labeller.marks_spans)
        for batch, verdicts in zip(batches, judged, strict=True):
            table = _as_table(batch, verdicts, labeller.marks_spans)
            if len(final := table.filter([verdict.final for verdict in verdicts])):
                save(final)
            yield table
            advance(len(batch))


def name_for(
    snapshot: Snapshot, requested: str | None, title: str, labeller: dict[str, str]
) -> str:
    """Return the label set's name: `requested` if it is given, or else one made from `title`.

    A name made from the title is refused if another labeller's set already has it.
    """
    if requested is not None:
        return check_name(requested, "label set")
    name = re.sub(r"[^\w.+-]+", "_", title).strip("_.+-")[:100] or "labels"
    if (taken := find_label_set(snapshot.files, name)) and not same_labeller(
        taken.labeller, labeller
    ):
        raise StoreError(
            f"The label set '{name}' was made by another labeller "
            f"({listed(without_rules(taken.labeller).values(), 2)}); give another --name to keep "
            f"both, or --name {name} to replace it."
        )
    return name


def commit_labels(
    snapshot: Snapshot, name: str, labeller: dict[str, str], table: pl.DataFrame, key: list[str]
) -> LabelSet:
    """Match the verdicts to the store's answers by `key`, and commit them as a label set."""
    answers = snapshot.samples.select(schema.ANSWER_KEY).collect()
    labels = LabelSet(name, labeller, answers.join(table, key, maintain_order="left"))
    write_label_set(snapshot.files, labels, snapshot.samples, snapshot.shards_digest)
    return labels


def store_verdicts(snapshot: Snapshot, verdicts: pl.DataFrame, name: str) -> LabelSet:
    """Make a label set for the main answers from a table of `id` and `hallucinated`.

    If some row of the table has `spans`, the set marks spans.
    """
    spans = ["spans"] if "spans" in verdicts.columns and verdicts["spans"].count() else []
    raw = pl.col("raw") if "raw" in verdicts.columns else None
    constants = {"draw": pl.lit(0, pl.Int32), "abstained": pl.lit(False), "score": pl.lit(None)}
    table = verdicts.select("id", "hallucinated", *spans, **constants, raw=raw)
    return commit_labels(snapshot, name, GIVEN_LABELLER, table, schema.KEY)


def require_long_form(recipe: Recipe) -> None:
    """Refuse spans for a store whose responses and tokens were not kept for them."""
    if recipe.prompt.task != LONG_FORM:
        raise ConfigError(
            f"Spans need a store of the task {LONG_FORM}, not {recipe.prompt.task}; extract to a "
            f"new store with --task {LONG_FORM}."
        )
