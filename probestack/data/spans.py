"""Read a column of spans, for a question file or for a file of labels."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from probestack.config.data import OffsetFormat
from probestack.data import names
from probestack.data.cells import name_key, shown
from probestack.data.grid import is_written_list
from probestack.data.guessing import Guesser
from probestack.data.offsets import Offsets, doubt_about, placed
from probestack.data.quotes import Marking, Span, mark
from probestack.data.span_cells import is_blank, written_spans
from probestack.data.table import ColumnPath, InputTable, column_name
from probestack.errors import DataError

_SAMPLE_CHARACTERS = 2_000
_LIKE_SPANS = re.compile(
    r"""\[\s*+(array\()?[\[(]\s*+['"]?-?\d"""  # Pairs of offsets.
    r"""|[\[{].*?['"](char|span|summary)?[ _]?(start|begin|offset|quote|span|text)"""
    r"""[ _]?(char|offset|index|idx|pos)?['"]\s*+:""",  # Objects.
    re.IGNORECASE | re.DOTALL,
)
_ARROW_SPANS = pa.large_list(pa.struct({"start": pa.int32(), "end": pa.int32()}))


def spans_series(spans: Iterable[Sequence[Span] | None]) -> pl.Series:
    """Make the column `spans` of a table."""
    rows = [None if each is None else list(each) for each in spans]
    return pl.Series("spans", pa.array(rows, _ARROW_SPANS))


def find_spans_column(guesser: Guesser) -> str | None:
    """Return the column whose name, and where need be whose cells, show that it holds spans."""
    keys = guesser.free().values()
    has_responses = "response" in guesser.roles or not names.flat(names.RESPONSES).isdisjoint(keys)

    def fits(path: str) -> bool:
        return holds_spans(path, guesser.table.cells(path), if_all_empty=has_responses)

    return guesser.find("spans", names.SPANS) or guesser.find(
        "spans", names.SPANS_OR_OTHERS, fits=fits
    )


def holds_spans(name: str, cells: Iterable[Any], *, if_all_empty: bool = True) -> bool:
    """Return whether a column lists spans, and not verdicts, counts or the names of classes.

    Only the look of its first list counts, so that a faulty span is refused and not passed over.
    """
    has_empty_list = False
    for cell in cells:
        text = cell.strip() if isinstance(cell, str) else shown(cell, most=_SAMPLE_CHARACTERS)
        if "".join(text.split()) == "[]":
            has_empty_list = True
        elif not is_blank(cell):
            may_be_quotes = name_key(name) not in names.ANY_LABELS and is_written_list(text)
            return may_be_quotes or bool(_LIKE_SPANS.match(text[:_SAMPLE_CHARACTERS]))
    return has_empty_list and if_all_empty


@dataclass(frozen=True)
class SpanColumn:
    """The spans of a table's rows, and remarks on them for the user."""

    markings: list[Marking]
    remarks: tuple[str, ...]

    @classmethod
    def read(
        cls,
        table: InputTable,
        path: ColumnPath,
        responses: Sequence[str],
        verdicts: Sequence[bool | None],
        form: OffsetFormat | None,
    ) -> "SpanColumn":
        """Find each row's spans in its response. `verdicts` say what a blank cell means."""
        pending = iter(responses)
        read = table.convert(path, lambda cell: _read_cell(cell, next(pending), form))
        markings = [marking for marking, _ in read]
        cells, name = table.cells(path), column_name(path)
        blank = [row for row, each in enumerate(markings) if each == Marking(None)]
        clean = [row for row in blank if verdicts[row] is False]
        remarks = []
        if unsaid := [row for row in blank if verdicts[row] is None]:
            are_clean = _has_no_sign_for_clean(cells, markings)
            clean += unsaid if are_clean else []
            reading = "count as clean, since no row has []" if are_clean else "stay unlabelled"
            remarks.append(
                f"{len(unsaid):,} with nothing in '{name}' {reading} ({table.places(unsaid)}); "
                "[] marks a clean answer"
            )
        for row in clean:
            markings[row] = Marking(())
        remarks += _remarks(table, name, markings, verdicts)
        if doubt := doubt_about([offsets for _, offsets in read], responses, form):
            remarks.append(f"{doubt.reason} ({table.places(doubt.rows)})")
        return cls(markings, tuple(remarks))

    @property
    def spans(self) -> pl.Series:
        return spans_series(each.spans for each in self.markings)

    def require_quotes_found(self, table: InputTable, path: ColumnPath) -> None:
        """Refuse the first row with a quote that its response does not hold."""
        if rows := [row for row, each in enumerate(self.markings) if each.not_found]:
            others = f" ({table.places(rows[1:])} too)" if rows[1:] else ""
            raise DataError(
                f"{table.place(rows[0])}, column '{column_name(path)}': the quote "
                f"{shown(self.markings[rows[0]].not_found[0])} is not in the response{others}; "
                "copy it exactly, or pass --spans-column '' if the column holds something else."
            )


def _read_cell(
    cell: Any, response: str, form: OffsetFormat | None
) -> tuple[Marking, list[Offsets]]:
    """Find a cell's spans in its response, and return the offsets that it gives too."""
    if (written := written_spans(cell, response)) is None:
        return Marking(None), []
    quotes = [each for each in written if isinstance(each, str)]
    offsets = [each for each in written if isinstance(each, Offsets)]
    return mark(response, quotes, [placed(each, response, form) for each in offsets]), offsets


def _has_no_sign_for_clean(cells: Sequence[Any], markings: Sequence[Marking]) -> bool:
    """Return whether spans were typed as text, as in a spreadsheet, and no row is marked clean."""
    is_typed = not any(isinstance(cell, list | dict) for cell in cells)
    kinds = {bool(each.spans) for each in markings if each.spans is not None}
    return is_typed and kinds == {True}


def _remarks(
    table: InputTable, name: str, markings: Sequence[Marking], verdicts: Sequence[bool | None]
) -> Iterable[str]:
    pairs = list(enumerate(zip(markings, verdicts, strict=True)))
    if rows := [row for row, (each, _) in pairs if each.repeated]:
        yield (
            f"{len(rows):,} with a quote that occurs more than once, such as "
            f"{shown(markings[rows[0]].repeated[0])}, have every occurrence marked "
            f"({table.places(rows)}); to mark one, lengthen the quote or give its offsets"
        )
    if rows := [row for row, (each, verdict) in pairs if verdict and each == Marking(None)]:
        yield (
            f"{len(rows):,} that are labelled as hallucinated have nothing in '{name}', and stay "
            f"unlabelled ({table.places(rows)})"
        )
    if rows := [
        row
        for row, (each, verdict) in pairs
        if None not in (each.spans, verdict) and bool(each.spans) != verdict
    ]:
        yield f"the spans overrule {len(rows):,} of the verdicts ({table.places(rows)})"
