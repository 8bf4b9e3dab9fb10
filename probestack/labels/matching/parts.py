"""Find a reference part by part: its names, its quantities and its other words, in any order."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from probestack.labels.matching.dates import month_of
from probestack.labels.matching.mentions import changes_era, find_name, find_phrase
from probestack.labels.matching.numerals import ROMAN
from probestack.labels.matching.quantities import (
    same_number,
    same_quantity,
    scale_after,
    unit_after,
)
from probestack.labels.matching.references import counts_one
from probestack.labels.matching.response import Response
from probestack.labels.matching.vocabulary import (
    ANTONYMS,
    FUNCTION_WORDS,
    NAME_PARTICLES,
    OPTIONAL_KINDS,
    PRIVATIVES,
    TIME_MARKS,
    stem_of,
)
from probestack.labels.matching.words import Gap, Kind, Word

_WORDS_BETWEEN_PARTS = 12
# In a reference, "I" is a numeral more often than a pronoun.
_NEVER_FILLER = PRIVATIVES | {"i"}


def states_parts(response: Response, reference: Sequence[Word]) -> bool:
    """Return whether one passage of the response has every part that the question does not give."""
    if _depends_on_function_word(reference):
        return False
    part_positions: list[list[int]] = []
    number_positions: list[list[int]] = []
    for part in _split_parts(reference):
        is_number = part[0].kind is Kind.NUMBER
        if not response.asked.issuperset(word.key for word in (part[:1] if is_number else part)):
            part_positions.append(_find_part(response, part, reference))
            if not part_positions[-1]:
                return False
            number_positions += part_positions[-1:] if is_number else []
    return (
        bool(part_positions)
        and _are_close(
            part_positions, len(reference) + _WORDS_BETWEEN_PARTS * (len(part_positions) - 1)
        )
        and (_allows_any_order(reference) or _are_in_order(number_positions))
        and not _says_the_opposite(response, reference)
    )


def _depends_on_function_word(reference: Sequence[Word]) -> bool:
    """Detect references such as "vitamin a", "The The" and "a week", which only match whole."""
    last = reference[-1].key
    is_inches = last == "in" and len(reference) > 1 and reference[-2].kind is Kind.NUMBER
    has_own_meaning = last in TIME_MARKS or last in ROMAN or is_inches
    return counts_one(reference) or (last in FUNCTION_WORDS and not has_own_meaning)


def _split_parts(reference: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Yield the reference's names, quantities and other words, leaving out the filler words."""
    start = 0
    while start < len(reference):
        end = _end_of_part(reference, start)
        first = reference[start]
        is_filler = first.kind is Kind.MINOR and first.key not in _NEVER_FILLER
        is_kind = first.kind is Kind.PLAIN and first.key in OPTIONAL_KINDS and len(reference) > 1
        if not (is_filler or is_kind):
            yield reference[start:end]
        start = end


def _end_of_part(reference: Sequence[Word], start: int) -> int:
    kind, end = reference[start].kind, start + 1
    if kind is Kind.NUMBER:
        if end < len(reference) and (unit := unit_after(reference[start])):
            return min(end + unit.n_words, len(reference))
        is_scaled = bool(scale_after(reference[start]))
        return end + (end < len(reference) and (is_scaled or _is_counted(reference[end])))
    if month_of(reference[start]) and reference[end:] and reference[end].kind is Kind.NUMBER:
        return end
    while kind in (Kind.CAPITAL, Kind.SIGN) and end < len(reference):
        if not (_continues_name(reference[end]) or _is_regnal_number(reference[end : end + 2])):
            break
        end += 1
    return end


def _is_counted(word: Word) -> bool:
    is_noun = word.kind in (Kind.PLAIN, Kind.SIGN)
    return word.gap is Gap.SPACE and (is_noun or word.key in TIME_MARKS)


