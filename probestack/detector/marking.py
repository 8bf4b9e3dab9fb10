"""Show long answers in a terminal, with their flagged spans marked."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from probestack.formats import printable

_OPENING, _CLOSING = "[[", "]]"
_SPAN_STYLE = "bold red"
_INDENT = "    "


def marked_answer(heading: str, response: str | None, spans: Iterable[Mapping[str, Any]]) -> str:
    """Write a heading, and below it the answer, in which each span has its probability.

    The brackets show the spans in a pipe, and a terminal also gets colour.
    """
    text, response, done = Text(f"{printable(heading)}\n{_INDENT}"), response or "", 0
    for span in spans:
        start, end = max(done, span["start"]), span["end"]
        text.append(_indented(response[done:start]))
        text.append(f"{_OPENING}{_indented(response[start:end])}{_CLOSING}", _SPAN_STYLE)
        text.append(f"({span['probability']:.2f})", "dim")
        done = end
    text.append(_indented(response[done:].rstrip()))
    text.rstrip()
    console = Console()
    with console.capture() as captured:
        console.print(text, soft_wrap=True)
    return captured.get()


def _indented(text: str) -> str:
    """Keep an answer's lines, but let none of them pass for a heading or reach the terminal raw."""
    return f"\n{_INDENT}".join(map(printable, re.split(r"\r?\n", text)))
