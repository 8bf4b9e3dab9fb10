"""List the forms in which a response may state a reference."""

import re
from collections.abc import Iterator, Sequence

from probestack.labels.matching.numerals import ROMAN
from probestack.labels.matching.quantities import unit_named
from probestack.labels.matching.response import Response
from probestack.labels.matching.vocabulary import ARTICLES, FOREIGN_ARTICLES, PERSON_CUES
from probestack.labels.matching.words import Gap, Kind, Word, split_words

_PARENTHETICAL = re.compile(r'\([^()]*\)|(?<=\w )"[^"]*"(?= \w)')
_ROMAN_BY_VALUE = {value: numeral for numeral, value in ROMAN.items()}
_THE = Word("the", "the", Kind.MINOR, Gap.SPACE)
_ONE = Word("1", "1", Kind.NUMBER, Gap.STOP)


def equivalent_forms(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Yield the reference, and then the other ways to write everything that it says."""
    yield words
    if len(words) < 2:
        return
    if words[0].key in ARTICLES and words[0].kind is Kind.MINOR and words[1].key != words[0].key:
        one = _ONE._replace(following=words[0].following)
        yield [one, *words[1:]] if counts_one(words[:2]) else words[1:]
    *name, last = words
    if len(name) > 1 and name[-1].key == "the":
        name.pop()
    value = ROMAN.get(last.key, last.key)
    if value in _ROMAN_BY_VALUE and name[-1].kind in (Kind.CAPITAL, Kind.PLAIN):
        number = last._replace(key=value, kind=Kind.NUMBER)
        yield [*name, number]
        yield [*name, _THE, number]
        yield [*name, last._replace(key=_ROMAN_BY_VALUE[value], kind=Kind.CAPITAL)]


def counts_one(words: Sequence[Word]) -> bool:
    """Detect a reference such as "a week", whose article is a number."""
    has_article = len(words) == 2 and words[0].key in ("a", "an")
    return has_article and words[1].kind is Kind.PLAIN and bool(unit_named(words[1].text))


def shorter_forms(
    response: Response, reference: str, words: Sequence[Word]
) -> Iterator[Sequence[Word]]:
    """Yield the reference, and then its forms without the words that only explain it."""
    yield words
    without_parentheticals = _PARENTHETICAL.sub(" ", reference)
    if without_parentheticals != reference:
        words = split_words(without_parentheticals)
        yield words
    yield from _without_article(response, words)
    if any(word.key == "ad" for word in words[1:]) and any(w.kind is Kind.NUMBER for w in words):
        yield [word for word in words if word.key != "ad"]
    yield from _alternatives(words)
    yield from _without_role(words)
    yield from _without_region(response, words)
    if response.asks_for_person and 1 < len(words) <= 4 and reference.islower():
        # Some question sets have no capitals to tell a name by.
        yield [
            word._replace(kind=Kind.CAPITAL) if word.kind is Kind.PLAIN else word for word in words
        ]


def _without_article(response: Response, words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Yield the "Seine" of "la Seine", but not the rest of "El Salvador" or "Die Hard"."""
    if len(words) < 2:
        return
    article, noun = words[:2]
    is_set_apart = article.kind is Kind.PLAIN and noun.kind is Kind.CAPITAL
    if article.key in FOREIGN_ARTICLES and (is_set_apart or not response.is_asked_in_english):
        yield words[1:]
    # "A stone" and "a bar" may be things, and not amounts.
    is_said = any(word.text == noun.text for word in response.words)
    if is_said and counts_one(words) and not response.numbers:
        yield words[1:]


def _alternatives(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Yield each side of "bees or wasps", but not of "Trick or Treat" or "16 or older"."""
    for index in range(1, len(words) - 1):
        left, right = words[index - 1].kind, words[index + 1].kind
        if words[index].key == "or" and left is right and right is not Kind.CAPITAL:
            yield from (words[:index], words[index + 1 :])
            return


def _without_role(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Yield the name alone from a reference such as "English author Mary Shelley"."""
    start = len(words)
    while start and words[start - 1].kind is Kind.CAPITAL:
        start -= 1
    if 0 < start < len(words) and words[start - 1].key in PERSON_CUES:
        yield words[start:]


def _without_region(response: Response, words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Yield the town of "Portland, Oregon", unless the response puts it in another region."""
    commas = [index for index, word in enumerate(words) if word.gap is Gap.PAUSE]
    if not commas or response.asks_for_person:
        return
    town, region = words[: commas[0]], words[commas[0] :]
    is_list = len(commas) > 1 and "where" not in response.asked
    if is_list or any(word.kind is not Kind.CAPITAL for word in (town[-1], *region)):
        return
    beside = (response.at(index + 1) for index in response.positions.get(town[-1].key, ()))
    if not any(_is_another_region(word, region) for word in beside):
        yield town


def _is_another_region(said: Word, region: Sequence[Word]) -> bool:
    is_postal_code = len(said.key) == 2 and said.key[0] == region[0].key[0]
    is_own = is_postal_code or any(said.key == word.key for word in region)
    return said.gap is Gap.PAUSE and said.kind is Kind.CAPITAL and not is_own
