"""Run SQL over a store's tables with DuckDB. Only the tables that a query mentions are read."""

import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from probestack.errors import StoreError, first_line, listed
from probestack.store import schema
from probestack.store.derived import read_scores
from probestack.store.labels import label_set_names, read_label_set
from probestack.store.run_choice import main_runs
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.store.sql_guard import connect_offline, require_expression, require_harmless
from probestack.store.sql_values import fetch_result, sql_names, with_sql_names

if TYPE_CHECKING:
    import duckdb


TABLES = ("samples", "labels", "scores", "probes", "predictions")

# Each hint is keyed by a phrase of the DuckDB message that it explains.
_HINTS = {
    "Table with name": f"the tables are {listed(TABLES)}",
    'near "references"': 'write "references" in double quotes',
    "Referenced column": "text takes single quotes, and the input's own columns are input.NAME",
    "has been locked": "settings that name files, or that load code, cannot be changed here",
}

# This is a view, so that a condition on the probe applies before its scores are unnested.
_PREDICTIONS = """
    create view predictions as
    select
        run, kind, component, position, layer, head, id, draw, split, hallucinated, score, logit,
        target, classes[try_cast(score as int) + 1] as predicted_class
    from (
        select
            * exclude (scores, logits),
            unnest(scores) as score,
            unnest(logits) as logit,
            unnest(range(len(scores))) as place
        from _scores
    )
    join _run_rows using (run, place)
    left join _classes using (run)
"""

_CLASSES = pl.Schema({"classes": pl.List(pl.String)})

# Arrow reports a failure in mid-stream as an `OSError`. A panic of polars is not an `Exception`.
_CONVERSION_ERRORS = pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, UnicodeError

_POLL_SECONDS = 0.1

Where = pl.Expr | str | None


def run_sql(snapshot: Snapshot, query: str, labels: str | None) -> pl.DataFrame:
    """Run a user's SQL over the store's tables. `labels` gives `samples` its verdicts."""
    if not isinstance(query, str):
        raise StoreError(f"Expected `query` as SQL text, not {type(query).__name__}.")
    try:
        return _query_store(snapshot, query, labels)
    except StoreError:
        # DuckDB disguises the error of a damaged shard. Reading the samples raises it as it is.
        _ = snapshot.samples
        raise


def _query_store(snapshot: Snapshot, query: str, labels: str | None) -> pl.DataFrame:
    mentioned = set(re.findall(r"\w+", query.lower())) & set(TABLES) or set(TABLES)
    tables = {}
    if "samples" in mentioned:
        tables["samples"] = snapshot.labelled_on_demand(labels)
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
        {"place": pl.UInt32(), **schema.RUN_ROWS, **schema.TARGET_ROWS},
        lambda run: run.rows.with_row_index("place").filter(pl.col("store").is_null()),
    )
    tables["_classes"] = _by_run(snapshot, _CLASSES, _predicted_classes)
    return query_tables(query, tables, setup=_PREDICTIONS)


def _predicted_classes(run: ProbeRun) -> pl.DataFrame:
    """Return a row with the classes that a run's scores are indices of, if they are."""
    target = run.spec.target
    rows = [list(target.classes)] if target and target.type == "multiclass" else []
    return pl.DataFrame({"classes": rows}, _CLASSES)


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


@contextmanager
def _connection_to(tables: Mapping[str, pl.LazyFrame]) -> Iterator["duckdb.DuckDBPyConnection"]:
    """Yield a connection that has these tables, and turn its failures into store errors."""
    import duckdb

    renamed: dict[str, str] = {}
    with connect_offline() as connection:
        try:
            for name, table in tables.items():
                table, changed = with_sql_names(table)
                connection.register(name, table)
                renamed |= changed
            yield connection
        except (duckdb.Error, *_CONVERSION_ERRORS) as error:
            raise _sql_error(error, renamed) from None
        except RuntimeError as error:
            # This is all that DuckDB makes of Ctrl-C.
            if str(error) == "Query interrupted":
                raise KeyboardInterrupt from None
            raise


def _sql_error(error: BaseException, renamed: Mapping[str, str]) -> StoreError:
    reason = " ".join(str(error).split("\n\n")[0].split()).rstrip(".!")
    hint = "".join(f"; {text}" for sign, text in _HINTS.items() if sign in reason)
    if renamed:
        hint += (
            f"; in SQL, {listed(f'{old!r} is named {new}' for old, new in sorted(renamed.items()))}"
        )
    return StoreError(f"The SQL cannot be run: {reason}{hint}.")


