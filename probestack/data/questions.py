"""Read a whole question set: join its inputs, and give every row an id and a split."""

import gc
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b

import polars as pl

from probestack.config.data import DataConfig
from probestack.data.cells import shown
from probestack.data.release_1 import rows_as_release_1
from probestack.data.rows import INPUT_PREFIX, question_rows
from probestack.data.sources import Part, open_source
from probestack.data.splits import assign_splits, question_groups
from probestack.errors import DataError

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
    a row that has none.
    """

    limits: Mapping[str, int]
    """The row limit of each `source`: the split that an input was given for, or else "all"."""

    notes: tuple[str, ...]
    """One-line remarks for the user: columns chosen, rows skipped, overlap between splits."""

    def limited(self, without_groups: Collection[str] = ()) -> pl.DataFrame:
        """Drop the rows of the given groups, then keep each source's first `limit` rows."""
        unwanted = pl.Series(list(without_groups), dtype=pl.String).implode()
        limit = pl.col("source").replace_strict(
            dict(self.limits), default=self.rows.height, return_dtype=pl.Int64
        )
        rows = self.rows.filter(~pl.col("group").is_in(unwanted))
        return rows.filter(pl.int_range(pl.len()).over("source") < limit)


def read_questions(data: DataConfig, *, as_release_1: bool = False) -> QuestionSet:
    """Read every input of `data`. Bad input raises `DataError` or `ConfigError`.

    Pass `as_release_1` to resume a store that release 1 made, so that it keeps its rows. Only the
    columns that release 1 knew are then read, worked solutions stay whole, a column name with a
    NUL character is accepted, and `where` selects the rows that it selected in release 1. A note
    says so wherever that differs from the right reading.
    """
    with _garbage_collection_paused():
        sources = data.sources().items()
        parts = [part for split, source in sources for part in open_source(source, split)]
        return _assemble(parts, data, as_release_1)


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Pause the garbage collector, which would spend a quarter of the time on the new cells."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _assemble(parts: list[Part], data: DataConfig, as_release_1: bool) -> QuestionSet:
    frames: list[pl.DataFrame] = []
    notes: list[str] = []
    for part in parts:
        frame, part_notes = _read_part(part, as_release_1)
        notes += part_notes
        if any(frame["id"].is_in(earlier["id"].implode()).any() for earlier in frames):
            frame = frame.with_columns(id=f"{part.split}:" + pl.col("id"))
            notes.append(
                f"Ids repeat across splits, so '{part.split}:' is put before that split's."
            )
        frames.append(frame)
    rows = _with_input(_with_splits(_join(frames), data))
    _refuse_repeated_ids(rows["id"])
    limits = {part.split or _WHOLE_SET: part.options.limit for part in parts if part.options.limit}
    return QuestionSet(
        rows.select(_COLUMNS), limits, (*dict.fromkeys(notes), *_overlap_notes(rows))
    )


def _read_part(part: Part, as_release_1: bool) -> tuple[pl.DataFrame, list[str]]:
    options = part.options
    if part.split and options.split_column is None:
        options = options.model_copy(update={"split_column": ""})
    read = rows_as_release_1 if as_release_1 else question_rows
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


def _with_splits(rows: pl.DataFrame, data: DataConfig) -> pl.DataFrame:
    text = pl.when(pl.col("question") == "").then("response").otherwise("question")
    # Under another system turn, or with its choices in another order, a question is the same.
    spoken = pl.col("messages").list.filter(pl.element().struct.field("role") != "system")
    prompts = rows.select(_with_prompt(text, spoken, pl.col("choices").list.sort())).to_series()
    groups = question_groups(prompts)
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
    in_test = pl.col("split") == "test"
    seen = rows.filter(~in_test)["group"].implode()
    count = rows.filter(in_test & pl.col("group").is_in(seen)).height
    if not count:
        return []
    return [f"{count:,} of the test questions are also in train or validation."]
