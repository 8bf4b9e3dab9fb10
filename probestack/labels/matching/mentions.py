"""Find where a response mentions a phrase or a name.

A phrase is found word for word, except where the same letters mean something else. A name is also
found in a shorter or a longer form, but another name that resembles it is not.
"""

from collections.abc import Sequence
from typing import NamedTuple

from probestack.labels.matching.numerals import ROMAN
from probestack.labels.matching.response import Response
from probestack.labels.matching.vocabulary import (
    KINDS,
    NAME_PARTICLES,
    NAME_SUFFIXES,
    OPTIONAL_KINDS,
    PERSON_CUES,
    QUALIFIERS,
    TITLES,
)
from probestack.labels.matching.words import Gap, Kind, Word

_ORDINALS_IN_EVERYDAY_USE = {"first": ("1", "one"), "second": ("2", "two")}
_MOST_GIVEN_NAMES = 4


class _Person(NamedTuple):
    title: str | None
    given: list[str]
    surname: str
    suffix: str | None


def find_phrase(
    response: Response, phrase: Sequence[Word], *, any_era: bool = False
) -> list[tuple[int, int]]:
    """Return each (start, end) at which the response asserts the phrase."""
    return [
        (start, end)
        for start, end in response.find(phrase)
        if response.asserts(start, end)
        and (_fills_clause(response, start, end) or _means_the_same(response, start, end, phrase))
        and (any_era or not changes_era(response, end, phrase))
    ]


def changes_era(response: Response, end: int, reference: Sequence[Word]) -> bool:
    """Detect a year or century that only the response puts before Christ."""
    after = end + (response.at(end).key == "century")
    return (
        response.after(after - 1).key == "bc"
        and "bc" not in response.asked
        and all(word.key != "bc" for word in reference)
        and any(word.kind is Kind.NUMBER for word in reference)
    )


def _fills_clause(response: Response, start: int, end: int) -> bool:
    """Return whether the span has punctuation, or an end of the text, on both sides."""
    return Gap.SPACE not in (response.at(start).gap, response.at(end).gap)


def _means_the_same(response: Response, start: int, end: int, phrase: Sequence[Word]) -> bool:
    """Return whether the span that spells the phrase also has the phrase's meaning."""
    said = response.words[start:end]
    if all(word.kind is Kind.MINOR for word in said) or _is_qualified(response, start):
        return False
    if len(phrase) > 1:
        return True
    if len(said) > 1:
        # "I ran" is not Iran.
        return all(word.kind is not Kind.MINOR for word in said)
    return not (
        _starts_another_name(response, start, phrase[0])
        or _is_not_a_count(response, start, phrase[0])
    )


def _is_qualified(response: Response, start: int) -> bool:
    """Detect a word that the one before it changes, as in "West Virginia" and "non-fiction"."""
    previous = response.before(start)
    return previous.key == "non" or (
        previous.key in QUALIFIERS
        and previous.key not in response.asked
        and response.could_be_name(previous)
        and response.could_be_name(response.at(start))
    )


def _starts_another_name(response: Response, index: int, expected: Word) -> bool:
    """Detect the start of another name: "C" in "John C. Reilly", or "Adams" in "Adam Smith"."""
    said = response.at(index)
    if said.kind is not Kind.CAPITAL or response.after(index).kind is not Kind.CAPITAL:
        return False
    is_initial = len(said.text) == 1 and index > 0
    return is_initial or (expected.text == said.text + "s")


def _is_not_a_count(response: Response, index: int, expected: Word) -> bool:
    """Detect uses such as "one of them", "no one" and "first shown", which do not state a
    number."""
    text = response.at(index).text
    if text == "one":
        return response.after(index).key == "of" or response.before(index).key == "no"
    return expected.text in _ORDINALS_IN_EVERYDAY_USE.get(text, ())


def find_name(response: Response, name: Sequence[Word]) -> list[int]:
    """Return the positions at which the response names the same person or thing."""
    spans = [*find_phrase(response, name), *_find_without_kind(response, name)]
    title, bare = _split_title(name)
    if bare[-1].kind is not Kind.CAPITAL or bare[-1].key in ROMAN:
        # Only a title can be left out of a name such as "Henry VIII" or "Apollo 11".
        spans += find_phrase(response, bare) if title and len(bare) > 1 else []
    elif bare[-1].key not in KINDS or response.asks_for_person:
        spans += _find_person(response, _read_person(title, bare))
    return [start for start, _ in spans]


