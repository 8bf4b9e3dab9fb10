"""Answer a query from one small file if it reads only the columns that rows are usually chosen by.

An outline is a copy of the samples in which every other column is null. It is committed with a
label set, and spares such a query the reading and checking of thousands of shards.
"""

from collections.abc import Callable, Iterator

import polars as pl
from polars.io.plugins import register_io_source

OUTLINE_FILE = "outline.parquet"
OUTLINED = {"id", "draw", "split", "finish_reason"}


def outline_of(samples: pl.LazyFrame) -> pl.LazyFrame:
    others = {
        name: dtype for name, dtype in samples.collect_schema().items() if name not in OUTLINED
    }
    nulls = (pl.lit(None, dtype).alias(name) for name, dtype in others.items())
    return samples.with_columns(nulls)


def scan_outlined(outline: pl.LazyFrame, samples: Callable[[], pl.LazyFrame]) -> pl.LazyFrame:
    """Return all the samples lazily. `samples` is called only for a column that is not outlined."""

    def read(
        columns: list[str] | None, condition: pl.Expr | None, n_rows: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        rows = outline if columns is not None and OUTLINED.issuperset(columns) else samples()
        rows = rows.select(columns or pl.all()).slice(0, n_rows)
        yield (rows if condition is None else rows.filter(condition)).collect()

    return register_io_source(read, schema=outline.collect_schema())
