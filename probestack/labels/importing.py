"""Make a label set from a user's file of verdicts or of spans."""

from pathlib import Path

import polars as pl

from probestack.config.data import OffsetFormat, ReadOptions
from probestack.config.extract import LONG_FORM
from probestack.data.guessing import Guesser
from probestack.data.spans import SpanColumn, find_spans_column
from probestack.data.table import InputTable
from probestack.errors import DataError, listed
from probestack.labels.label_sets import GIVEN_LABELLER, name_for, require_long_form, store_verdicts
from probestack.labels.span_reports import quote_records, report_lost_quotes, span_verdict
from probestack.labels.verdict_files import match_ids, read_label_file, read_verdicts
from probestack.progress import note
from probestack.store.labels import LabelSet
from probestack.store.snapshot import Snapshot


def import_verdicts(
    snapshot: Snapshot,
    file: Path,
    name: str | None,
    encoding: str | None = None,
    spans_column: str | None = None,
    offset_format: OffsetFormat | None = None,
) -> LabelSet:
    """Make a label set from a user's file, with a note about any ids that do not match."""
    table = read_label_file(file, encoding)
    spans = _find_spans(snapshot, table, spans_column)
    verdicts = read_verdicts(table, has_spans=bool(spans))
    stored = snapshot.main_samples.select("id").collect()
    matches = match_ids(file, verdicts["id"].to_list(), stored["id"].to_list())
    verdicts = verdicts.with_columns(pl.col("id").replace(matches))
    unknown = verdicts.join(stored, "id", "anti", maintain_order="left")["id"]
    missing = stored.join(verdicts, "id", "anti", maintain_order="left")["id"]
    if len(unknown) == len(verdicts):
        raise DataError(
            f"None of the ids in {file} ({listed(unknown, 3)}) is in the store, whose ids are "
            f"{listed(missing, 3)}; take them from `probestack query`."
        )
    if spans:
        verdicts = _with_spans(snapshot, table, spans, verdicts, offset_format)
    elif verdicts["hallucinated"].is_null().all():
        raise DataError(f"{file} has no verdict in its column hallucinated; write 1 or 0 there.")
    if len(unknown):
        note(f"Ids in {file} that are unknown to the store: {listed(unknown, 5)}.")
    if len(missing):
        note(f"Ids left without a verdict, being missing from {file}: {listed(missing, 5)}.")
    name = name_for(snapshot, name, file.stem, GIVEN_LABELLER)
    if spans and name != snapshot.manifest.default_labels:
        note(f"To train on these spans, pass --labels {name}.")
    return store_verdicts(snapshot, verdicts, name)


def _find_spans(snapshot: Snapshot, table: InputTable, named: str | None) -> str | None:
    """Return the column of spans. A store of another task takes the file's verdicts instead."""
    recipe = snapshot.manifest.recipe
    if named is None and recipe.prompt.task != LONG_FORM and table.find("hallucinated"):
        return None
    if named is None:
        column = find_spans_column(Guesser(table, ReadOptions(), {}))
    elif (column := named and table.find(named)) is None:
        raise DataError(
            f"{table.name}: there is no column '{named}'; set --spans-column to one of "
            f"{listed(table.paths(), most=30)}."
        )
    if column:
        require_long_form(recipe)
    return column


def _with_spans(
    snapshot: Snapshot,
    table: InputTable,
    path: str,
    verdicts: pl.DataFrame,
    form: OffsetFormat | None,
) -> pl.DataFrame:
    """Find the spans of the file's rows in the stored responses. Unknown ids are left out."""
    responses = snapshot.main_samples.select("id", "response").collect()
    rows = verdicts.join(responses, "id", "left", maintain_order="left")
    table = table.filter(rows["response"].is_not_null().to_list())
    rows = rows.drop_nulls("response")
    with table.refusing_surrogates():
        column = SpanColumn.read(
            table, path, rows["response"].to_list(), rows["hallucinated"].to_list(), form
        )
    for remark in column.remarks:
        note(f"{table.name}: {remark}.")
    raws = [span_verdict(marking).raw for marking in column.markings]
    report_lost_quotes(quote_records(raws))
    if not (spans := column.spans).count():
        raise DataError(
            f"{table.name}: the column '{path}' labels no answer; give offsets or exact quotes "
            "there, and [] for a clean answer, or pass --spans-column '' to ignore it."
        )
    return rows.select(
        "id", spans, hallucinated=spans.list.len() > 0, raw=pl.Series(raws, dtype=pl.String)
    )
