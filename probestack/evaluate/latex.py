"""Write a table in LaTeX, so that it fits the pages of a plain article.

Long cells are wrapped. A table that is still too wide is cut between columns, and one that is too
long between rows. Only what remains too wide after that is scaled down.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby
from textwrap import wrap
from typing import TypeVar

from probestack.formats import printable

# An article's page holds about 86 characters of \footnotesize across, and 56 lines. A table of this
# many characters is scaled to no less than 85%.
_PAGE_WIDTH, _PAGE_LINES = 100, 40
_COLUMN_GAP = 2
_WIDEST_CELL, _TALLEST_CELL, _NARROWEST_HEADING = 26, 20, 10
# A tabular's rules and the space around it take about as much room as this many lines.
_RULE_LINES = 2

_PACKAGES = r"% Needs \usepackage{booktabs} and \usepackage{graphicx}."
_OTHER_SCRIPTS = (
    "% pdflatex prints ? for some characters. xelatex and lualatex need a font with them."
)
_NAMES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's end, a bracket or a star would be read as an option of the line break.
    "[": "{[}",
    "*": "{*}",
    # These would join their neighbours in a dash, or in an inverted mark.
    "-": "-{}",
    "`": "{}`",
}
_SPECIAL = re.compile(r"[\\~^<>|\[*&%$#_{}`]|-(?=-)")
_SIGNS = set("ßæÆøØœŒłŁı¡¿§°±×÷²³µ£€–—‘’“”…")
# These are the accents that LaTeX's default font encoding has.
_ACCENTS = set("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327")

CellLines = list[str]
"""The lines of a cell."""
_Item = TypeVar("_Item")


def latex_table(
    caption: str, header: Sequence[str], rows: Sequence[Sequence[str]], note: str
) -> str:
    """Return one `table`, or several under one number if a page cannot hold it."""
    columns = [_wrapped(title, [row[n] for row in rows]) for n, title in enumerate(header)]
    tabulars = [
        part for some in _column_groups(columns) for part in _row_groups([*zip(*some, strict=True)])
    ]
    pages = list(_filled(tabulars, [_height(each) + _RULE_LINES for each in tabulars], _PAGE_LINES))
    lines = []
    for number, page in enumerate(pages):
        lines += [r"\begin{table}[htbp]", r"\centering\sloppy\setlength{\belowcaptionskip}{4pt}"]
        lines += [r"\addtocounter{table}{-1}"] * (number > 0)
        lines += [rf"\caption{{{_paragraph(caption)}{' (continued)' * (number > 0)}}}"]
        lines += [r"\footnotesize\setlength{\tabcolsep}{4pt}"]
        lines += [line for tabular in page for line in _tabular(tabular)]
        lines += [rf"{{\raggedright {_paragraph(note)}\par}}"] * bool(note and not number)
        lines += [r"\end{table}"]
    remarks = [_PACKAGES, *[_OTHER_SCRIPTS] * any(r"\Umathcode" in line for line in lines)]
    return "\n".join([*remarks, *lines, ""])


def _wrapped(title: str, texts: Sequence[str]) -> list[CellLines]:
    """Return a column's cells, its heading first."""
    cells = [wrap(printable(text), _WIDEST_CELL, max_lines=_TALLEST_CELL) for text in texts]
    longest_word = min(_WIDEST_CELL, max(map(len, title.split()), default=0))
    return [wrap(printable(title), max(_width(cells), _NARROWEST_HEADING, longest_word)), *cells]


def _width(cells: Sequence[CellLines]) -> int:
    return max((len(line) for cell in cells for line in cell), default=0)


def _height(rows: Sequence[Sequence[CellLines]]) -> int:
    return sum(max(1, *map(len, row)) for row in rows)


def _column_groups(columns: Sequence[list[CellLines]]) -> list[list[list[CellLines]]]:
    """Divide the columns among tabulars. Each begins with the first, which names the rows."""
    first, *others = columns
    widths = [_width(column) + _COLUMN_GAP for column in others]
    return [[first, *some] for some in _filled(others, widths, _PAGE_WIDTH - _width(first))]


def _row_groups(rows: Sequence[Sequence[CellLines]]) -> list[list[Sequence[CellLines]]]:
    """Divide the rows among tabulars. Each begins with the headings."""
    header, *body = rows
    room = _PAGE_LINES - _RULE_LINES - _height([header])
    return [[header, *some] for some in _filled(body, [_height([row]) for row in body], room)]


def _filled(items: Sequence[_Item], sizes: Sequence[int], room: int) -> Iterator[list[_Item]]:
    """Yield runs of the items that each fit the room, or that hold only one item."""
    run: list[_Item] = []
    used = 0
    for item, size in zip(items, sizes, strict=True):
        if run and used + size > room:
            yield run
            run, used = [], 0
        run.append(item)
        used += size
    yield run


def _tabular(rows: Sequence[Sequence[CellLines]]) -> list[str]:
    header, *body = (
        " & ".join(_cell(cell, "t" if number else "b") for cell in row) + r" \\"
        for number, row in enumerate(rows)
    )
    return [
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}\par\medskip",
    ]


def _cell(lines: CellLines, anchor: str) -> str:
    text = r" \\ ".join(map(_text, lines))
    return (
        rf"\begin{{tabular}}[{anchor}]{{@{{}}l@{{}}}}{text}\end{{tabular}}" if lines[1:] else text
    )


def _paragraph(text: str) -> str:
    """Escape running text, and let a line break within a word that is very long."""
    words = (wrap(word, _WIDEST_CELL) for word in printable(text).split())
    return " ".join(r"\allowbreak{}".join(map(_text, pieces)) for pieces in words)


def _text(text: str) -> str:
    escaped = _SPECIAL.sub(lambda found: _NAMES.get(found[0], "\\" + found[0]), text)
    runs = groupby(unicodedata.normalize("NFC", escaped), _pdflatex_knows)
    return "".join("".join(run) if known else _if_unicode("".join(run)) for known, run in runs)


def _if_unicode(text: str) -> str:
    """Keep characters that would stop pdflatex for the engines that read Unicode."""
    return rf"\ifdefined\Umathcode{{}}{text}\else{{}}{'?' * len(text)}\fi{{}}"


def _pdflatex_knows(character: str) -> bool:
    if character.isascii() or character in _SIGNS:
        return True
    return character <= "ž" and unicodedata.normalize("NFD", character)[1:] in _ACCENTS
