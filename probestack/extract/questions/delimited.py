"""CSV and its relatives. Every cell stays text, so "NA" and "007" come through as typed."""

import csv
import io
from collections import Counter
from itertools import islice

from probestack.errors import DataError
from probestack.extract.questions.base import Table
from probestack.extract.questions.cells import TOO_LONG
from probestack.extract.questions.grid import HEADER_SEARCH_ROWS, Header, Row, grid_table

_DELIMITERS = "\t,;|"
_SAMPLE_CHARACTERS = 100_000
# A row of these alone is blank, a rule, a Markdown fence or the end mark of DOS.
_DECORATION = " \t\n\xa0-=:`\x1a"


def read_delimited(name: str, text: str, header: Header) -> Table:
    sample = text[:_SAMPLE_CHARACTERS]
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(sample, delimiter, header))
    try:
        rows, numbers = _split(name, text, delimiter, quoted=True)
    except DataError:
        if delimiter != "\t":
            raise
        # Many TSV files quote nothing, so that a cell may open with a quotation.
        rows, numbers = _split(name, text, delimiter, quoted=False)
        if len(set(map(len, rows))) > 1:
            raise
    return grid_table(name, rows, numbers, header, typed=False)


def _fit(sample: str, delimiter: str, header: Header) -> tuple[int, bool, int]:
    """How well a delimiter fits: by the header that it reveals, else by rows of equal width."""
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    rows = list(islice(filter(_has_text, reader), HEADER_SEARCH_ROWS))
    if score := header.best_score(rows):
        # A lone column ties, and the tab wins, which leaves the commas in its questions alone.
        return score, any(len(row) > 1 and header.score(row) == score for row in rows), 0
    widths = Counter(len(row) for row in rows if len(row) > 1)
    even_rows = max(widths.values(), default=0)
    return 0, False, even_rows if even_rows >= len(rows) / 2 else 0


def _split(name: str, text: str, delimiter: str, *, quoted: bool) -> tuple[list[Row], list[int]]:
    """The rows that are not empty, and the line on which each starts."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    rows: list[Row] = []
    numbers = []
    line = 1
    try:
        for row in reader:
            if _has_text(row):
                # The garbage collector soon stops visiting tuples of text, but never lists.
                rows.append(tuple(row))
                numbers.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{name}, line {line}: {_explain(error)}.") from None
    return rows, numbers


def _has_text(row: list[str]) -> bool:
    return bool("".join(row).strip(_DECORATION))


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"{TOO_LONG}, or close the double quote that opens it"
    return (
        "a cell opens with a double quote but does not end with one; put quotes around the "
        "whole cell and double those inside it"
    )
