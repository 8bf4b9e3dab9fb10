"""Hold a table as it was read from its file, before any column is given a role."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self, TypeVar

import polars as pl

from probestack.data.cells import MAX_DEPTH, TOO_DEEP, CellError, as_text, name_key, shown
from probestack.errors import DataError, first_line, listed

T = TypeVar("T")
Column = Sequence[Any] | pl.Series

ColumnPath = str | tuple[str, ...]
"""A column's name, a nested field's dotted path, or several of those that are read as a list."""

Roles = dict[str, ColumnPath]
"""A mapping from each role, such as "question", to where it is read from."""

_HEAD_ROWS = 1_000

POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
"""What polars raises for malformed data. A panic is not an `Exception`."""


def columns_of(path: ColumnPath) -> tuple[str, ...]:
    return (path,) if isinstance(path, str) else path


def column_name(path: ColumnPath) -> str:
    """Write a path as a flag takes it, with commas between several columns."""
    return ",".join(columns_of(path))


@dataclass(frozen=True)
class InputTable:
    """Named columns of cells, with each row's place in the input for error messages."""

    name: str
    """The name of the file or data set, for messages."""

    columns: Mapping[str, Column]

    numbers: Sequence[int]
    """The position of each row in the input, counting from 1."""

    unit: str = "row"
    """The unit that `numbers` count in: line, row or item."""

    typed: bool = True
    """Whether cells have types. In a format with only text, a boolean is written as a word."""

    notes: tuple[str, ...] = ()

    outer_fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The fields of the JSON object that holds the list of rows, if there is such an object."""

    with_leading_spaces: "Callable[[], InputTable | None]" = lambda: None
    """For CSV, a function that reads the table again, and keeps the spaces that open a cell."""

    @classmethod
    def from_frame(cls, name: str, frame: pl.DataFrame) -> Self:
        return cls(name, frame.to_dict(), range(1, frame.height + 1))

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, row: int) -> str:
        """Name the file and one row, as in "a.csv, line 3"."""
        return f"{self.name}, {self.unit} {self.numbers[row]}"

    def places(self, rows: Sequence[int]) -> str:
        """Name a few of the rows, as in "lines 3, 8 and 20 more"."""
        numbers = listed((self.numbers[row] for row in rows), most=5)
        return f"{self.unit}{'s' * (len(rows) > 1)} {numbers}"

    def find(self, name: str) -> str | None:
        """Find the column or nested field that `name` means, ignoring case and spacing."""
        if name in self.columns:
            return name
        paths = list(self.paths() if "." in name else self.columns)
        if name in paths:
            return name
        matches = [path for path in paths if name_key(path) == name_key(name)]
        if len(matches) > 1:
            raise DataError(
                f"{self.name}: '{name}' could mean any of the columns {listed(matches)}; "
                "write the name exactly as the input has it."
            )
        return matches[0] if matches else None

    def paths(self) -> Iterator[str]:
        """Yield every column's name, and the dotted path of every nested field."""
        for name, cells in self.columns.items():
            yield name
            if not isinstance(cells, pl.Series):
                yield from dict.fromkeys(path for cell in cells for path in _paths_in(name, cell))
            else:
                yield from _paths_of_type(name, cells.dtype)

    def column_at(self, path: str) -> str | None:
        """Return the name of the column that a dotted path starts in."""
        if path in self.columns:
            return path
        names = (name for name in self.columns if path.startswith(f"{name}."))
        return max(names, key=len, default=None)

    def first_filled(self, path: ColumnPath) -> Any:
        """Return the first cell that is not empty, or None. A typed column is only sampled."""
        column = self.columns.get(path) if isinstance(path, str) else None
        if isinstance(column, pl.Series):
            # polars would take a name such as ^x$ for a pattern.
            head = column.alias("").drop_nulls().head(_HEAD_ROWS)
            return _first_filled(self._as_list(column_name(path), head))
        return _first_filled(self.cells(path))

    def cells(self, path: ColumnPath) -> Sequence[Any]:
        """Return the values of a column or a nested field as Python objects."""
        if isinstance(path, tuple):
            return [list(row) for row in zip(*map(self.cells, path), strict=True)]
        name = self.column_at(path) or ""
        cells = self.columns[name]
        if isinstance(cells, pl.Series):
            cells = self._as_list(name, cells)
        try:
            for field in path.removeprefix(name).split(".")[1:]:
                cells = [_field_of(cell, field) for cell in cells]
        except CellError as error:
            raise DataError(f"{self.name}, column '{name}': {error}.") from None
        return cells

    def cells_as_given(self, path: ColumnPath) -> Sequence[Any]:
        """Return a column's cells with the spaces that open them, which offsets count."""
        cells, spaced = self.cells(path), self.with_leading_spaces()
        if spaced is None or path not in spaced.columns:
            return cells
        by_number = dict(zip(spaced.numbers, spaced.cells(path), strict=True))
        given = (by_number.get(number) or "" for number in self.numbers)
        return [
            whole if whole.lstrip(" ") == cell else cell
            for whole, cell in zip(given, cells, strict=True)
        ]

    def _as_list(self, name: str, cells: pl.Series) -> list[Any]:
        # If it were simply widened to 64 bits, 3.14 would be written 3.140000104904175.
        narrow = cells.dtype == pl.Float32
        try:
            return (cells.cast(pl.String).cast(pl.Float64) if narrow else cells).to_list()
        except (*POLARS_ERRORS, ValueError, OverflowError) as error:
            # Python has no date beyond the year 9999, for example.
            raise DataError(
                f"{self.name}, column '{name}': a value cannot be read ({first_line(error)}); "
                "correct it, or remove the column."
            ) from None

    def convert(self, path: ColumnPath, read_cell: Callable[[Any], T]) -> list[T]:
        """Convert every cell of a column. The error for a bad cell names its row and column."""
        values: list[T] = []
        try:
            for cell in self.cells(path):
                values.append(read_cell(cell))
        except CellError as error:
            raise DataError(
                f"{self.place(len(values))}, column '{column_name(path)}': {error}."
            ) from None
        return values

    def plain_column(self, name: str) -> pl.Series | None:
        """Return a column as numbers, booleans or text, or None if it has nested or huge cells."""
        cells = self.columns[name]
        if isinstance(cells, pl.Series):
            if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
                return None
            cells = self.cells(name)
        kinds = set(map(type, cells)) - {type(None)}
        if kinds in ({bool}, {int}, {float}, {int, float}):
            dtype = pl.Boolean if bool in kinds else pl.Float64 if float in kinds else pl.Int64
            column = pl.Series(cells, dtype=dtype, strict=False)
            # An integer too large for 64 bits has become null.
            if column.null_count() == cells.count(None):
                return (column.fill_nan(None) if float in kinds else column).alias(name)
        try:
            return pl.Series(name, [as_text(cell) for cell in cells], dtype=pl.String)
        except CellError:
            return None

    def plain_columns(self, without: Sequence[str] = ()) -> pl.DataFrame:
        """Return every named column that `plain_column` can give, except those in `without`."""
        columns = [self.plain_column(name) for name in self.columns if name and name not in without]
        return pl.DataFrame([column for column in columns if column is not None])

    @contextmanager
    def refusing_surrogates(self) -> Iterator[None]:
        """Explain polars' failure to take text with a lone surrogate, which JSON can spell."""
        try:
            yield
        except UnicodeEncodeError as error:
            raise DataError(
                f"{self.name}: {shown(error.object)} holds half of a \\u escape pair; correct it."
            ) from None

    def filter(self, keep: Sequence[bool]) -> Self:
        columns = {
            name: cells.filter(pl.Series(keep))
            if isinstance(cells, pl.Series)
            else list(compress(cells, keep))
            for name, cells in self.columns.items()
        }
        return replace(self, columns=columns, numbers=list(compress(self.numbers, keep)))

    def with_note(self, remark: str) -> Self:
        return replace(self, notes=(*self.notes, f"{self.name}: {remark}."))


