"""Choosing rows, by a polars expression or an SQL condition."""

import numpy as np
import polars as pl

from probestack.errors import StoreError, first_line, listed
from probestack.store.sql import query_tables

Where = pl.Expr | str | None


def matching_rows(samples: pl.LazyFrame, where: Where) -> np.ndarray | None:
    """The ascending places of the rows that meet `where`; None if there is no condition."""
    if where is None:
        return None
    if not isinstance(where, str | pl.Expr):
        raise StoreError(
            f"Expected `where` as a polars expression or an SQL condition, not {where!r:.60}."
        )
    numbered = samples.with_row_index("_place")
    if isinstance(where, str):
        found = query_tables(f"select _place from samples where ({where}\n)", {"samples": numbered})
    else:
        try:
            found = numbered.filter(where).select("_place").collect()
        except pl.exceptions.PolarsError as error:
            raise StoreError(
                f"The condition cannot be applied ({first_line(error)}); "
                f"the columns are {listed(samples.collect_schema(), most=30)}."
            ) from None
    return np.sort(found["_place"].to_numpy().astype(np.int64))
