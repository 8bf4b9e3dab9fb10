"""Measure how much of an answer's wording is missing from its source."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import polars as pl
import regex

from probestack.methods.spans.tokens import AnswerTokens

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_WORD = regex.compile(rf"[{UNSPACED}]|\d+|[^\W\d_{UNSPACED}]+")

PHRASE_LENGTHS = 1, 2, 4
"""The numbers of words in the phrases that are looked up."""


def sources_of(answers: pl.DataFrame) -> Iterator[str]:
    """Yield the text that each answer may draw on: its `context`, and then its `question`."""
    return map("\n".join, answers.select(pl.col("context", "question").fill_null("")).iter_rows())


def new_phrases(answers: pl.DataFrame, tokens: AnswerTokens) -> np.ndarray:
    """Mark the tokens of words that are in no phrase that the answer shares with its source.

    The result is boolean, of shape (token, phrase length), so its first column marks the words
    that are not in the source. Case does not count.
    """
    result = np.zeros((len(tokens.ranges), len(PHRASE_LENGTHS)), bool)
    rows = zip(tokens.slices, tokens.responses, sources_of(answers), strict=True)
    for own, response, source in rows:
        words = list(_WORD.finditer(response))
        is_new = _new_words([word[0].casefold() for word in words], _phrases(source))
        starts, ends = word_places(words)
        # A token touches the words from the first that ends after it starts.
        first = np.searchsorted(ends, tokens.ranges[own, 0], "right")
        stop = np.searchsorted(starts, tokens.ranges[own, 1])
        n_before = np.concatenate([np.zeros((1, len(PHRASE_LENGTHS))), is_new.cumsum(0)])
        result[own] = n_before[stop] > n_before[first]
    return result


def word_numbers(tokens: AnswerTokens) -> np.ndarray:
    """Number the tokens so that those of one word, or of one character, share a number."""
    continues = np.zeros(len(tokens.ranges), bool)
    for own, response in zip(tokens.slices, tokens.responses, strict=True):
        word_starts, word_ends = word_places(list(_WORD.finditer(response)))
        starts, ends = tokens.ranges[own].T
        # A token starts inside a word if more words have begun before it than have ended.
        is_inside = word_starts.searchsorted(starts) > word_ends.searchsorted(starts, "right")
        continues[own][1:] = is_inside[1:] | (starts[1:] < ends[:-1])
    return (~continues).cumsum() - 1


def word_places(words: list[regex.Match[str]]) -> np.ndarray:
    """Return the words' starts and ends, as (2, word)."""
    return np.array([[word.start() for word in words], [word.end() for word in words]], int)


@lru_cache(maxsize=8)
def _phrases(source: str) -> frozenset[tuple[str, ...]]:
    words = [word.casefold() for word in _WORD.findall(source)]
    return frozenset(phrase for length in PHRASE_LENGTHS for phrase in _windows(words, length))


def _windows(words: list[str], length: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[shift:] for shift in range(length)), strict=False))


def _new_words(words: list[str], known: frozenset[tuple[str, ...]]) -> np.ndarray:
    is_new = np.ones((len(words), len(PHRASE_LENGTHS)), bool)
    for column, length in enumerate(PHRASE_LENGTHS):
        shared = np.flatnonzero([phrase in known for phrase in _windows(words, length)])
        is_new[shared[:, None] + np.arange(length), column] = False
    return is_new
