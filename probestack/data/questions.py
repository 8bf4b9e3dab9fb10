"""Read a whole question set: join its inputs, and give every row an id and a split."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b

import polars as pl

from probestack.config.data import DataConfig
from probestack.data.cells import shown
from probestack.data.long_rows import (
    long_form_reason,
    repeated_answer_notes,
    source_notes,
    source_texts,
)
from probestack.data.release_1 import rows_as_release_1
from probestack.data.rows import INPUT_PREFIX, question_rows
from probestack.data.sources import Part, open_source
from probestack.data.splits import assign_splits, n_seen_test_rows, question_groups
from probestack.errors import DataError
from probestack.garbage_collection import collection_paused
from probestack.store.schema import SPANS

_COLUMNS = (
    "id",
    "question",
    "references",
    "choices",
    "messages",
    "solution",
    "context",
    "response",
    "hallucinated",
    "spans",
    "split",
    "group",
    "source",
    "input",
)
_WHOLE_SET = "all"


READER_VERSION = 2
"""The version of the reading rules that a new store records. Release 1 had version 1."""


@dataclass(frozen=True)
class QuestionSet:
    """The rows of a question set, with its limits and the notes made while reading it."""

    rows: pl.DataFrame
    """Every row, in input order and with no limit applied.

    `choices` are without their letters. `messages` are the prompt's turns, of which the last is
    the `question`. `solution` is the worked solution that ends in the reference. Each is null in
    a row that has none. `spans` index `response`, and are null in a row that is not labelled.
    """

    limits: Mapping[str, int]
    """The row limit of each `source`: the split that an input was given for, or else "all"."""

    notes: tuple[str, ...]
    """One-line remarks for the user: columns chosen, rows skipped, overlap between splits."""

    long_form: str | None = None
    """If the rows are read for the task `long_form`, a clause that says why."""

    def limited(self, without_groups: Collection[str] = ()) -> pl.DataFrame:
        """Drop the rows of the given groups, then keep each source's first `limit` rows."""
        unwanted = pl.Series(list(without_groups), dtype=pl.String).implode()
        limit = pl.col("source").replace_strict(
            dict(self.limits), default=self.rows.height, return_dtype=pl.Int64
        )
        rows = self.rows.filter(~pl.col("group").is_in(unwanted))
        return rows.filter(pl.int_range(pl.len()).over("source") < limit)


def read_questions(
    data: DataConfig, *, as_release_1: bool = False, long_form: bool | None = None
) -> QuestionSet:
    """Read every input of `data`. Bad input raises `DataError` or `ConfigError`.

    Pass `as_release_1` to resume a store that release 1 made, so that it keeps its rows. Only the
    columns that release 1 knew are then read, worked solutions stay whole, a column name with a
    NUL character is accepted, and `where` selects the rows that it selected in release 1. A note
    says so wherever that differs from the right reading.

    `long_form` says whether the rows are for that task, and by default they show it themselves.
    Their responses then stay exactly as given, and they are grouped by source.
    """
    with collection_paused():
        sources = data.sources().items()
        parts = [part for split, source in sources for part in open_source(source, split)]
        return _assemble(parts, data, as_release_1, False if as_release_1 else long_form)


def _read_parts(
    parts: list[Part], as_release_1: bool, long_form: bool
) -> tuple[pl.DataFrame, list[str]]:
    frames: list[pl.DataFrame] = []
    notes: list[str] = []
    for part in parts:
        frame, part_notes = _read_part(part, as_release_1, long_form)
        notes += part_notes
        if any(frame["id"].is_in(earlier["id"].implode()).any() for earlier in frames):
            frame = frame.with_columns(id=f"{part.split}:" + pl.col("id"))
            notes.append(
                f"Ids repeat across splits, so '{part.split}:' is put before that split's."
            )
        frames.append(frame)
    return _join(frames), notes


def _assemble(
    parts: list[Part], data: DataConfig, as_release_1: bool, long_form: bool | None
) -> QuestionSet:
    rows, notes = _read_parts(parts, as_release_1, bool(long_form))
    reason = "it is asked for" if long_form else None
    if long_form is None and (reason := long_form_reason(rows)) and not rows["spans"].count():
        # A resumed store asks for its task, and must find the same columns as now.
        rows, notes = _read_parts(parts, as_release_1, long_form=True)
    if reason:
        rows, split_notes = _without_lone_split(rows, parts)
        rows = rows.with_columns(response="given_response")
        notes += split_notes
    elif rows["spans"].count():
        rows = rows.with_columns(spans=pl.lit(None, SPANS))
        notes.append("Only the task long_form keeps spans, so here they only give the verdicts.")
    rows = _with_input(_with_splits(rows, data, by_source=bool(reason)))
    _refuse_repeated_ids(rows["id"])
    limits = {part.split or _WHOLE_SET: part.options.limit for part in parts if part.options.limit}
    notes += source_notes(rows) + repeated_answer_notes(rows) if reason else _overlap_notes(rows)
    return QuestionSet(rows.select(_COLUMNS), limits, (*dict.fromkeys(notes),), reason)


