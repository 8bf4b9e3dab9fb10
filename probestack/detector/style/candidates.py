"""List the texts that may stand for a response: the model's own answer, or the response's core."""

import re
from typing import NamedTuple

from probestack.detector.style.commitment import commits_to
from probestack.detector.style.rivals import has_rival
from probestack.detector.style.wording import Wording, WordRun
from probestack.labels.base import AnswerToLabel
from probestack.labels.match import judge_match
from probestack.labels.matching.vocabulary import FUNCTION_WORDS, NAME_PARTICLES, key_of

Candidates = dict[str, float]
"""Texts of which the likeliest is read, each with what is added to its log-probability."""

_PLAUSIBLE = -8.0
"""Words beside the model's own answer are another answer if their log-probability, less that of
its own, is above this. "Carbon dioxide" then displaces "methane", and "honestly" does not."""

_LONGEST_ACRONYM = 6
_SENTENCE_END = re.compile(r"[.!?](?= |$)|$")
_SEPARATOR = re.compile(r", | ?/ ?")
_LETTERS = re.compile(r"(?<![\w'’])[^\W\d_]+")
_ROMAN_NUMERAL = re.compile(r"x{0,3}(?:i[xv]|v?i{0,3})")


class ParsedResponse(NamedTuple):
    """A response with its words and its core."""

    wording: Wording
    core: WordRun

    @property
    def core_text(self) -> str:
        return self.wording.text_of(self.wording.without_article(self.core))


def candidates(given: ParsedResponse, own: ParsedResponse) -> Candidates:
    """Return the ways to write a given response in the style of the model's own answer."""
    as_written, own_answer = given.wording.response, own.wording.response
    if not given.wording.words:
        return {as_written: 0}
    further = _words_beyond(given, own)
    if further == set():
        return {own_answer: 0}
    if not _is_sole_answer(*given, own):
        # A denial, a hedge or a list has no one answer, and must not pass for one that it names.
        return {as_written: 0}
    if _mean_the_same(given.core_text, own.core_text, given.wording.question):
        return {own_answer: 0}
    restated: Candidates = dict.fromkeys(_in_frame(given.core_text, own), 0)
    if further and not any(map(given.wording.is_name_or_number, further)):
        return restated | {own_answer: _PLAUSIBLE}
    return restated


def _words_beyond(given: ParsedResponse, own: ParsedResponse) -> set[int] | None:
    """Return a core's words beyond the model's own answer, or None if that is not asserted."""
    wording, core = given
    phrases = {own._replace(core=own.wording.whole).core_text, own.core_text}
    mentions = [run for text in phrases for run in wording.mentions(text)]
    telling = wording.new_content(core) or wording.content(core)
    beyond = (telling - run.indices() for run in mentions if _is_sole_answer(wording, run, own))
    return min(beyond, key=len, default=None)


def _is_sole_answer(wording: Wording, run: WordRun, own: ParsedResponse) -> bool:
    """Return whether a response commits to a run, and adds no answer that the model's own lacks."""
    return commits_to(wording, run) and not has_rival(wording, run, set(own.wording.keys))


def _mean_the_same(first: str, second: str, question: str) -> bool:
    """Return whether `match` takes each answer for the other, as with "8" and "eight"."""
    # It also takes "Paris, Texas" and "Paris/Lyon" for "Paris".
    if second.casefold() in _SEPARATOR.split(first.casefold()) and _SEPARATOR.search(first):
        return False
    return not any(
        judge_match(AnswerToLabel(question, response, (reference,))).hallucinated
        for response, reference in ((first, second), (second, first))
    )


def _in_frame(core: str, own: ParsedResponse) -> list[str]:
    """Put each spelling of a core in the place of the model's own, up to that sentence's end."""
    if own.core == own.wording.whole:
        return spellings(core)
    start, end = own.wording.offsets(own.wording.without_article(own.core))
    text = own.wording.text
    sentence_end = next(_SENTENCE_END.finditer(text, end)).end()
    return [text[:start] + each + text[end:sentence_end] for each in spellings(core)]


def spellings(core: str) -> list[str]:
    """Return a core as it is written, and in each case that it may have lost."""
    lower = core.lower()
    title = _LETTERS.sub(lambda word: _in_a_name(word[0], is_first=not word.start()), lower)
    acronym = [core.upper()] if len(core) <= _LONGEST_ACRONYM else []
    return list(dict.fromkeys([core, lower, lower.capitalize(), title, *acronym]))


def _in_a_name(word: str, is_first: bool) -> str:
    if _ROMAN_NUMERAL.fullmatch(word):
        return word.upper()
    is_minor = key_of(word) in FUNCTION_WORDS | NAME_PARTICLES
    return word if is_minor and not is_first else word.capitalize()
