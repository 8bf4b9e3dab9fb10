"""A response, indexed for look-up, that knows which of its words assert anything."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from probestack.labels.matching.spelling import stem_of
from probestack.labels.matching.vocabulary import ARTICLES, NEGATIONS, PERSON_CUES
from probestack.labels.matching.words import Gap, Kind, Word, split_words

_ECHO_LENGTH = 3
_NOTHING = Word("", "", Kind.MINOR, Gap.STOP)
_SKIPPED_BY_NEGATION = ARTICLES | {"in", "on", "at", "by", "from"}


class Response:
    def __init__(self, text: str, question: str) -> None:
        self.text = text
        self.words = split_words(text)
        self._question = question

    @cached_property
    def question_keys(self) -> list[str]:
        return [word.key for word in split_words(self._question)]

    @cached_property
    def asked(self) -> frozenset[str]:
        """The keys that the question already gave."""
        return frozenset(self.question_keys)

    @cached_property
    def asks_for_person(self) -> bool:
        return not self.asked.isdisjoint(PERSON_CUES)

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        return _index(word.key for word in self.words)

    @cached_property
    def stem_positions(self) -> dict[str, list[int]]:
        return _index(stem_of(word.key) for word in self.words)

    def find(self, phrase: Sequence[Word]) -> Iterator[tuple[int, int]]:
        """Each (start, end) at which whole words spell the phrase, however they are spaced."""
        text, word_at = self._spelling
        needle = "".join(map(_spell, phrase))
        offset = text.find(needle)
        while offset >= 0:
            if offset in word_at and offset + len(needle) in word_at:
                yield word_at[offset], word_at[offset + len(needle)]
            offset = text.find(needle, offset + 1)

    def at(self, index: int) -> Word:
        return self.words[index] if 0 <= index < len(self.words) else _NOTHING

    def before(self, index: int) -> Word:
        """The word in front, or an empty one if punctuation stands between."""
        return self.at(index - 1) if self.at(index).gap is Gap.SPACE else _NOTHING

    def after(self, index: int) -> Word:
        following = self.at(index + 1)
        return following if following.gap is Gap.SPACE else _NOTHING

    def could_be_name(self, word: Word) -> bool:
        return word.kind is Kind.CAPITAL or (word.kind is Kind.PLAIN and self._is_lower_case)

    def asserts(self, start: int, end: int) -> bool:
        """False for words that are denied, or only copied from the question."""
        return not (self._is_negated(start) or self._is_echo(start, end))

    @cached_property
    def _spelling(self) -> tuple[str, dict[int, int]]:
        """All keys run together, and the index of the word that starts at each offset."""
        pieces = [_spell(word) for word in self.words]
        word_at, offset = {}, 0
        for index, piece in enumerate([*pieces, ""]):
            word_at[offset] = index
            offset += len(piece)
        return "".join(pieces), word_at

    @cached_property
    def _is_lower_case(self) -> bool:
        return self.text.islower()

    @cached_property
    def _copied_stretches(self) -> dict[int, list[tuple[int, int]]]:
        """For each word, the stretches around it that the question has too."""
        asked = set(_stretches([key for key in self.question_keys if key not in ARTICLES]))
        kept = [index for index, word in enumerate(self.words) if word.key not in ARTICLES]
        around: dict[int, list[tuple[int, int]]] = {}
        for at, stretch in enumerate(_stretches([self.words[index].key for index in kept])):
            if stretch in asked:
                start, end = kept[at], kept[at + _ECHO_LENGTH - 1] + 1
                for index in range(start, end):
                    around.setdefault(index, []).append((start, end))
        return around

    def _is_echo(self, start: int, end: int) -> bool:
        words = self.words[start:end]
        if any(word.key not in self.asked and word.key not in ARTICLES for word in words):
            return False
        # Naming one of the question's options is an answer; copying what surrounds it is not.
        return any(
            first < start or last > end
            for index in (start, end - 1)
            for first, last in self._copied_stretches.get(index, ())
        )

    def _is_negated(self, start: int) -> bool:
        for index in range(start, start - 3, -1):
            previous = self.before(index)
            if previous.key == "than":
                # "More than 200" still gives a figure; "larger than Mars" picks the other planet.
                return self.at(start).kind is not Kind.NUMBER
            if previous.key not in _SKIPPED_BY_NEGATION:
                return previous.key in NEGATIONS
        return False


def _spell(word: Word) -> str:
    """Run together, "Spider-Man" is "Spiderman" and "B-52" is "B52"; but "1 2" is not "12"."""
    return word.key + " " if word.key[-1:].isdigit() else word.key


def _index(keys: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        positions.setdefault(key, []).append(index)
    return positions


def _stretches(keys: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(keys[offset:] for offset in range(_ECHO_LENGTH)), strict=False)
