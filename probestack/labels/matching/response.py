"""Index the words of a response, and tell which of them assert something."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile

from probestack.labels.matching.vocabulary import ARTICLES, NEGATIONS, PERSON_CUES, keys_of, stem_of
from probestack.labels.matching.words import Gap, Kind, Word, split_words

_ECHO_LENGTH = 3
_EMPTY_WORD = Word("", "", Kind.MINOR, Gap.STOP)
_ENGLISH = keys_of("the is are of what which who whom whose when where why how name did does")
_REJECTED = re.compile(
    r" (?:is|was|would be) (?:wrong|incorrect|a trap|not (?:correct|right|the answer)\b)"
)
_DENIAL = re.compile(r" (?:is|was|are|were)(?: not|n't)\b")
_LONGEST_DENIAL = 12
_NOBODY = frozenset({"none", "no", "nobody", "nothing", "one"})
_SKIPPED_BY_NEGATION = ARTICLES | {"in", "on", "at", "by", "from", "be"}


class Response:
    """A response to a question, split into words and indexed for look-up."""

    def __init__(self, text: str, question: str) -> None:
        self.text = text
        self.words = split_words(text)
        self._question = question

    @cached_property
    def question_keys(self) -> list[str]:
        return [word.key for word in split_words(self._question)]

    @cached_property
    def asked(self) -> frozenset[str]:
        """The keys of the words that the question already contains."""
        return frozenset(self.question_keys)

    @cached_property
    def asks_for_person(self) -> bool:
        return not self.asked.isdisjoint(PERSON_CUES)

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        """The indices of the response's words, by key."""
        return _index(word.key for word in self.words)

    @cached_property
    def stem_positions(self) -> dict[str, list[int]]:
        """The indices of the response's words, by stem."""
        return _index(stem_of(word.key) for word in self.words)

    @cached_property
    def numbers(self) -> list[int]:
        """The indices of the response's numbers."""
        return [index for index, word in enumerate(self.words) if word.kind is Kind.NUMBER]

    @cached_property
    def is_asked_in_english(self) -> bool:
        return not self.asked or not self.asked.isdisjoint(_ENGLISH)

    def find(self, phrase: Sequence[Word]) -> Iterator[tuple[int, int]]:
        """Yield each (start, end) at which whole words spell the phrase, with any spacing."""
        text, word_at = self._spelling
        needle = "".join(map(_spell, phrase))
        offset = text.find(needle)
        while offset >= 0:
            if offset in word_at and offset + len(needle) in word_at:
                yield word_at[offset], word_at[offset + len(needle)]
            offset = text.find(needle, offset + 1)

    def at(self, index: int) -> Word:
        """Return the word at an index, or an empty word if the index is out of range."""
        return self.words[index] if 0 <= index < len(self.words) else _EMPTY_WORD

    def before(self, index: int) -> Word:
        """Return the previous word, or an empty word if punctuation separates the two."""
        return self.at(index - 1) if self.at(index).gap is Gap.SPACE else _EMPTY_WORD

    def after(self, index: int) -> Word:
        """Return the next word, or an empty word if punctuation separates the two."""
        following = self.at(index + 1)
        return following if following.gap is Gap.SPACE else _EMPTY_WORD

    def could_be_name(self, word: Word) -> bool:
        """Return whether the word has a capital, or the response uses no capitals at all."""
        return word.kind is Kind.CAPITAL or (word.kind is Kind.PLAIN and self._is_lower_case)

    def asserts(self, start: int, end: int) -> bool:
        """Return whether the span is neither negated nor merely copied from the question."""
        is_rejected = _REJECTED.match(self.at(end - 1).following) or self._is_denied(end)
        return self.affirms(start) and not (is_rejected or self._is_echo(start, end))

    def affirms(self, start: int) -> bool:
        """Return whether no negation stands just in front of the word."""
        return not self._is_negated(start)

    @cached_property
    def _spelling(self) -> tuple[str, dict[int, int]]:
        """All the keys joined together, and the index of the word that starts at each offset."""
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
    def _copied_ngrams(self) -> dict[int, list[tuple[int, int]]]:
        """For each word, the spans of the n-grams around it that also occur in the question."""
        asked = set(_ngrams([key for key in self.question_keys if key not in ARTICLES]))
        kept = [index for index, word in enumerate(self.words) if word.key not in ARTICLES]
        around: dict[int, list[tuple[int, int]]] = {}
        for at, ngram in enumerate(_ngrams([self.words[index].key for index in kept])):
            if ngram in asked:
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
            for first, last in self._copied_ngrams.get(index, ())
        )

    def _is_denied(self, end: int) -> bool:
        """Detect "Sydney is not the capital", where the question asks for the capital."""
        if not (denial := _DENIAL.match(self.at(end - 1).following)):
            return False
        clause = [self.after(end - 1 + offset) for offset in range(_LONGEST_DENIAL)]
        predicate = takewhile(lambda word: word.key, clause[len(denial[0].split()) :])
        is_asked = all(word.kind is Kind.MINOR or word.key in self.asked for word in predicate)
        return is_asked and self.asked.isdisjoint(NEGATIONS)

    def _is_negated(self, start: int) -> bool:
        for index in range(start, start - 3, -1):
            previous = self.before(index)
            if previous.key == "than":
                if self.before(index - 1).key == "other" and self.at(index - 3).key in _NOBODY:
                    return False  # "None other than Lima"
                # "More than 200" still gives a figure; "larger than Mars" picks the other planet.
                return self.at(start).kind is not Kind.NUMBER
            if previous.key == "of" and self.before(index - 1).key == "instead":
                return True
            if previous.key not in _SKIPPED_BY_NEGATION:
                return previous.key in NEGATIONS
        return False


def _spell(word: Word) -> str:
    """Spell a word so that, when joined, "Spider-Man" is "Spiderman" and "B-52" is "B52".

    A space follows a digit, so that "1 2" is not "12".
    """
    return word.key + " " if word.key[-1:].isdigit() else word.key


def _index(keys: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        positions.setdefault(key, []).append(index)
    return positions


def _ngrams(keys: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(keys[offset:] for offset in range(_ECHO_LENGTH)), strict=False)
