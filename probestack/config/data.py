"""Declare where a question set comes from, how its columns are read, and how it is split."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator
from pydantic.fields import FieldInfo

from probestack.config.base import (
    MAX_INT64,
    MAY_HOLD_NUL,
    MAY_HOLD_RAW_BYTES,
    Address,
    Settings,
    as_location,
    briefly,
    exists,
    without_credentials,
)

Split = Literal["train", "validation", "test"]
SPLITS: tuple[str, ...] = get_args(Split)
OffsetFormat = Literal["code-points", "utf-16", "utf-8", "lf", "trimmed", "end-included", "from-1"]
PRESET_NAMES = ("triviaqa", "nq", "strategyqa")

_TABLE_KINDS = {
    ("polars", "DataFrame"): "polars",
    ("pandas", "DataFrame"): "pandas",
    ("datasets", "Dataset"): "datasets",
    ("datasets", "DatasetDict"): "datasets",
    ("probestack", "RowList"): "list",
    ("numpy", "ndarray"): "list",
    ("polars", "Series"): "list",
    ("pandas", "Series"): "list",
    ("datasets", "Column"): "list",
}


class RowList(list[Any]):
    """A list that is known to hold rows. A plain list in an experiment could be one of files."""


def _check_path(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        # As text, a relative path could be taken for a preset or a hub id.
        return str(Path(os.fsdecode(value)).absolute())
    if value is None or _is_table(value):
        return value
    if isinstance(value, str) and value.strip():
        return without_credentials(value)
    raise ValueError(
        f"expected a file, a folder, a hub id, a preset, or a table, not {briefly(value)}"
    )


def _is_table(value: Any) -> bool:
    """Return whether a value holds rows in memory."""
    return table_kind(value) is not None


def table_kind(value: Any) -> str | None:
    """Name a table's kind by the names of its types, so that no library has to be imported."""
    names = ((each.__module__.partition(".")[0], each.__name__) for each in type(value).__mro__)
    kind = next((_TABLE_KINDS[name] for name in names if name in _TABLE_KINDS), None)
    return kind if getattr(value, "ndim", 1) else None


DataPath = Annotated[
    Any,
    BeforeValidator(_check_path),
    MAY_HOLD_RAW_BYTES,
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "null"}]}),
]
Limit = Annotated[int | None, Field(gt=0, le=MAX_INT64)]
Share = Annotated[float, Field(ge=0, lt=1)]


class ReadOptions(Settings):
    """How a table is read. A column that is not set is found by its usual names; "" means none."""

    question_column: str | None = None
    """Read the questions from this column. Name a nested column by its dotted path."""

    messages_column: str | None = None
    """Read conversations from this column, as lists of turns with a role and content. A last
    assistant turn is the reference, or the given answer if it has a label or references."""

    choices_column: str | None = None
    """Read the choices of a multiple-choice question from this column, or from several, such as
    "A,B,C,D"."""

    references_column: str | None = None
    """Read the right answers from this column. It may hold text, a number, a boolean, or a list of
    them. Beside choices, it holds the right one's letter, position or text."""

    references_separator: Annotated[str | None, Field(min_length=1), MAY_HOLD_NUL] = None
    """Split a cell that holds several right answers or choices at this text, such as ";"."""

    reference_format: Literal["letter", "text", "from-0", "from-1"] | None = None
    """Say how the right choice is named, if the column allows several readings: by its letter, its
    text, or its position counting from 0 or from 1."""

    reference_index_column: str | None = None
    """This column says which of the choices, or of the references, is right, counting from 0."""

    id_column: str | None = None
    """Read unique ids from this column. Without one, ids are derived from each row's content."""

    context_column: str | None = None
    """Put the passages of this column in the prompt."""

    split_column: str | None = None
    """Read each row's split (train, validation or test) from this column."""

    response_column: str | None = None
    """Have the model read the answers or statements in this column, instead of writing its own."""

    label_column: str | None = None
    """Read labels for the given answers from this column: 1 or 0, true or false, yes or no."""

    spans_column: str | None = None
    """Read the unsupported parts of the given answers from this column, as offsets such as
    [{"start": 0, "end": 5}] or as quotes. An empty list marks a clean answer."""

    offset_format: OffsetFormat | None = None
    """Say how the spans' offsets were counted, such as utf-16 for a tool in JavaScript. The default
    is code points, from 0 and with the end excluded."""

    label_means: Literal["true", "hallucinated"] | None = None
    """Say what a label of 1, true or yes means for the given answer. A label column requires
    this."""

    where: str | None = None
    """Read only the rows that meet this SQL condition on the input's columns."""

    encoding: str | None = None
    """Read a text file in this encoding, such as cp1252 or utf-16. The default is UTF-8."""

    sheet: str | None = None
    """Read this sheet of a workbook in which several sheets hold questions."""

    subset: str | None = None
    """Read this subset (configuration) of a hub data set."""


