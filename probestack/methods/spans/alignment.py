"""Align each word of an answer with its source, and describe what the source says there.

A small model's states tell what a token is about far better than whether the source agrees. The
words beside the match, such as "false" after "OutdoorSeating", supply that. No word has a meaning
here: a description is a few hashes, and the sequence probe learns from the labels which matter.
"""

from dataclasses import dataclass
from functools import lru_cache
from zlib import crc32

import numpy as np
import polars as pl
import regex

from probestack.methods.spans.overlap import UNSPACED, sources_of, word_places
from probestack.methods.spans.tokens import AnswerTokens

N_TRAITS = 11
"""The number of hashes that describe a token."""

# A name in a record, such as "RestaurantsTakeOut", has a word at each capital.
_WORD = regex.compile(
    rf"[{UNSPACED}]|\d+(?:\.\d+)?|\p{{Lu}}+(?!\p{{Ll}})|\p{{Lu}}?[^\W\d_\p{{Lu}}{UNSPACED}]+"
)
_STEM_CHARACTERS = 6
_MAX_MATCHES = 5
"""A word that the source has more often is too common to point anywhere."""

_REACH = 3
_NEIGHBOURS = np.delete(np.arange(-_REACH, _REACH + 1), _REACH)
_NONE = -1
_MIXER = 0x5851F42D4C957F2D


def alignment_traits(answers: pl.DataFrame, tokens: AnswerTokens) -> np.ndarray:
    """Describe each token by its word, as int64 of shape (token, trait). Zero stands for none."""
    traits = np.zeros((len(tokens.ranges), N_TRAITS), np.int64)
    rows = zip(tokens.slices, tokens.responses, sources_of(answers), strict=True)
    for own, response, source in rows:
        words = list(_WORD.finditer(response))
        (word_starts, word_ends), (starts, ends) = word_places(words), tokens.ranges[own].T
        first = word_ends.searchsorted(starts, "right")
        has_word = word_starts.searchsorted(ends) > first
        stems = np.array([_stem(word[0]) for word in words], np.int64)
        traits[own][has_word] = _describe(stems, _indexed(source))[first[has_word]]
        marks = tokens.ranges[own][~has_word].tolist()
        traits[own][~has_word, 0] = [_stem(response[start:end].strip()) for start, end in marks]
    return traits


@lru_cache(maxsize=2**16)
def _stem(word: str) -> int:
    """Hash a whole number, or a word's beginning, so that "reservations" matches "Reservation"."""
    stem = word if word[:1].isdigit() else word.casefold()[:_STEM_CHARACTERS].removesuffix("s")
    return 1 + crc32(stem.encode())


@dataclass(frozen=True)
class _Source:
    """The words of a source, with an index of them."""

    stems: np.ndarray
    """The stem at each place, with `_REACH` places that hold none on each side."""
    keys: np.ndarray
    """Every stem, in sorted order."""
    places: np.ndarray
    """The place of each key."""

    def matches(self, stems: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how often the source has each stem, and where, as (stem, match).

        The last place is repeated to fill a row. Those of a stem that it lacks mean nothing.
        """
        first = self.keys.searchsorted(stems)
        counts = self.keys.searchsorted(stems, "right") - first
        steps = np.minimum(np.arange(_MAX_MATCHES), np.maximum(0, counts - 1)[:, None])
        return counts, np.append(self.places, _REACH)[first[:, None] + steps]


@lru_cache(maxsize=8)
def _indexed(text: str) -> _Source:
    words = list(_WORD.finditer(text))
    stems, (starts, ends) = [_stem(word[0]) for word in words], word_places(words)
    # Words that touch are also indexed as one, at the second, so "takeout" matches "TakeOut".
    joined = {
        n: stem
        for n in (1 + np.flatnonzero(ends[:-1] == starts[1:])).tolist()
        if (stem := _stem(words[n - 1][0] + words[n][0])) != stems[n - 1]
    }
    keys = np.array([*stems, *joined.values()], np.int64)
    places = _REACH + np.array([*range(len(stems)), *joined], np.int64)
    order = np.lexsort([places, keys])
    padded = np.array([_NONE] * _REACH + stems + [_NONE] * (_REACH + 1), np.int64)
    return _Source(padded, keys[order], places[order])


def _describe(stems: np.ndarray, source: _Source) -> np.ndarray:
    """Return the traits of an answer's words, as (word, trait)."""
    counts, places = source.matches(stems)
    fits = _fits(stems, counts, source.stems[places[..., None] + _NEIGHBOURS])
    best = np.take_along_axis(places, fits.argmax(1, keepdims=True), 1)[:, 0]
    is_aligned = (counts > 0) & (counts <= _MAX_MATCHES)
    # A record names a thing once, before any free text mentions it again.
    after_first, after_best = source.stems[places[:, 0] + 1], source.stems[best + 1]
    always = [
        (np.digitize(counts, [1, 2, 3, _MAX_MATCHES + 1]),),
        (stems, np.minimum(counts, 2)),
    ]
    where_aligned = [
        (np.minimum(2 * fits.max(1), 6).astype(np.int64),),
        (_jumps(best, is_aligned),),
        (source.stems[best - 1],),
        (after_first,),
        (after_best,),
        (source.stems[best + 2],),
        (stems, after_first),
        (stems, after_best),
    ]
    hashes = np.array([_hashed(n, *each) for n, each in enumerate(always + where_aligned, 1)])
    hashes[len(always) :] *= is_aligned
    return np.column_stack([stems, hashes.T])


def _fits(stems: np.ndarray, counts: np.ndarray, around: np.ndarray) -> np.ndarray:
    """Score each (word, match) by the word's neighbours that are `around` the match too.

    A neighbour counts for less the more often the source has it.
    """
    near = np.arange(len(stems))[:, None] + _NEIGHBOURS + _REACH
    own, rarity = (np.pad(each, _REACH)[near] for each in (stems, 1 / np.maximum(1, counts)))
    is_shared = (own[:, None, :, None] == around[:, :, None, :]).any(-1)
    return (is_shared * rarity[:, None]).sum(-1)


def _jumps(places: np.ndarray, is_aligned: np.ndarray) -> np.ndarray:
    """Grade how far each aligned word's match lies from that of the aligned word before it."""
    jumps = np.zeros_like(places)
    jumps[is_aligned] = np.abs(np.diff(places[is_aligned], prepend=0))
    return np.digitize(jumps, [2, 5, 15, 50])


def _hashed(trait: int, *parts: np.ndarray) -> np.ndarray:
    """Mix some integers into one, which differs from trait to trait. The products wrap around."""
    mixed = np.full(len(parts[0]), trait, np.int64)
    for part in parts:
        mixed = mixed * _MIXER + part
    return mixed
