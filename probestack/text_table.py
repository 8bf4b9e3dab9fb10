"""Plain aligned tables. They keep their shape in a terminal of any width, a pipe and a log."""

import re
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

_NUMBER = re.compile(r"-?[\d,.]+(e[+-]?\d+)?%?")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def printable(text: str) -> str:
    """Escape new lines and terminal codes, which a model's answer may hold."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Columns of numbers are aligned to the right."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    columns = [_aligned(column) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def _aligned(column: Sequence[str]) -> list[str]:
    title, *cells = column
    width = max(map(cell_len, column))
    numeric = any(cells) and all(_NUMBER.fullmatch(cell) for cell in cells if cell)
    gaps = ((cell, " " * (width - cell_len(cell))) for cell in (title, "-" * width, *cells))
    return [gap + cell if numeric else cell + gap for cell, gap in gaps]
