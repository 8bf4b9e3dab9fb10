"""Pass tables into DuckDB and results out of it, without losing a name or a value on the way."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

import polars as pl

if TYPE_CHECKING:
    import duckdb

_INTEGERS = {
    *("tinyint", "smallint", "integer", "bigint"),
    *("utinyint", "usmallint", "uinteger", "ubigint"),
}
_HUGE_INTEGERS = {"hugeint", "uhugeint"}
_MAP_KEYS = {"varchar", "enum", "uuid", "boolean", *_INTEGERS}
_TEMPORAL = {
    *("date", "time", "time_ns", "timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"),
    *("timestamp with time zone", "timestamptz_ns"),
}
_NESTED = {"list", "array", "struct", "tuple", "map"}
_NATIVE = (
    {"null", "float", "double", "decimal", "blob", "hugeint"} | _MAP_KEYS | _TEMPORAL | _NESTED
)
"""The DuckDB types that both polars and Python can hold. Any other type becomes text."""

# This matches DuckDB's text of a date or time that Python lacks, or may lack in another time zone.
_OUT_OF_RANGE = r"infinity|\(BC\)|\d{5}-\d\d-\d\d|24:00:00|(0001-01-01|9999-12-31) [\d:.]+[+-]"


def _folded(name: str) -> bytes:
    """Return a name as DuckDB compares it, ignoring the case of ASCII letters alone."""
    return name.encode().lower()


def _unused(name: str, taken: set[bytes]) -> str:
    """Return the name with the lowest free number after it, and add that to `taken`."""
    free = next(each for n in count(1) if _folded(each := f"{name}_{n}") not in taken)
    taken.add(_folded(free))
    return free


def sql_names(names: Iterable[str]) -> dict[str, str]:
    """Map each column name to its name in SQL, which is nearly always the same.

    DuckDB ignores case, so `Topic` and `topic` become `Topic_1` and `topic_2`. Neither keeps its
    name, since that would also answer for the other. A NUL, which Arrow rejects, becomes `_`.
    """
    cleaned = {name: name.replace("\0", "_") for name in names}
    counts = Counter(map(_folded, cleaned.values()))
    taken = set(counts)
    # The names are sorted, so that the numbers do not depend on the order of the shards.
    for name in sorted(cleaned):
        if counts[_folded(cleaned[name])] > 1:
            cleaned[name] = _unused(cleaned[name], taken)
    return cleaned


def with_sql_names(table: pl.LazyFrame) -> tuple[pl.LazyFrame, dict[str, str]]:
    """Rename a table's columns and their fields for SQL. Also return the names that changed."""
    columns = table.collect_schema()
    changed = _changed(sql_names(columns))
    table = table.rename(changed)
    for index, dtype in enumerate(columns.values()):
        if isinstance(dtype, pl.Struct):
            names = sql_names(field.name for field in dtype.fields)
            if _changed(names):
                table = table.with_columns(pl.nth(index).struct.rename_fields([*names.values()]))
                changed |= _changed(names)
    return table, changed


def _changed(names: dict[str, str]) -> dict[str, str]:
    return {old: new for old, new in names.items() if old != new}


def fetch_result(relation: "duckdb.DuckDBPyRelation") -> pl.DataFrame:
    """Run a query, and return each column that polars or Python could not hold as DuckDB's text."""
    types = [set(_type_ids(dtype)) for dtype in relation.types]
    huge = [dtype.id in _HUGE_INTEGERS for dtype in relation.types]
    values = [
        f"#{n + 1}::varchar" if huge[n] or ids - _NATIVE else f"#{n + 1}"
        for n, ids in enumerate(types)
    ]
    # Whether dates fit depends on their values, so they are fetched as text too.
    temporal = [n for n, ids in enumerate(types) if ids & _TEMPORAL]
    expressions = [*values, *(f"#{n + 1}::varchar" for n in temporal)]
    aliased = ", ".join(f"{expression} as c{n}" for n, expression in enumerate(expressions))
    arrays = relation.project(aliased).to_arrow_table().columns
    for n, text in zip(temporal, arrays[len(values) :], strict=True):
        if pl.Series(text).str.contains(_OUT_OF_RANGE).any():
            arrays[n] = text
    columns = (pl.Series(name, arrays[n]) for n, name in enumerate(_distinct(relation.columns)))
    return pl.DataFrame([_plain_numbers(*each) for each in zip(columns, huge, strict=True)])


def _type_ids(dtype: Any) -> Iterator[str]:
    """Yield the ids of a DuckDB type and of the types inside it."""
    children = dict(enumerate(child for _, child in dtype.children)) if dtype.id in _NESTED else {}
    if dtype.id == "array":
        # Its second child is its length.
        del children[1]
    if dtype.id == "map" and children[0].id not in _MAP_KEYS:
        yield "map with keys that JSON lacks"
    if dtype.id in ("struct", "tuple") and not children:
        yield "struct without fields, which Parquet lacks"
    yield dtype.id
    for child in children.values():
        yield from _type_ids(child)


def _distinct(names: Sequence[str]) -> Iterator[str]:
    """Number the repeats of a name, as in `a`, `a_1`."""
    taken: set[bytes] = set()
    for name in (name.replace("\0", "_") for name in names):
        yield _unused(name, taken) if _folded(name) in taken else name
        taken.add(_folded(name))


def _plain_numbers(column: pl.Series, is_huge: bool) -> pl.Series:
    """Convert DuckDB's huge integers and decimals, as from `sum(1)` and `0.5`, to plain numbers."""
    if isinstance(column.dtype, pl.Decimal) and column.dtype.scale:
        return column.cast(pl.Float64)
    if is_huge or isinstance(column.dtype, pl.Decimal):
        for dtype in pl.Int64, pl.Int128:
            integers = column.cast(dtype, strict=False)
            if integers.null_count() == column.null_count():
                return integers
    return column
