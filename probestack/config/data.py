"""Where a question set comes from, how its columns are read, and how it is split."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator, model_validator

from probestack.config.base import Settings, without_credentials

Split = Literal["train", "validation", "test"]
SPLITS: tuple[str, ...] = get_args(Split)
PRESET_NAMES = ("triviaqa", "nq", "strategyqa")


def _check_path(value: Any) -> Any:
    if isinstance(value, Path):
        # As text, a relative path could be taken for a preset or a hub id.
        return str(value.absolute())
    if value is None or _is_table(value):
        return value
    if isinstance(value, str) and value.strip():
        return without_credentials(value)
    came = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
    raise ValueError(
        f"expected a file, a folder, a hub id, a preset, or a polars or datasets table, not {came}"
    )


def _is_table(value: Any) -> bool:
    """Told by name, so that settings need not import either library."""
    library = type(value).__module__.partition(".")[0]
    kind = type(value).__name__
    return library in ("polars", "datasets") and kind in ("DataFrame", "Dataset", "DatasetDict")


DataPath = Annotated[
    Any,
    BeforeValidator(_check_path),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "null"}]}),
]
Limit = Annotated[int | None, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


class ReadOptions(Settings):
    """How to read a table. A column left unset is found by its usual names; "" means none."""

    question_column: str | None = None
    """Column of the questions. Name a nested column by its dotted path."""

    references_column: str | None = None
    """Column of the right answers: text, a number, a boolean, or a list of them."""

    references_separator: Annotated[str | None, Field(min_length=1)] = None
    """Text between the right answers where one cell holds several, such as ";"."""

    reference_index_column: str | None = None
    """For multiple choice: column that says which of the references is right, counting from 0."""

    id_column: str | None = None
    """Column of unique ids. Without one, ids are derived from each row's content."""

    context_column: str | None = None
    """Column of passages to put in the prompt."""

    split_column: str | None = None
    """Column that says train, validation or test."""

    response_column: str | None = None
    """Column of given answers or statements, read by the model in place of its own."""

    label_column: str | None = None
    """Column of verdicts on the given answers: 1 or 0, true or false, yes or no."""

    label_means: Literal["true", "hallucinated"] | None = None
    """What a label of 1, true or yes says of the given answer. Required with a label."""

    where: str | None = None
    """SQL condition on the input's columns; only the rows that meet it are read."""

    encoding: str | None = None
    """Encoding of a text file that is not UTF-8, such as cp1252 or utf-16."""

    sheet: str | None = None
    """Sheet of a workbook, where several hold questions."""

    subset: str | None = None
    """Subset (configuration) of a hub data set."""


class Source(ReadOptions):
    """The input of one split. Its options override those of the data set."""

    path: DataPath
    """A file, a folder in the hub's layout, a hub id, a preset, or a polars or datasets table."""

    limit: Limit = None
    """Use only the first rows."""

    hub_split: str | None = None
    """Which of a hub data set's splits to read. By default, the one of the same name."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) or _is_table(value) else value

    @field_validator("path")
    @classmethod
    def _require_path(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("a path is required")
        return value


class DataConfig(ReadOptions):
    """A question set: one `path`, or one source for each split."""

    path: DataPath = None
    """A file, a folder in the hub's layout, a hub id, or a preset (triviaqa, nq, strategyqa)."""

    limit: Limit = None
    """Use only the first rows of each file or hub split."""

    train: Source | None = None
    """The training questions, in place of `path`."""

    validation: Source | None = None
    """The validation questions. Without them, they are carved from the training questions."""

    test: Source | None = None
    """The test questions. Without them, they are carved from the training questions."""

    test_share: Share = 0.2
    """Share of the questions held out for testing, where the input has no test split."""

    validation_share: Share = 0.2
    """Share of the remaining questions used for validation, where the input has no such split."""

    split_seed: int = 0
    """Seed of the hash that assigns questions to splits."""

    @model_validator(mode="after")
    def _require_one_kind_of_input(self) -> Self:
        splits = [split for split in SPLITS if getattr(self, split) is not None]
        if self.path is None and not splits:
            raise ValueError("give either 'path' or a source for 'train', 'validation' or 'test'")
        if self.path is not None and splits:
            raise ValueError(f"give either 'path' or '{splits[0]}', not both")
        return self

    def sources(self) -> dict[str | None, Source]:
        """Each input with the data set's options filled in, by split; `path` is under None."""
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
        """Resolve the relative paths that exist under `folder`, where an experiment file lies."""
        if self.path is not None:
            return self.model_copy(update={"path": _under(folder, self.path)})
        sources = {
            split: source.model_copy(update={"path": _under(folder, source.path)})
            for split in SPLITS
            if (source := getattr(self, split)) is not None
        }
        return self.model_copy(update=sources)


def _under(folder: Path, path: Any) -> Any:
    if isinstance(path, str) and path not in PRESET_NAMES and (folder / path).exists():
        return str((folder / path).absolute())
    return path
