"""Describe the length and language of some texts, without keeping any of them.

A language is known by its scripts, and by how many of the texts have each run of four letters.
Those runs are hashed, and only their counts are kept.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from zlib import crc32

import numpy as np

from probestack.methods.familiarity.limits import MIN_ROWS, lower_limit, upper_limit
from probestack.store.records import StoredFields

_BUCKETS = 2**14
_RUN_LENGTH = 4
_CHARACTERS_READ = 600
_WORD = re.compile(r"[^\W\d_]+")
# Fewer words than this may all be names, which belong to no language.
_MIN_WORDS = 3
_MIN_SCRIPT_SHARE = 0.01
# Some sets vary so little that, without this bound, another topic would pass for another language.
_MOST_OF_MEDIAN = 0.6

# A detector does not fail just past the lengths that it has seen, so the limits leave room.
_LONGER, _SHORTER = 1.5, 0.25


class TextProfile(StoredFields):
    """What is usual for the questions, the contexts or the answers."""

    shortest: int
    longest: int
    """The limits on a text's length in characters."""
    least_commonness: float
    """The limit on `_commonness`. It is 0 if the texts are few, or are mostly bare names."""

    @classmethod
    def of(cls, texts: Sequence[str], counts: np.ndarray, slack: int) -> "TextProfile":
        """Describe distinct texts that are among the `counts`. `slack` raises the longest."""
        lengths, words = np.array([len(text) for text in texts]), list(map(_words, texts))
        # Each text is measured without its own count, as a new one will be.
        found = np.array([_commonness(w, counts, 1) for w in words if len(w) >= _MIN_WORDS])
        least = 0.0
        if len(found) >= max(MIN_ROWS, len(texts) / 2):
            least = min(lower_limit(found), _MOST_OF_MEDIAN * np.median(found))
        return cls(
            shortest=int(_SHORTER * lower_limit(lengths)),
            longest=int(_LONGER * upper_limit(lengths)) + slack,
            least_commonness=least,
        )

    def is_foreign(self, text: str, scripts: Collection[str], counts: np.ndarray) -> bool:
        """Return whether a text is in none of the usual scripts, or its spelling is unusual."""
        words = _words(text)
        if not _main_scripts(words).issubset(scripts):
            return True
        return len(words) >= _MIN_WORDS and _commonness(words, counts, 0) < self.least_commonness


def usual_scripts(texts: Sequence[str]) -> set[str]:
    """Return the texts' scripts, each named by the first word of its letters' Unicode names."""
    found = Counter(script for text in texts for script in _main_scripts(_words(text)))
    return {script for script, count in found.items() if count >= _MIN_SCRIPT_SHARE * len(texts)}


def count_letter_runs(texts: Iterable[str]) -> np.ndarray:
    """Return the number of the texts that have each hashed run of letters."""
    counts = np.zeros(_BUCKETS, np.int32)
    for text in texts:
        counts[list({bucket for word in _words(text) for bucket in _buckets(word)})] += 1
    return counts


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text[:_CHARACTERS_READ]).lower())


@lru_cache(2**14)
def _buckets(word: str) -> list[int]:
    padded = f" {word} "
    starts = range(max(1, len(padded) - _RUN_LENGTH + 1))
    return [crc32(padded[at : at + _RUN_LENGTH].encode()) % _BUCKETS for at in starts]


def _commonness(words: Sequence[str], counts: np.ndarray, n_own: int) -> float:
    """Return the mean log count of the words' runs. A short word weighs as much as a long one."""
    buckets = list(map(_buckets, words))
    sizes = np.array([len(some) for some in buckets])
    logs = np.log1p(counts[np.concatenate(buckets)] - n_own)
    return float(np.average(logs, weights=1 / sizes.repeat(sizes)))


def _main_scripts(words: Sequence[str]) -> set[str]:
    """Return the scripts of over a third of the letters. A lone letter, such as π, is a symbol."""
    scripts = Counter[str]()
    for letter, count in Counter("".join(words)).items():
        scripts[unicodedata.name(letter, "").partition(" ")[0]] += count
    return {script for script, count in scripts.items() if count > max(1, scripts.total() / 3)}
