"""Run SQL over a store's tables with DuckDB. Only the tables that a query mentions are read."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from probestack.errors import StoreError, first_line, listed
from probestack.store import schema
from probestack.store.derived import read_scores
from probestack.store.labels import label_set_names, read_label_set
from probestack.store.runs import ProbeRun, main_runs
from probestack.store.snapshot import Snapshot

if TYPE_CHECKING:
    import duckdb


TABLES = ("samples", "labels", "scores", "probes", "predictions")

# Each hint is keyed by a phrase of the DuckDB message that it explains.
_HINTS = {
    "Table with name": f"the tables are {listed(TABLES)}",
    'near "references"': 'write "references" in double quotes',
    "Referenced column": "text takes single quotes, and the input's own columns are input.NAME",
}

# This is a view, so that a condition on the probe applies before its scores are unnested.
_PREDICTIONS = """
    create view predictions as
    select run, kind, component, position, layer, head, id, draw, split, hallucinated, score
    from (
        select * exclude (scores), unnest(scores) as score, unnest(range(len(scores))) as place
        from _scores
    )
    join _run_rows using (run, place)
"""

Where = pl.Expr | str | None


def run_sql(snapshot: Snapshot, query: str, labels: str | None) -> pl.DataFrame:
    mentioned = set(re.findall(r"\w+", query.lower())) & set(TABLES) or set(TABLES)
    tables = {}
    if "samples" in mentioned:
        tables["samples"] = snapshot.labelled(labels)
    if "labels" in mentioned:
        tables["labels"] = _labels(snapshot)
    if "scores" in mentioned:
        scores = {score.name: score.table for score in read_scores(snapshot.files)}
        tables["scores"] = _current(snapshot, schema.SCORES, scores)
    if "probes" in mentioned:
        tables["probes"] = _by_run(snapshot, schema.METRICS, ProbeRun.metrics)
    if "predictions" not in mentioned:
        return query_tables(query, tables)
    tables["_scores"] = _by_run(snapshot, schema.PREDICTIONS, ProbeRun.predictions)
    tables["_run_rows"] = _by_run(
        snapshot,
        {"place": pl.UInt32(), **schema.RUN_ROWS},
        lambda run: run.rows.with_row_index("place").filter(pl.col("store").is_null()),
    )
    return query_tables(query, tables, setup=_PREDICTIONS)


def _stacked(
    key: str, columns: Mapping[str, pl.DataType], parts: Mapping[str, pl.DataFrame]
) -> pl.LazyFrame:
    named = (part.with_columns(pl.lit(name).alias(key)) for name, part in parts.items())
    empty = pl.DataFrame(schema={key: pl.String(), **columns})
    return pl.concat([empty, *named], how="diagonal").lazy()


def _labels(snapshot: Snapshot) -> pl.LazyFrame:
    names = label_set_names(snapshot.files)
    sets = {name: read_label_set(snapshot.files, name).table for name in names}
    return _current(snapshot, schema.LABELS, sets)


def _current(
    snapshot: Snapshot, columns: pl.Schema, by_name: Mapping[str, pl.DataFrame]
) -> pl.LazyFrame:
    answers = snapshot.samples.select(schema.ANSWER_KEY)
    current = _stacked("name", columns, by_name).join(
        answers, on=schema.ANSWER_KEY, how="semi", maintain_order="left"
    )
    return current.drop("answer_digest")


def _by_run(
    snapshot: Snapshot,
    columns: Mapping[str, pl.DataType],
    table: Callable[[ProbeRun], pl.DataFrame],
) -> pl.LazyFrame:
    return _stacked("run", columns, {run.name: table(run) for run in main_runs(snapshot.files)})


def connect_offline() -> "duckdb.DuckDBPyConnection":
    """Open a DuckDB connection that downloads no extension and sees no Python variable."""
    import duckdb

    return duckdb.connect(
        config={"autoinstall_known_extensions": False, "python_enable_replacements": False}
    )


def query_tables(query: str, tables: Mapping[str, pl.LazyFrame], setup: str = "") -> pl.DataFrame:
    import duckdb

    with connect_offline() as connection:
        for name, table in tables.items():
            connection.register(name, table)
        try:
            connection.execute(setup)
            result = connection.sql(query)
            return pl.DataFrame() if result is None else _without_decimals(result.pl())
        except duckdb.Error as error:
            reason = " ".join(str(error).split("\n\n")[0].split()).rstrip(".!")
            hint = "".join(f"; {text}" for sign, text in _HINTS.items() if sign in reason)
            raise StoreError(f"The SQL cannot be run: {reason}{hint}.") from None


def _without_decimals(result: pl.DataFrame) -> pl.DataFrame:
    """Convert decimals, which DuckDB gives for sums of integers and literals such as 0.5."""
    return result.with_columns(
        column.cast(pl.Float64 if column.dtype.scale else _integer_for(column))
        for column in result
        if isinstance(column.dtype, pl.Decimal)
    )


def _integer_for(column: pl.Series) -> type[pl.DataType]:
    return pl.Int64 if (column.abs() < 2**63).all() else pl.Int128


def matching_rows(samples: pl.LazyFrame, where: Where) -> np.ndarray | None:
    """Return the ascending indices of the rows that meet `where`, or None if it is None."""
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