def _first_filled(cells: Sequence[Any]) -> Any:
    return next((cell for cell in cells if cell not in (None, "", [])), None)


def _paths_in(name: str, cell: Any) -> Iterator[str]:
    """Yield the path of each field in a cell, depth first. A stack allows any depth."""
    stack = [(name, cell)]
    while stack:
        path, value = stack.pop()
        if path != name:
            yield path
        if isinstance(value, list):
            stack += [(path, item) for item in reversed(value) if isinstance(item, list | dict)]
        elif isinstance(value, dict):
            stack += [(f"{path}.{field}", item) for field, item in reversed(value.items())]


def _paths_of_type(path: str, dtype: Any) -> Iterator[str]:
    if isinstance(dtype, pl.List | pl.Array):
        yield from _paths_of_type(path, dtype.inner)
    elif isinstance(dtype, pl.Struct):
        for field in dtype.fields:
            yield f"{path}.{field.name}"
            yield from _paths_of_type(f"{path}.{field.name}", field.dtype)


def _field_of(cell: Any, field: str, depth: int = 1) -> Any:
    if not isinstance(cell, list):
        return cell.get(field) if isinstance(cell, dict) else None
    if depth > MAX_DEPTH:
        raise CellError(TOO_DEEP)
    values = []
    # A comprehension would take a second stack frame for each level.
    for item in cell:
        values.append(_field_of(item, field, depth + 1))
    return values
