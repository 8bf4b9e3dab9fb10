"""Recognise a name in a shorter or a longer form, but not another name that resembles it."""

from collections.abc import Sequence
from typing import NamedTuple

from probestack.labels.matching.mentions import find_phrase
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
from probestack.labels.matching.words import Kind, Word

_MOST_GIVEN_NAMES = 4


class _Person(NamedTuple):
    title: str | None
    given: list[str]
    surname: str
    suffix: str | None


def find_name(response: Response, name: Sequence[Word]) -> list[int]:
    """The positions at which the response names the same person or thing."""
    spans = [*find_phrase(response, name), *_find_without_kind(response, name)]
    title, bare = _split_title(name)
    if bare[-1].kind is not Kind.CAPITAL or bare[-1].key in ROMAN:
        # Nothing can be left out of "Henry VIII" or "Apollo 11" but a title.
        spans += find_phrase(response, bare) if title and len(bare) > 1 else []
    elif bare[-1].key not in KINDS or response.asks_for_person:
        spans += _find_person(response, _read_person(title, bare))
    return [start for start, _ in spans]


def _find_without_kind(response: Response, name: Sequence[Word]) -> list[tuple[int, int]]:
    """As "the Nile" is for "River Nile", and "Lake Kenya" is not for "Mount Kenya"."""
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
    """Either may lack the middle names; where both have them, they must agree."""
    if said == ["".join(name[0] for name in given)]:
        return True
    if len(said) != len(given) and min(len(said), len(given)) > 1:
        return False
    return all(_is_short_for(*sorted(pair, key=len)) for pair in zip(said, given, strict=False))


def _is_short_for(short: str, full: str) -> bool:
    """One more letter makes another name: Eric and Erica."""
    return short == full or (full.startswith(short) and len(full) - len(short) > 1)
