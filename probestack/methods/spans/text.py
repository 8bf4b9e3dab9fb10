"""Gather what a span detector knows of answers without their activations."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from probestack.methods.spans.alignment import alignment_traits
from probestack.methods.spans.overlap import PHRASE_LENGTHS, new_phrases, word_numbers
from probestack.methods.spans.tokens import AnswerTokens, flat

NEW_PHRASES = tuple(f"new-phrase-{length}" for length in PHRASE_LENGTHS)
"""The inputs that say whether a token is outside every phrase of so many words in the source."""

TOKEN_PROBABILITIES = {"surprisal": ("token_logprobs", -1), "entropy": ("token_entropies", 1)}
"""The inputs that need the model's last layer, each with its column in the samples and its sign."""

# The full stop of a list's number, as in "2. Stir", ends no sentence.
_SENTENCE_END = re.compile(r"(?<!^\d)(?<!^\d\d)[.!?][\"')”’]*(?=\s)|[。！？]|\n+", re.MULTILINE)


@dataclass(frozen=True)
class AnswerText:
    """Some answers with their tokens, words and sentences."""

    answers: pl.DataFrame
    """A table with the `ANSWER_COLUMNS`."""

    @cached_property
    def tokens(self) -> AnswerTokens:
        return AnswerTokens.of(self.answers)

    def input(self, name: str) -> np.ndarray:
        """Return each token's value for one of `NEW_PHRASES` and `TOKEN_PROBABILITIES`."""
        if name in NEW_PHRASES:
            return self._new_phrases[:, NEW_PHRASES.index(name)].astype(np.float32)
        column, sign = TOKEN_PROBABILITIES[name]
        return np.log1p((sign * flat(self.answers[column])).clip(0))

    @cached_property
    def traits(self) -> np.ndarray:
        """The hashes that describe each token's alignment with the source, as (token, trait)."""
        return alignment_traits(self.answers, self.tokens)

    def mean_by_word(self, values: np.ndarray) -> np.ndarray:
        """Give each token the mean of its word's values, so that no span cuts a word."""
        return _means(values, self._words)

    def mean_by_sentence(self, values: np.ndarray) -> np.ndarray:
        """Give each token the mean of its sentence's values."""
        return _means(values, self._sentences)

    @cached_property
    def _new_phrases(self) -> np.ndarray:
        return new_phrases(self.answers, self.tokens)

    @cached_property
    def _words(self) -> np.ndarray:
        return word_numbers(self.tokens)

    @cached_property
    def _sentences(self) -> np.ndarray:
        tokens = self.tokens
        is_first = np.zeros(len(tokens.ranges), bool)
        for own, response in zip(tokens.slices, tokens.responses, strict=True):
            ends = [found.end() for found in _SENTENCE_END.finditer(response)]
            sentences = np.searchsorted(ends, tokens.ranges[own, 0], "right")
            is_first[own] = np.diff(sentences, prepend=-1) != 0
        return is_first.cumsum() - 1


def _means(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    return (np.bincount(numbers, values) / np.bincount(numbers))[numbers]
