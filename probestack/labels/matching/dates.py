"""Compare dates by their fields, in whichever order they are written."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from probestack.labels.matching.response import Response
from probestack.labels.matching.vocabulary import ANTONYMS, key_of
from probestack.labels.matching.words import Kind, Word

# Each layout, longest first, is listed with the orders of fields that it can stand for. In a
# layout, y is a year, M is a month's name, and n is a number small enough to be a day.
_LAYOUTS = (
    ("Mny", ("mdy",)),
    ("nMy", ("dmy",)),
    ("ynn", ("ymd",)),
    ("nny", ("mdy", "dmy")),
    ("My", ("my",)),
    ("Mn", ("md",)),
    ("nM", ("dm",)),
    ("y", ("y",)),
)
_LONGEST_DATE = 12
_INSIDE_DATES = frozenset({"of", "the", "de", "del", "le", "el", "er"})
_LANGUAGES = ("fr", "de", "es", "it", "pt", "nl", "ru")


class Date(NamedTuple):
    """A date in which any field may be unknown."""

    year: int | None
    month: int | None
    day: int | None

    def agrees_with(self, other: "Date") -> bool:
        """Return whether the two dates are equal in every field that both have."""
        return all(None in pair or pair[0] == pair[1] for pair in zip(self, other, strict=True))


class _DateMention(NamedTuple):
    date: Date
    start: int
    end: int


def month_of(word: Word) -> int | None:
    """Return the number of the month that a word names, in English or a few other languages."""
    is_planet = word.text == "mars" and word.kind is Kind.CAPITAL
    return None if is_planet else _months().get(word.key)


@cache
def _months() -> dict[str, int]:
    from babel.dates import get_month_names

    tables = [get_month_names("wide", locale=language) for language in ("en", *_LANGUAGES)]
    tables += [get_month_names("abbreviated", locale=english) for english in ("en", "en_GB")]
    return {key_of(name): number for table in tables for number, name in table.items()}


def read_date(reference: Sequence[Word]) -> Date | None:
    """Return the reference as a date, if it is nothing but a date and includes a month."""
    if len(reference) > _LONGEST_DATE:
        return None
    mention = next(_find_dates(reference), None)
    if mention is None or mention.date.month is None:
        return None
    rest = [*reference[: mention.start], *reference[mention.end :]]
    is_all = all(
        (word.kind is Kind.MINOR or word.key in _INSIDE_DATES) and word.key not in ANTONYMS
        for word in rest
    )
    return mention.date if is_all else None


def states_date(response: Response, date: Date) -> bool:
    """Return whether the response gives the date.

    A less precise date counts, unless the question asks for the day or the response gets it wrong.
    """
    said = {
        mention.date
        for mention in _find_dates(response.words)
        if response.asserts(mention.start, mention.end)
    }
    if any(other.agrees_with(date) and _is_as_precise(other, date) for other in said):
        return True
    if date.year is None or _asks_for_day(response) or str(date.year) in response.asked:
        return False
    same_year = [other for other in said if other.year == date.year]
    return bool(same_year) and all(other.agrees_with(date) for other in same_year)


def _is_as_precise(said: Date, date: Date) -> bool:
    return all(ours is not None or theirs is None for ours, theirs in zip(said, date, strict=True))


def _asks_for_day(response: Response) -> bool:
    return any(
        first in {"what", "which", "exact"} and second in {"date", "day", "month"}
        for first, second in pairwise(response.question_keys)
    )


def _find_dates(words: Sequence[Word]) -> Iterator[_DateMention]:
    kept = [index for index, word in enumerate(words) if word.key not in _INSIDE_DATES]
    shapes = "".join(_shape(words[index]) for index in kept)
    at = 0
    while at < len(kept):
        layout, orders = next((row for row in _LAYOUTS if shapes.startswith(row[0], at)), ("", ()))
        span = kept[at : at + len(layout)]
        for order in orders:
            values = (month_of(words[index]) or int(words[index].key) for index in span)
            fields = dict(zip(order, values, strict=True))
            if fields.get("m", 1) <= 12:
                date = Date(fields.get("y"), fields.get("m"), fields.get("d"))
                yield _DateMention(date, span[0], span[-1] + 1)
        at += len(layout) or 1


def _shape(word: Word) -> str:
    """Return the letter that stands for the word in a layout, or a space if there is none."""
    if month_of(word):
        return "M"
    if not (word.kind is Kind.NUMBER and word.key.isdecimal() and len(word.key) <= 4):
        return " "
    return "n" if 1 <= int(word.key) <= 31 else "y"
