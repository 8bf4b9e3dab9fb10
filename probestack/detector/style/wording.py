"""Split a response into words, and tell which runs of them could be the answer that it states.

The word classes are those of the labeller `match`, and are English.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import regex

from probestack.final_answer import final_answer
from probestack.labels.matching.numerals import NUMBER_WORDS
from probestack.labels.matching.vocabulary import (
    ARTICLES,
    FUNCTION_WORDS,
    QUALIFIERS,
    key_of,
    keys_of,
)

_OMITTED = "..."
_LONGEST_CORE = 12
_LONGEST_BARE_ANSWER = 3

_WORD = regex.compile(
    r"""
    (?:(?<![\w.-])[-−+\#.\p{Sc}]{1,2}(?=\d))?                        # -40, $5
    [\p{L}\p{M}\p{N}]++
    (?:(?:[-'’&/^.]|(?<=\d)[,:–](?=\d))[\p{L}\p{M}\p{N}]++)*+        # Spider-Man, 3,000
    [+\#%°♯♭]*+                                                      # C++, 5%
    """,
    regex.VERBOSE,
)
_MARKUP = regex.compile(
    r"</?[a-zA-Z]\w{0,9}>|\\[a-z]{1,9}(?=\{)|\]\([^()\s]{0,200}\)"
    r"|[`{}]|(?<!\w)[*_~]++|[*_~]++(?!\w)|^\d[.)] (?=\D)"
)
_LINE_BREAK = regex.compile(r"(?<=[\w)\"])[^\S\n]*+\n")
_SENTENCE_BREAK = regex.compile(r"[.!?:\"“]")
_CORE_BREAK = regex.compile(r"[.!?:;()\[\]\"“”—]")

# These three have everyday uses, as in "this one" and "at first".
_NUMBER_WORDS = NUMBER_WORDS - {"one", "first", "second"}
MINOR_WORDS = FUNCTION_WORDS | keys_of("i'm i'd i'll must something answer reply response question")
"""The keys of the words that are never an answer's content."""


class WordRun(NamedTuple):
    """Consecutive words of a response, with the end excluded."""

    start: int
    end: int

    def indices(self) -> set[int]:
        return set(range(self.start, self.end))


class Wording:
    """The words of a response's last answer, without markup and any copy of its question."""

    def __init__(self, response: str, question: str) -> None:
        text, asked = _plain(final_answer(response)), _plain(question).rstrip("?.")
        if " " in asked and (start := text.lower().find(asked.lower())) >= 0:
            text = text[:start] + _OMITTED + text[start + len(asked) :].lstrip("?")
        # Capitals show names, unless there is nothing else.
        self.text = text.lower() if text.isupper() and " " in text else text
        self.response, self.question = response, question
        self._found = list(_WORD.finditer(self.text))
        self.words = [found[0] for found in self._found]
        self.keys = [_key(word) for word in self.words]
        self.asked = {_key(word) for word in _WORD.findall(asked)}

    @property
    def whole(self) -> WordRun:
        return WordRun(0, len(self.words))

    def offsets(self, run: WordRun) -> tuple[int, int]:
        return self._found[run.start].start(), self._found[run.end - 1].end()

    def text_of(self, run: WordRun) -> str:
        return self.text[slice(*self.offsets(run))] if run.end > run.start else ""

    def has_same_words(self, other: "Wording") -> bool:
        """Return whether two responses differ only in case, markup and outer punctuation."""
        first, second = (_folded(each.text_of(each.whole)) for each in (self, other))
        return bool(first) and first == second

    def without_article(self, run: WordRun) -> WordRun:
        has_article = run.end - run.start > 1 and self.keys[run.start] in ARTICLES
        return WordRun(run.start + (has_article and self.gap(run.start + 1) == " "), run.end)

    def without_echoes(self) -> str:
        """Return the text with dots in place of what only repeats words of the question."""
        text = self.text
        for run in reversed(self._echoes):
            start, end = self.offsets(run)
            text = text[:start] + _OMITTED + text[end:]
        return text

    def possible_cores(self) -> Iterator[WordRun]:
        """Yield the short runs that hold no echo, and cross no bracket or end of a sentence."""
        if self._is_bare:
            yield self.whole
            return
        echoed = {index for run in self._echoes for index in run.indices()}
        for start in range(len(self.words)):
            for last in range(start, min(start + _LONGEST_CORE, len(self.words))):
                if last in echoed or (last > start and self._ends_core(last)):
                    break
                if self._could_answer(run := WordRun(start, last + 1)):
                    yield run

    def mentions(self, phrase: str) -> Iterator[WordRun]:
        """Yield the runs that spell a phrase in any case, and could be an answer."""
        n_words, wanted = len(_WORD.findall(phrase)), _folded(phrase)
        for start in range(len(self.words) - n_words + 1 if n_words else 0):
            run = WordRun(start, start + n_words)
            is_spelt = _folded(self.text_of(run)) == wanted
            if is_spelt and self._could_answer(run) and not self._is_inside_echo(run):
                yield run

    def content(self, run: WordRun) -> set[int]:
        """Return the indices of a run's words that are not function words."""
        return {index for index in run.indices() if self.keys[index] not in MINOR_WORDS}

    def new_content(self, run: WordRun) -> set[int]:
        """Return the indices of a run's content words that the question does not have."""
        return {index for index in self.content(run) if self.keys[index] not in self.asked}

    def is_name_or_number(self, index: int) -> bool:
        """Return whether a word is a number, or has a capital that its place does not explain."""
        is_name = self.has_capital(index) and not self._starts_sentence(index)
        return is_name or self.is_number(index)

    def is_number(self, index: int) -> bool:
        word = self.words[index]
        return any(map(str.isdigit, word[:3])) or word.lower().split("-")[0] in _NUMBER_WORDS

    def has_capital(self, index: int) -> bool:
        return self.words[index][0].isupper() and self.keys[index] not in MINOR_WORDS

    def gap(self, index: int) -> str:
        """Return the text between a word and the one before."""
        start = self._found[index - 1].end() if index else 0
        return self.text[start : self._found[index].start()]

    def _ends_core(self, index: int) -> bool:
        """Return whether punctuation before a word ends a core. That of "St. Ives" does not."""
        gap, is_short = self.gap(index), len(self.words[index - 1].rpartition(".")[2]) <= 2
        return bool(_CORE_BREAK.search(gap)) and not (gap == ". " and is_short)

    def _could_answer(self, run: WordRun) -> bool:
        """Return whether a run cuts no name, and has content or ends its clause, as "May" can."""
        ends_clause = run.end == len(self.words) or self.gap(run.end) != " "
        return bool(ends_clause or self.content(run)) and not self._cuts_name(run)

    def _cuts_name(self, run: WordRun) -> bool:
        """Detect a part of a name such as "Paris Hilton", "Apollo 11" or "west virginia"."""
        start, end = run
        if start and self.gap(start) == " ":
            # A sentence's first word has a capital anyway, as in "Honestly Paris".
            follows_name = self.has_capital(start - 1) and not self._starts_sentence(start - 1)
            is_qualified = self.keys[start - 1] in QUALIFIERS - self.asked
            if is_qualified or (follows_name and self.has_capital(start)):
                return True
        runs_on = end < len(self.words) and self.gap(end) == " " and self.has_capital(end - 1)
        return runs_on and (self.has_capital(end) or self.words[end].isdigit())

    def _starts_sentence(self, index: int) -> bool:
        return not index or bool(_SENTENCE_BREAK.search(self.gap(index)))

    def _is_inside_echo(self, run: WordRun) -> bool:
        content = self.content(run)
        return bool(content) and any(content < self.content(echo) for echo in self._echoes)

    @property
    def _is_bare(self) -> bool:
        """Whether the response is only a few content words, such as "Beaver Scouts"."""
        is_unbroken = all(self.gap(index) == " " for index in range(1, len(self.words)))
        n_content = len(self.content(self.whole))
        return is_unbroken and 0 < n_content == len(self.words) <= _LONGEST_BARE_ANSWER

    @cached_property
    def _echoes(self) -> list[WordRun]:
        """The runs that repeat the question. One that offers options has its answer in it."""
        if "or" in self.asked or not self.new_content(self.whole):
            return []
        echoes = []
        for is_asked, group in groupby(
            range(len(self.words)), lambda n: self.keys[n] in self.asked
        ):
            indices = list(group)
            run = WordRun(indices[0], indices[-1] + 1)
            if is_asked and self.content(run) and not self._completes_answer(run):
                echoes.append(run)
        return echoes

    def _completes_answer(self, run: WordRun) -> bool:
        """Detect one word of the question that touches a new one, as in "grey wolf"."""
        index, *others = self.content(run)
        touching = [(index - 1, index), (index + 1, index + 1)]
        return not others and any(
            0 <= other < len(self.words)
            and self.gap(later) == " "
            and self.new_content(WordRun(other, other + 1))
            for other, later in touching
        )


def _plain(text: str) -> str:
    """Remove markup, and put the text on one line."""
    return " ".join(_LINE_BREAK.sub(". ", _MARKUP.sub("", text).strip()).split())


def _key(word: str) -> str:
    return key_of(word.replace("’", "'"))


def _folded(text: str) -> str:
    return text.casefold().replace("’", "'")