def _find_without_kind(response: Response, name: Sequence[Word]) -> list[tuple[int, int]]:
    """Find a name without its generic word, such as "the Nile" for "River Nile".

    Another generic word must not replace it: "Lake Kenya" is not "Mount Kenya".
    """
    optional = OPTIONAL_KINDS | (KINDS & response.asked) | ({"city"} if len(name) > 2 else set())
    core = [word for word in name if word.key not in optional]
    if len(core) == len(name) or all(word.key in response.asked for word in core):
        return []
    own = {word.key for word in name}
    return [
        (start, end)
        for start, end in find_phrase(response, core)
        if not any(
            word.kind is Kind.CAPITAL and word.key in KINDS and word.key not in own
            for word in (response.before(start), response.after(end - 1))
        )
    ]


def _split_title(name: Sequence[Word]) -> tuple[str | None, Sequence[Word]]:
    for index in reversed(range(len(name) - 1)):
        if name[index].key in TITLES and name[index + 1].key not in NAME_SUFFIXES:
            return name[index].key, name[index + 1 :]
    return None, name


def _read_person(title: str | None, name: Sequence[Word]) -> _Person:
    keys = [word.key for word in name]
    suffix = keys.pop() if len(keys) > 2 and keys[-1] in NAME_SUFFIXES else None
    given = [key for key in keys[:-1] if key not in NAME_PARTICLES]
    return _Person(title, given, keys[-1], suffix)


def _find_person(response: Response, person: _Person) -> list[tuple[int, int]]:
    return [
        (index, index + 1)
        for index in response.positions.get(person.surname, ())
        if response.could_be_name(response.at(index))
        and response.asserts(index, index + 1)
        and _is_same_person(response, index, person)
    ]


def _is_same_person(response: Response, surname_at: int, person: _Person) -> bool:
    following = response.at(surname_at + 1).key
    if person.suffix and following in NAME_SUFFIXES and following != person.suffix:
        return False
    said = _given_names_before(response, surname_at)
    if not said:
        return _surname_suffices(response, surname_at, person)
    if not person.given:
        return False
    goes_by_middle_name = said == person.given[-len(said) :] and len(said[0]) > 1
    if goes_by_middle_name and response.asks_for_person and person.given[0] not in QUALIFIERS:
        return True
    return any(_same_given_names(said[start:], person.given) for start in range(len(said)))


def _surname_suffices(response: Response, surname_at: int, person: _Person) -> bool:
    """Return whether the surname identifies the person, although no given name precedes it."""
    if person.surname in response.asked or response.after(surname_at).kind is Kind.CAPITAL:
        return False
    if not person.given:
        # Only the title tells King John from Pope John.
        title = response.before(surname_at).key
        return response.asks_for_person and (title not in TITLES or title == person.title)
    if response.asked.issuperset(person.given):
        return True
    return response.asks_for_person and QUALIFIERS.isdisjoint(person.given)


def _given_names_before(response: Response, surname_at: int) -> list[str]:
    keys: list[str] = []
    for index in range(surname_at, surname_at - _MOST_GIVEN_NAMES, -1):
        word = response.before(index)
        if word.key in NAME_PARTICLES:
            continue
        if word.key in PERSON_CUES or not response.could_be_name(word):
            break
        keys.insert(0, word.key)
    return keys


def _same_given_names(said: list[str], given: list[str]) -> bool:
    """Compare given names. Either side may omit the middle names, but they must not differ."""
    if said == ["".join(name[0] for name in given)]:
        return True
    if len(said) != len(given) and min(len(said), len(given)) > 1:
        return False
    return all(_is_short_for(*sorted(pair, key=len)) for pair in zip(said, given, strict=False))


def _is_short_for(short: str, full: str) -> bool:
    """Return whether one name abbreviates the other.

    A single further letter makes a different name, as in Eric and Erica.
    """
    return short == full or (full.startswith(short) and len(full) - len(short) > 1)
