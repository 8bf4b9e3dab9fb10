"""Split text in any script into words that can be compared."""

import re
from enum import Enum
from typing import NamedTuple

import regex

from probestack.labels.matching import numerals
from probestack.labels.matching.notation import normalise_notation
from probestack.labels.matching.vocabulary import ABBREVIATIONS, FUNCTION_WORDS, TITLES, key_of


class Gap(Enum):
    """What separates a word from the one before."""

    SPACE = "a space, a hyphen or nothing"
    PAUSE = "punctuation inside a sentence"
    STOP = "the start of a sentence"


class Kind(Enum):
    """The class of a word, which decides how loosely it may be matched."""

    MINOR = "a function word in its everyday use: the 'a' of 'a dog', not of 'vitamin A'"
    PLAIN = "any other word in lower case"
    CAPITAL = "a word with a capital, or in a script that has no case"
    SIGN = "an emoji, or one character of a script that has no spaces"
    NUMBER = "a number, however it was written"


class Word(NamedTuple):
    """One word or number of a text."""

    key: str
    """The normalised spelling by which words are compared."""
    text: str
    """The word as it was written, but in lower case."""
    kind: Kind
    gap: Gap
    following: str = ""
    """The text just after it, where a number's unit would be."""


_UNSPACED = r"\p{Han}\p{Hiragana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{_UNSPACED}\p{{Katakana}}ー]]"
_SIGN_OR_POINT = rf"(?<![[\w.)%\-]--[{_UNSPACED}]]|\d\ )-|(?<![\w.])\."
_TOKEN = regex.compile(
    rf"""
    (?P<decade>\d{{1,3}}0'?s\b)
    |(?P<fraction>(?:(?<![\w.)/])-)?(?<!/)\d\d?/(?:10{{2,3}}|\d{{1,3}})(?![/\d])|√\d+)
    |(?P<digits>(?:{_SIGN_OR_POINT})?\d+(?:[.,:]\d+)*)(?:(?i:st|nd|rd|th)\b)?
    |(?P<word>
        \p{{Latin}}(?:\.\p{{Latin}}\b)+\.?                         # U.S.A.
        |(?:[a-zA-Z]{{1,2}}\d+){{1,9}}[a-zA-Z]{{0,2}}(?![a-zA-Z])  # H2O, U2
        |[A-Z]{{3,5}}\d+\b                                         # BBC2
        |[a-zA-Z](?:\+\+?|[\#♯♭])(?![a-zA-Z])                      # C++, F#
        |(?:(?i:ab|[abo])|[CD]|[A-Z][a-z])[+\-](?![\w+\-])            # AB-, Na+
        |(?:[lL]|d|qu|dell|nell|all)'(?=[aeiouhAEIOUHÉéÎî]\p{{L}})  # l'Italie
        |[a-z]{{2,}}+(?=[A-Z][a-z]{{2}})                           # a lost space: byJohn
        |{_LETTER}+(?:'{_LETTER}+)*
        |[\p{{Katakana}}ー]+
        |[%&])
    |(?P<han>[{numerals.HAN_NUMERALS}]{{1,20}})
    |(?P<sign>不是|(?=[{_UNSPACED}\p{{So}}\p{{Sm}}])(?![°|~<>=+])\X)
    """,
    regex.VERBOSE | regex.VERSION1,
)
_NUMBER_READERS = {
    "digits": numerals.read_digits,
    "han": numerals.read_han,
    "decade": lambda text: text.replace("'", ""),
    "fraction": str,
}
_NEVER_AFTER_AN_ARTICLE = re.compile(
    r"[AI] (?:is|isn't|seems|because|since|[-–—(]|(?:and|or) [A-Z])(?!\w\w)"
    r"|A (?:was|would|and|or)\b"
)
_STOPS = frozenset(".!?\n。।؟")
_JOINERS = " \t-'*_$£€°・·"
_LONGEST_NUMBER = 16
_LONGEST_UNIT = 40


def split_words(text: str) -> list[Word]:
    """Split a text into words. A number that is written in several words becomes one word."""
    text = normalise_notation(text)
    words: list[Word] = []
    end = 0
    for token in _TOKEN.finditer(text):
        gap = _gap(text[end : token.start()], words[-1]) if words else Gap.STOP
        words.append(_word(token, gap))
        end = token.end()
    if any(word.text in numerals.NUMBER_WORDS for word in words):
        return _join_number_words(words)
    return words


def _gap(between: str, previous: Word) -> Gap:
    """Classify the text between a word and the previous one."""
    marks = between.strip(_JOINERS)
    if not marks:
        return Gap.PAUSE if " - " in between else Gap.SPACE
    if marks == "." and _is_abbreviation(previous):
        return Gap.SPACE
    return Gap.PAUSE if _STOPS.isdisjoint(marks) else Gap.STOP


def _is_abbreviation(word: Word) -> bool:
    is_initial = len(word.text) == 1 and word.kind is Kind.CAPITAL
    return is_initial or (word.key in TITLES and len(word.text) <= 3)


def _word(token: regex.Match[str], gap: Gap) -> Word:
    group, text = token.lastgroup or "word", token[0]
    following = token.string[token.end() : token.end() + _LONGEST_UNIT]
    if group in _NUMBER_READERS:
        key = _NUMBER_READERS[group](token[group])
        return Word(key, text.lower(), Kind.NUMBER, gap, following)
    key = key_of(text)
    key = ABBREVIATIONS.get(key, key)
    if group == "sign":
        kind = Kind.SIGN
    elif key in FUNCTION_WORDS and not _is_used_as_name(token, gap):
        kind = Kind.MINOR
    else:
        kind = Kind.PLAIN if text[0].islower() or text == "%" else Kind.CAPITAL
    return Word(key, text.lower(), kind, gap, following)


def _is_used_as_name(token: regex.Match[str], gap: Gap) -> bool:
    """Return whether a function word has a capital that grammar does not explain."""
    text = token[0]
    if not text[0].isupper():
        return False
    if len(text) > 1:
        return text.isupper() or gap is not Gap.STOP
    runs_on = token.string.startswith(" ", token.end())
    if runs_on and _NEVER_AFTER_AN_ARTICLE.match(token.string, token.start()):
        return True
    return not runs_on or (text != "I" and gap is not Gap.STOP)


def _join_number_words(words: list[Word]) -> list[Word]:
    joined: list[Word] = []
    index = 0
    while index < len(words):
        word = words[index]
        key, used = _number_at(words, index)
        if used:
            text = " ".join(part.text for part in words[index : index + used])
            word = Word(key, text, Kind.NUMBER, word.gap, words[index + used - 1].following)
        joined.append(word)
        index += used or 1
    return joined


def _number_at(words: list[Word], index: int) -> tuple[str, int]:
    """Return the number that starts at `index`, and how many words it takes (0 for none)."""
    first = words[index]
    is_unit = first.text == "second" and index > 0 and words[index - 1].kind is Kind.NUMBER
    if is_unit or not (first.kind is Kind.NUMBER or first.text in numerals.NUMBER_WORDS):
        return "", 0
    spellings = [first.key if first.kind is Kind.NUMBER else first.text]
    for word in words[index + 1 : index + _LONGEST_NUMBER]:
        if word.gap is not Gap.SPACE:
            break
        spellings.append(word.key if word.kind is Kind.NUMBER else word.text)
    return numerals.read_words(spellings)
