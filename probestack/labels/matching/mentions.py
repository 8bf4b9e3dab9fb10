"""Find a phrase word for word, leaving out the places where the same letters say something else."""

from collections.abc import Sequence

from probestack.labels.matching.response import Response
from probestack.labels.matching.vocabulary import QUALIFIERS
from probestack.labels.matching.words import Gap, Kind, Word

_ORDINALS_IN_EVERYDAY_USE = {"first": ("1", "one"), "second": ("2", "two")}


def find_phrase(response: Response, phrase: Sequence[Word]) -> list[tuple[int, int]]:
    """Each (start, end) at which the response asserts the phrase."""
    return [
        (start, end)
        for start, end in response.find(phrase)
        if response.asserts(start, end)
        and (_fills_clause(response, start, end) or _means_the_same(response, start, end, phrase))
    ]


def _fills_clause(response: Response, start: int, end: int) -> bool:
    return Gap.SPACE not in (response.at(start).gap, response.at(end).gap)


def _means_the_same(response: Response, start: int, end: int, phrase: Sequence[Word]) -> bool:
    said = response.words[start:end]
    if all(word.kind is Kind.MINOR for word in said) or _is_qualified(response, start):
        return False
    if len(phrase) > 1:
        return True
    if len(said) > 1:
        # "I ran" is not Iran.
        return all(word.kind is not Kind.MINOR for word in said)
    return not (
        _opens_another_name(response, start, phrase[0])
        or _counts_nothing(response, start, phrase[0])
    )


def _is_qualified(response: Response, start: int) -> bool:
    """As "Virginia" is in "West Virginia", and "fiction" in "non-fiction"."""
    previous = response.before(start)
    return previous.key == "non" or (
        previous.key in QUALIFIERS
        and previous.key not in response.asked
        and response.could_be_name(previous)
        and response.could_be_name(response.at(start))
    )


def _opens_another_name(response: Response, index: int, wanted: Word) -> bool:
    """As "C" does in "John C. Reilly", and the singular of "Adams" in "Adam Smith"."""
    said = response.at(index)
    if said.kind is not Kind.CAPITAL or response.after(index).kind is not Kind.CAPITAL:
        return False
    is_initial = len(said.text) == 1 and index > 0
    return is_initial or (wanted.text == said.text + "s")


def _counts_nothing(response: Response, index: int, wanted: Word) -> bool:
    """As in "one of them", "no one" and "first shown", where the reference is the number 1."""
    text = response.at(index).text
    if text == "one":
        return response.after(index).key == "of" or response.before(index).key == "no"
    return wanted.text in _ORDINALS_IN_EVERYDAY_USE.get(text, ())