def _run(connection: "duckdb.DuckDBPyConnection", query: str) -> pl.DataFrame:
    """Run a query on another thread, since DuckDB may ignore Ctrl-C until a long scan ends."""
    require_harmless(connection, query)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(_result_of, connection, query)
        try:
            # Polars' handler of Ctrl-C restarts a wait that has no time limit.
            while not running.done():
                wait([running], _POLL_SECONDS)
        finally:
            while not running.done():
                connection.interrupt()
                wait([running], _POLL_SECONDS)
    return running.result()


def _result_of(connection: "duckdb.DuckDBPyConnection", query: str) -> pl.DataFrame:
    result = connection.sql(query)
    return pl.DataFrame() if result is None else fetch_result(result)


def query_tables(query: str, tables: Mapping[str, pl.LazyFrame], setup: str = "") -> pl.DataFrame:
    """Run a user's SQL over these tables, after the trusted statements in `setup`."""
    with _connection_to(tables) as connection:
        connection.sql(setup)
        return _run(connection, query)


def matching_rows(samples: pl.LazyFrame, where: Where) -> np.ndarray | None:
    """Return the ascending indices of the rows that meet `where`, or None if it is None."""
    if where is None:
        return None
    if not isinstance(where, str | pl.Expr):
        raise StoreError(
            f"Expected `where` as a polars expression or an SQL condition, not {where!r:.60}."
        )
    if isinstance(where, str):
        found = _with_expression(samples, where, "select _place from samples where ({}\n)")
    else:
        try:
            found = samples.with_row_index("_place").filter(where).select("_place").collect()
        except pl.exceptions.PolarsError as error:
            raise StoreError(
                f"The condition cannot be applied ({first_line(error)}); "
                f"the columns are {listed(samples.collect_schema(), most=30)}."
            ) from None
    return np.sort(found["_place"].to_numpy().astype(np.int64))


def column_values(samples: pl.LazyFrame, name: str) -> pl.Series:
    """Return a column of the samples or of their input, or the value of an SQL expression.

    A name that is given alone needs no quotes, whatever characters it has.
    """
    columns = samples.collect_schema()
    if name in columns:
        return samples.select(pl.nth(columns.names().index(name))).collect().to_series()
    for index, field in enumerate(input_columns(columns)):
        if name == f"input.{field}" or (name == field and not is_stored_name(columns, field)):
            return samples.select(pl.col("input").struct[index]).collect().to_series()
    found = _with_expression(samples, name, "select ({}\n) from samples order by _place")
    if found.shape != (samples.select(pl.len()).collect().item(), 1):
        raise StoreError(f"Expected a column, or one value for each row, not {name!r:.100}.")
    return found.to_series()


def mentions_verdicts(sql: str) -> bool:
    """Return whether SQL may read the columns that a label set adds to the samples."""
    return not set(re.findall(r"\w+", sql.lower())).isdisjoint(schema.JOINED_VERDICT)


def input_columns(columns: pl.Schema) -> list[str]:
    """Return the names of the input's own columns, given the columns of some samples."""
    dtype = columns.get("input")
    return [field.name for field in dtype.fields] if isinstance(dtype, pl.Struct) else []


def is_stored_name(columns: pl.Schema, name: str) -> bool:
    """Return whether a bare name means one of the store's columns, and so none of the input's."""
    return name.lower() in {"_place", *map(str.lower, columns)}


def _with_expression(samples: pl.LazyFrame, expression: str, query: str) -> pl.DataFrame:
    """Run a query with a user's expression in its `{}`. There, `topic` may be `input.topic`."""
    columns = samples.collect_schema()
    names = sql_names(input_columns(columns)).values()
    quoted = (n.replace('"', '""') for n in names if n and not is_stored_name(columns, n))
    bare = "".join(f', input."{name}" as "{name}"' for name in quoted)
    with _connection_to({"_samples": samples.with_row_index("_place")}) as connection:
        connection.sql(f"create view samples as select *{bare} from _samples")
        require_expression(connection, expression)
        return _run(connection, query.format(expression))
