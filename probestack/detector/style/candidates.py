"""List the texts that may stand for a response: the model's own answer, or the response's core."""

import re
from typing import NamedTuple

from probestack.detector.style.commitment import commits_to
from probestack.detector.style.wording import Wording, WordRun
from probestack.labels.matching.vocabulary import FUNCTION_WORDS, NAME_PARTICLES, key_of
from probestack.labels.matching.words import Kind, split_words

Candidates = dict[str, float]
"""Texts of which the likeliest is read, each with what is added to its log-probability."""

_PLAUSIBLE = -8.0
"""Words beside the model's own answer are another answer if their log-probability, less that of
its own, is above this. "Carbon dioxide" then displaces "methane", and "honestly" does not."""

_LONGEST_ACRONYM = 5
_SENTENCE_END = re.compile(r"[.!?](?= |$)|$")
_LETTERS = re.compile(r"(?<![\w'’])[^\W\d_]+")
_ROMAN_NUMERAL = re.compile(r"x{0,3}(?:i[xv]|v?i{0,3})")
_WHOLE_NUMBER = re.compile(r"[a-zA-Z -]+|[\d,]+")


class ParsedResponse(NamedTuple):
    """A response with its words and its core."""

    wording: Wording
    core: WordRun

    @property
    def core_text(self) -> str:
        return self.wording.text_of(self.wording.without_article(self.core))


def candidates(given: ParsedResponse, own: ParsedResponse) -> Candidates:
    """Return the ways to write a given response in the style of the model's own answer."""
    wording, core, own_answer = given.wording, given.core, own.wording.response
    if not wording.words:
        return {wording.response: 0}
    phrases = {ParsedResponse(own.wording, own.wording.whole).core_text, own.core_text}
    mentions = [
        run for text in phrases for run in wording.mentions(text) if commits_to(wording, run)
    ]
    telling = wording.new_content(core) or wording.content(core)
    others = min((telling - run.indices() for run in mentions), key=len, default=None)
    if others is not None and not others:
        return {own_answer: 0}
    if not commits_to(wording, core):
        # A denial or a hedge has no one answer, and must not pass for the answer that it names.
        return {wording.response: 0}
    if (number := _as_number(given.core_text)) and number == _as_number(own.core_text):
        return {own_answer: 0}
    restated: Candidates = dict.fromkeys(_in_frame(given.core_text, own), 0)
    if others and not any(map(wording.is_name_or_number, others)):
        return restated | {own_answer: _PLAUSIBLE}
    return restated


def _as_number(text: str) -> str | None:
    """Return the digits of a text that is one whole number, whether it is in digits or words."""
    words = split_words(text) if _WHOLE_NUMBER.fullmatch(text) else []
    return words[0].key if len(words) == 1 and words[0].kind is Kind.NUMBER else None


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
