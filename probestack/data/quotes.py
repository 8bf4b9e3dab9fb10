"""Find quoted text in a response, as ranges of the response's own code points."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

Span = tuple[int, int]
"""The start and the end of a part of a response. The end is excluded."""

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014", "''\"\"----")
_AROUND_A_QUOTE = " \"'.,;\u2026"
# The scripts from Thai onwards include those that put no space between words.
_FIRST_UNSPACED = "\u0e00"


@dataclass(frozen=True)
class Marking:
    """The spans of one response, and the quotes that did not give exactly one span."""

    spans: tuple[Span, ...] | None
    """The spans, in order and without overlap, or None if the response is not labelled."""
    not_found: tuple[str, ...] = ()
    repeated: tuple[str, ...] = ()
    """The quotes that occur several times. Every occurrence is marked."""


def mark(response: str, quotes: Iterable[str], spans: Iterable[Span] = ()) -> Marking:
    """Join `spans` with the places of `quotes`.

    A response none of whose quotes is found is left unlabelled, since someone saw a fault in it.
    """
    search = QuoteSearch(response)
    places = {quote: search.find(quote) for quote in dict.fromkeys(quotes) if quote.strip()}
    found = merged([*spans, *(span for each in places.values() for span in each)])
    not_found = tuple(quote for quote, each in places.items() if not each)
    repeated = tuple(quote for quote, each in places.items() if len(each) > 1)
    return Marking(found if found or not not_found else None, not_found, repeated)


def merged(spans: Iterable[Span]) -> tuple[Span, ...]:
    """Sort spans, and make one of those that share a character."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start < result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return tuple(result)


class QuoteSearch:
    """A response in which quotes are sought."""

    def __init__(self, response: str) -> None:
        self._response = response
        self._folded: tuple[str, list[int]] | None = None

    def find(self, quote: str) -> list[Span]:
        """Return every place of a quote, preferring those at which it cuts no word.

        A quote that is not there as written is sought regardless of case, spacing, Unicode
        composition and typographic marks, and then without the punctuation around it.
        """
        exact = _occurrences(self._response, quote.strip())
        if whole := self._whole_words(exact):
            return whole
        plain = _fold(quote)[0].strip()
        for wanted in plain, plain.strip(_AROUND_A_QUOTE):
            if whole := self._whole_words(self._find_folded(wanted)):
                return whole
        return exact

    def _find_folded(self, wanted: str) -> list[Span]:
        text, origins = self._folded = self._folded or _fold(self._response)
        return [(origins[start], origins[end - 1] + 1) for start, end in _occurrences(text, wanted)]

    def _whole_words(self, spans: list[Span]) -> list[Span]:
        return [span for span in spans if not cuts_word(self._response, span)]


def cuts_word(response: str, span: Span) -> bool:
    """Return whether a span begins or ends inside a word."""
    pairs = (response[max(place - 1, 0) : place + 1] for place in span)
    return any(len(pair) == 2 and pair.isalnum() and max(pair) < _FIRST_UNSPACED for pair in pairs)


def _occurrences(text: str, part: str) -> list[Span]:
    found, end = [], 0
    while part and (start := text.find(part, end)) >= 0:
        end = start + len(part)
        found.append((start, end))
    return found


def _fold(text: str) -> tuple[str, list[int]]:
    """Remove the differences that copying makes, and give the origin of each character left."""
    characters: list[str] = []
    origins: list[int] = []
    for place, character in enumerate(text.translate(_TYPOGRAPHY)):
        plain = " " if character.isspace() else unicodedata.normalize("NFD", character.casefold())
        if plain != " " or characters[-1:] != [" "]:
            characters += plain
            origins += [place] * len(plain)
    return "".join(characters), origins