class Source(ReadOptions):
    """The input of one split. Its options override those of the data set."""

    path: DataPath
    """Read this file, folder in the hub's layout, hub id, preset or table."""

    limit: Limit = None
    """Use only this many rows, from the start."""

    hub_split: str | None = None
    """Read this split of a hub data set. The default is the split of the same name."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, value: Any) -> Any:
        return (
            {"path": value} if isinstance(value, str | os.PathLike) or _is_table(value) else value
        )

    @field_validator("path")
    @classmethod
    def _require_path(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("a path is required")
        return value


class DataConfig(ReadOptions):
    """A question set, which has one `path`, one source for each split, or a store's rows."""

    path: DataPath = None
    """Read this file, folder in the hub's layout, hub id, or preset (triviaqa, nq, strategyqa)."""

    from_store: Annotated[Address, BeforeValidator(as_location), Field(min_length=1)] | None = None
    """Have the model read the answers of this store, and keep its rows and its label sets."""

    limit: Limit = None
    """Use only this many rows from the start of each file or hub split."""

    train: Source | None = None
    """Read the training questions from this source, instead of from `path`."""

    validation: Source | None = None
    """Read the validation questions from this source. Without it, they are held out from the
    training questions."""

    test: Source | None = None
    """Read the test questions from this source. Without it, they are held out from the training
    questions."""

    test_share: Share = 0.2
    """Hold out this share of the questions for testing, if the input has no test split."""

    validation_share: Share = 0.2
    """Hold out this share of the remaining questions, if the input has no validation split."""

    split_seed: int = 0
    """Use this seed for the hash that assigns questions to splits."""

    @model_validator(mode="after")
    def _require_one_kind_of_input(self) -> Self:
        if self.from_store:
            return self._require_no_file_settings()
        splits = [split for split in SPLITS if getattr(self, split) is not None]
        if self.path is None and not splits:
            raise ValueError("give either 'path' or a source for 'train', 'validation' or 'test'")
        if self.path is not None and splits:
            raise ValueError(f"give either 'path' or '{splits[0]}', not both")
        return self

    def _require_no_file_settings(self) -> Self:
        for name, field in DataConfig.model_fields.items():
            if name not in ("from_store", "limit", "where") and _is_set(getattr(self, name), field):
                raise ValueError(
                    f"the rows of another store are kept as they are, so omit '{name}'"
                )
        return self

    def sources(self) -> dict[str | None, Source]:
        """Return each split's source, with the data set's options filled in.

        A single `path` is returned under the key None.
        """
        shared = {name: getattr(self, name) for name in (*ReadOptions.model_fields, "limit")}
        if self.path is not None:
            return {None: Source(path=self.path, **shared)}
        return {
            split: source.model_copy(
                update={name: shared[name] for name in shared if getattr(source, name) is None}
            )
            for split in SPLITS
            if (source := getattr(self, split)) is not None
        }

    def relative_to(self, folder: Path) -> Self:
        """Resolve the relative paths that exist under `folder`, which holds the experiment file."""
        if self.path is not None:
            return self.model_copy(update={"path": _under(folder, self.path)})
        sources = {
            split: source.model_copy(update={"path": _under(folder, source.path)})
            for split in SPLITS
            if (source := getattr(self, split)) is not None
        }
        return self.model_copy(update=sources)


def _is_set(value: Any, field: FieldInfo) -> bool:
    # A table cannot be compared with None by `!=`.
    return value is not None and (field.default is None or value != field.default)


def _under(folder: Path, path: Any) -> Any:
    if isinstance(path, str) and path not in PRESET_NAMES and exists(folder / path):
        return str((folder / path).absolute())
    return path