def _without_lone_split(rows: pl.DataFrame, parts: list[Part]) -> tuple[pl.DataFrame, list[str]]:
    """Ignore a guessed column that holds out every row, as in a benchmark's published test set."""
    options, splits = parts[0].options, rows["split"].unique().to_list()
    is_meant = parts[0].split or options.split_column or "split" in (options.where or "").lower()
    if is_meant or splits not in (["test"], ["validation"]):
        return rows, []
    return rows.with_columns(split=pl.lit(None, pl.String)), [
        f"Every row's split is {splits[0]}, which would leave none to train on, so the rows are "
        "divided by source; to keep them as they are, pass --split-column split."
    ]


def _read_part(part: Part, as_release_1: bool, long_form: bool) -> tuple[pl.DataFrame, list[str]]:
    options = part.options
    if part.split and options.split_column is None:
        options = options.model_copy(update={"split_column": ""})
    read = rows_as_release_1 if as_release_1 else partial(question_rows, long_form=long_form)
    readings = [read(table, options) for table in part.tables]
    rows = _join([frame for frame, _ in readings]).with_columns(
        pl.col("split").fill_null(pl.lit(part.split, pl.String)),
        source=pl.lit(part.split or _WHOLE_SET),
    )
    if rows["id"].has_nulls():
        rows = rows.with_columns(pl.col("id").fill_null(_derived_ids(rows, part.split)))
    return rows, [*part.notes, *(note for _, notes in readings for note in notes)]


def _join(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate files' rows. Their extra columns, and those columns' types, may differ."""
    return pl.concat(frames, how="diagonal_relaxed")


def _derived_ids(rows: pl.DataFrame, split: str | None) -> pl.Series:
    """Hash each row's content; the second of equal rows gets "-2". Stores rely on these ids."""
    # The split is hashed too, so a row added to one file cannot renumber an equal row in another.
    fields = [
        pl.lit("" if split in (None, "train") else split),
        pl.col("question"),
        pl.col("context").fill_null(""),
        pl.col("response").fill_null(""),
        pl.col("references").list.join("\x1f"),
    ]
    content = pl.concat_str(fields, separator="\x1e")
    contents = rows.select(_with_prompt(content, pl.col("messages"), pl.col("choices"))).to_series()
    digests = [blake2b(text.encode(), digest_size=8).hexdigest() for text in contents.to_list()]
    ids = pl.Series(digests)
    counts: Counter[str] = Counter()
    for row in ids.is_duplicated().arg_true():
        digest = digests[row]
        counts[digest] += 1
        if counts[digest] > 1:
            digests[row] = f"{digest}-{counts[digest]}"
    return pl.Series(digests) if counts else ids


def _with_prompt(text: pl.Expr, messages: pl.Expr, choices: pl.Expr) -> pl.Expr:
    """Add a row's earlier turns and choices to a text. A row without them keeps the text."""
    turn = pl.element().struct.field("role") + "\x1f" + pl.element().struct.field("content")
    turns = messages.list.eval(turn)
    earlier = pl.when(turns.list.len() > 1).then(turns.list.join("\x1e"))
    parts = [text, earlier, choices.list.join("\x1f")]
    return pl.concat_str(parts, separator="\x1d", ignore_nulls=True)


def _with_splits(rows: pl.DataFrame, data: DataConfig, *, by_source: bool) -> pl.DataFrame:
    text = pl.when(pl.col("question") == "").then("response").otherwise("question")
    # Under another system turn, or with its choices in another order, a question is the same.
    spoken = pl.col("messages").list.filter(pl.element().struct.field("role") != "system")
    # A long answer's source may be its system turn.
    turns = pl.col("messages") if by_source else spoken
    prompts = rows.select(_with_prompt(text, turns, pl.col("choices").list.sort())).to_series()
    groups = question_groups(source_texts(rows).fill_null(prompts) if by_source else prompts)
    splits = assign_splits(
        groups,
        rows["split"],
        test_share=data.test_share,
        validation_share=data.validation_share,
        seed=data.split_seed,
    )
    return rows.with_columns(group=groups, split=splits)


def _with_input(rows: pl.DataFrame) -> pl.DataFrame:
    """Gather the extra columns into the struct column `input`."""
    others = [
        column.alias(column.name.removeprefix(INPUT_PREFIX))
        for column in rows
        if column.name.startswith(INPUT_PREFIX)
    ]
    return rows.with_columns(input=pl.DataFrame(others).to_struct() if others else pl.lit(None))


def _refuse_repeated_ids(ids: pl.Series) -> None:
    """Check the ids across files. Each file was checked alone, but a split may have several."""
    repeated = ids.filter(ids.is_duplicated())
    if len(repeated):
        raise DataError(
            f"The id {shown(repeated[0])} is given to several rows; make the ids unique across "
            "the files, or pass --id-column '' to derive them."
        )


def _overlap_notes(rows: pl.DataFrame) -> list[str]:
    """Return a note if some test questions are also in the train or validation split."""
    if not (count := n_seen_test_rows(rows)):
        return []
    return [f"{count:,} of the test questions are also in train or validation."]