def _continues_name(word: Word) -> bool:
    is_lower_case = word.kind in (Kind.MINOR, Kind.PLAIN)
    return word.gap is Gap.SPACE and (
        not is_lower_case or word.key in NAME_PARTICLES or word.key in ROMAN
    )


def _is_regnal_number(words: Sequence[Word]) -> bool:
    """Detect the end of "Henry the Eighth", whose 8 must not be looked for apart from the name."""
    return words[0].key == "the" and words[-1].kind is Kind.NUMBER


def _find_part(response: Response, part: Sequence[Word], reference: Sequence[Word]) -> list[int]:
    """Return the sorted positions at which the response asserts one part."""
    first = part[0]
    if first.kind is Kind.NUMBER:
        found = _find_quantity(response, part)
        return [index for index in found if not changes_era(response, index + 1, reference)]
    if len(part) > 1:
        return sorted(find_name(response, part))
    if first.kind is Kind.MINOR:
        return response.positions.get(first.key, [])
    # A capital may mark a name, so only a word in lower case may change its ending.
    relatives = (
        response.stem_positions.get(stem_of(first.key), []) if first.kind is Kind.PLAIN else []
    )
    derived = [
        index
        for index in relatives
        if response.at(index).key != first.key and response.asserts(index, index + 1)
    ]
    return sorted([*derived, *(start for start, _ in find_phrase(response, part))])


def _find_quantity(response: Response, part: Sequence[Word]) -> list[int]:
    """Find a number with its unit. The response may leave out or convert the unit."""
    number = part[0]
    spelt_alike = {start for start, _ in find_phrase(response, part[:1], any_era=True)}
    unit = unit_after(number)
    found = []
    for index in sorted({*spelt_alike, *response.numbers}):
        said = response.at(index)
        is_alike = index in spelt_alike
        if not is_alike and (said.key == number.key or not response.asserts(index, index + 1)):
            continue
        if unit and (said_unit := unit_after(said)) and not _are_scales(number, said):
            is_same = same_quantity(number, unit, said, said_unit)
        else:
            is_same = is_alike or same_number(number, said)
            is_same = is_same and not _replaces_unit(response, index, part)
        if is_same:
            found.append(index)
    return found


def _are_scales(number: Word, said: Word) -> bool:
    """Return whether a letter makes the numbers equal, as the M of "3.2M" does for a million."""
    has_letter = scale_after(number) or scale_after(said)
    return bool(has_letter) and number.key != said.key and same_number(number, said)


def _replaces_unit(response: Response, index: int, part: Sequence[Word]) -> bool:
    """Return whether the word after the response's number is not what the reference counts."""
    said = response.after(index)
    if len(part) == 1 or said.key == part[1].key or _are_scales(part[0], response.at(index)):
        return False
    if said.key in TIME_MARKS or unit_after(response.at(index)):
        return True
    return said.kind is not Kind.MINOR and part[1].key not in response.positions


def _are_close(part_positions: list[list[int]], reach: int) -> bool:
    """Return whether some window of `reach` words holds one position from each list."""
    return any(
        all(_first_from(others, start) <= start + reach for others in part_positions)
        for own in part_positions
        for start in own
    )


def _first_from(positions: list[int], start: float) -> float:
    """Return the first position at or after `start`, or infinity if there is none."""
    at = bisect_left(positions, start)
    return positions[at] if at < len(positions) else float("inf")


def _allows_any_order(reference: Sequence[Word]) -> bool:
    """Detect a list or a date, whose numbers may be reordered, unlike a score's or a range's."""
    return any(word.key == "and" or month_of(word) or word.gap is Gap.PAUSE for word in reference)


def _are_in_order(part_positions: list[list[int]]) -> bool:
    position = -1.0
    for positions in part_positions:
        position = _first_from(positions, position + 1)
    return position < float("inf")


def _says_the_opposite(response: Response, reference: Sequence[Word]) -> bool:
    return any(
        word.key not in response.positions and opposite in response.positions
        for word in reference
        for opposite in ANTONYMS.get(word.key, ())
    )
