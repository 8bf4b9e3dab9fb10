"""Convert single cells of any format to text or booleans, and compare column names."""

import math
import re
import unicodedata
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from numbers import Number
from typing import Any

# This is below the csv module's own limit, which could only be raised for the whole process.
MAX_CELL_CHARACTERS = 100_000
TOO_LONG = f"a cell has more than {MAX_CELL_CHARACTERS:,} characters; shorten it or remove the row"
# This is half of Python's default recursion limit, so that printing or comparing a cell is safe.
MAX_DEPTH = 500
TOO_DEEP = f"lists or objects are nested more than {MAX_DEPTH} deep; flatten them or remove the row"

BOOLEAN_WORDS = {"true": "yes", "false": "no"}
BOOLEANS = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("0", "0.0", "false", "f", "no", "n"), False
)


class CellError(ValueError):
    """A cell cannot be read. `InputTable.convert` adds the file, row and column to the message."""


def name_key(name: str) -> str:
    """Normalise a column name by removing case, spaces and all punctuation except dots."""
    return re.sub(r"[^\w.]|_", "", name.casefold()).strip(".")


def shown(cell: Any, most: int = 60) -> str:
    """Quote a cell for an error message, shortening it if it is long."""
    try:
        text = repr(cell)
    except RecursionError:
        return f"a {type(cell).__name__} that is nested more than {MAX_DEPTH} deep"
    return text if len(text) <= most else f"{text[: most - 3]}..."


def tidied(text: str) -> str:
    """Normalise line ends, Unicode composition and spaces.

    Texts that look the same must give the same tokens, matches and ids.
    """
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\ufeff", "")
    return text.strip()


def as_text(cell: Any) -> str | None:
    """Return a single value as a person would write it, or None if the cell is empty."""
    if isinstance(cell, str):
        if len(cell) > MAX_CELL_CHARACTERS:
            raise CellError(TOO_LONG)
        return tidied(cell) or None
    match cell:
        case None:
            return None
        case bool():
            return "yes" if cell else "no"
        case float() | Decimal():
            return None if math.isnan(cell) else f"{Decimal(str(cell)).normalize():f}"
        case datetime():
            return str(cell.date() if cell.time() == time() else cell)
        case Number() | date() | time() | timedelta():
            return str(cell)
    raise CellError(
        f"expected one value, not {shown(cell)}; name another column, or a nested one by its "
        "dotted path"
    )


def as_single_text(cell: Any) -> str | None:
    """Return a cell's text. A list of one value, as evaluation harnesses log, is that value."""
    while isinstance(cell, list) and len(cell) <= 1:
        cell = cell[0] if cell else None
    return as_text(cell)


def as_given_text(cell: Any) -> str | None:
    """Return a cell's text character for character, as offsets count it. A blank one has none."""
    while isinstance(cell, list) and len(cell) == 1:
        (cell,) = cell
    text = as_single_text(cell)
    return cell if text and isinstance(cell, str) else text


def as_passage(cell: Any) -> str | None:
    """Return a cell's text. A list of passages is joined with empty lines between them."""
    if isinstance(cell, list):
        return as_text("\n\n".join(filter(None, map(_as_sentences, cell))))
    return as_text(cell)


def _as_sentences(passage: Any) -> str | None:
    if isinstance(passage, list):
        return " ".join(filter(None, map(as_text, passage)))
    return as_text(passage)


def field_of(fields: dict[Any, Any], names: tuple[str, ...]) -> Any:
    """Return the value of the first of these normalised names that an object fills."""
    by_key = {name_key(str(name)): value for name, value in fields.items() if value is not None}
    return next((by_key[name] for name in names if name in by_key), None)


def as_boolean(cell: Any) -> bool | None:
    """Read 1 or 0, true or false, or yes or no. Return None if the cell is empty."""
    text = as_single_text(cell)
    if text is None:
        return None
    if text.lower() not in BOOLEANS:
        raise CellError(
            f"expected 1 or 0, true or false, or yes or no, not {shown(cell)}; correct the cell, "
            "or leave it empty for no verdict"
        )
    return BOOLEANS[text.lower()]


def plain(value: Any) -> Any:
    """Convert a numpy, pandas, polars or Arrow value to a built-in type, without importing them."""
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value
