"""Build the list of a span run's test answers, each beside its source and divided at its spans.

The text is divided here and not in the browser, which counts characters in another way.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl

from probestack.evaluate.report.blocks import SearchableRows
from probestack.evaluate.spans.baselines import WRITER
from probestack.evaluate.spans.figures import RatedAnswers

_MAX_ROWS = 300
_MAX_ANSWER_LENGTH = 4000
_MAX_SOURCE_LENGTH = 8000
_MAX_QUESTION_LENGTH = 600
_MAX_NAME_LENGTH = 80
_ORDERS = {
    "-missed": "Worst misses first",
    "-alarms": "Worst false alarms first",
    "-caught": "Best catches first",
}
_FILTERS = {
    "hallucinated": "With a true span",
    "clean": "Without a true span",
    "missed": "With a true span, not flagged",
    "alarm": "Without one, but flagged",
}
_NOTE = "Underlined text is unsupported, by the labels. Boxed text is what the detector found."


def span_list(tested: RatedAnswers) -> SearchableRows:
    """List the test answers that come first in any order. The first method is the detector."""
    caught, found, true = tested.characters[:, 0]
    counts = pl.DataFrame({"missed": true - caught, "alarms": found - caught, "caught": caught})
    places = pl.min_horizontal(pl.all().rank("ordinal", descending=True))
    shown = np.sort(counts.select(places.arg_sort()).to_series().to_numpy()[:_MAX_ROWS])
    answers = tested.answers.drop("^token_.*$")[shown]
    rows = [
        _row(answer) | numbers
        for answer, numbers in zip(answers.to_dicts(), counts[shown].to_dicts(), strict=True)
    ]
    note = _NOTE
    if len(rows) < len(counts):
        note += f" These are the {len(rows)} of {len(counts):,} that come first in some order."
    switches = {"numbered": "Show the spans' probabilities"}
    headings = "Answer", "Source", "Outcome"
    return SearchableRows(
        "marked", "Test answers", note, headings, rows, _FILTERS, _ORDERS, switches
    )


def _row(answer: Mapping[str, Any]) -> dict[str, Any]:
    # A context may begin with its question. Without one, the answer rests on the question alone.
    question, context = answer["question"], answer["context"] or ""
    source = context.removeprefix(f"{question}\n").lstrip("\n") or question
    has_span, flagged = bool(answer["spans"]), answer["flagged"]
    return {
        "id": _cut(answer["id"], _MAX_NAME_LENGTH),
        "writer": _cut(answer.get(WRITER) or "", _MAX_NAME_LENGTH),
        "question": "" if question == source else _cut(question, _MAX_QUESTION_LENGTH),
        "source": _cut(source, _MAX_SOURCE_LENGTH),
        "pieces": _pieces(answer["response"], answer["spans"], answer["found"]),
        "outcome": f"{answer['probability']:.2f}, {'flagged' if flagged else 'not flagged'}",
        "kinds": [
            "hallucinated" if has_span else "clean",
            *["missed" if has_span else "alarm"] * (has_span != flagged),
        ],
    }


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]} {_left_out(len(text) - length)}"


def _left_out(n_characters: int) -> str:
    return f"[… {n_characters:,} more characters]"


def _pieces(
    text: str, spans: Sequence[Mapping[str, Any]], found: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Divide a text into found spans and the gaps between them, and those at the true spans.

    Each piece has a `probability`, which is None for a gap, and `parts` as (text, is true).
    """
    is_true, numbers = _span_numbers(spans, len(text)) >= 0, _span_numbers(found, len(text))
    shown = _densest(is_true | (numbers >= 0), _MAX_ANSWER_LENGTH)
    pieces: list[dict[str, Any]] = [
        {
            "probability": None if number < 0 else round(found[number]["probability"], 2),
            "parts": [
                ("".join(text[place] for place in part), bool(inside))
                for inside, part in groupby(places, is_true.__getitem__)
            ],
        }
        for number, places in groupby(shown, numbers.__getitem__)
    ]
    before, after = (
        [{"probability": None, "parts": [(f" {_left_out(length)} ", False)]}] * (length > 0)
        for length in (shown.start, len(text) - shown.stop)
    )
    return [*before, *pieces, *after]


def _span_numbers(spans: Sequence[Mapping[str, Any]], length: int) -> np.ndarray:
    """Return the number of the span that each character is in, or -1."""
    numbers = np.full(length, -1)
    for number, span in enumerate(spans):
        numbers[span["start"] : span["end"]] = number
    return numbers


def _densest(is_marked: np.ndarray, length: int) -> range:
    """Return the window with the most marked characters. Of equal ones, it is the middle one."""
    length = min(length, len(is_marked))
    before = np.concatenate([[0], is_marked.cumsum()])
    inside = before[length:] - before[: len(before) - length]
    best = np.flatnonzero(inside == inside.max())
    start = int(best[len(best) // 2]) if inside.any() else 0
    return range(start, start + length)
