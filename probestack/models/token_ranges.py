"""Find the characters of a response that each of its tokens stands for."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from os.path import commonprefix
from unicodedata import normalize

import numpy as np
import polars as pl

from probestack.models.detokenizer import Detokenizer
from probestack.store.schema import OPTIONAL_SAMPLES

_MOST_PENDING_TOKENS = 16
"""If this many tokens in a row end within a character, their bytes are taken to be invalid."""


def token_ranges(detokenizer: Detokenizer, ids: Sequence[int], response: str) -> np.ndarray:
    """Return each token's start and end in the response, as (token, 2) code points.

    Tokens that share a character, as the bytes of an emoji do, all have it. A token of which the
    response has nothing, such as a space that was trimmed, has an empty range.
    """
    text, ranges = _decoded(detokenizer, ids)
    starts, ends = _places_in(response, text)
    found = np.stack([starts[ranges[:, 0]], ends[ranges[:, 1]]], 1)
    return np.maximum.accumulate(found, axis=1).astype(np.int32)


def token_ranges_column(
    detokenizer: Detokenizer, ids: Iterable[Sequence[int]], responses: Iterable[str]
) -> pl.Series:
    """Return the samples' column `token_ranges` for some answers."""
    ranges = [
        token_ranges(detokenizer, *pair).tolist() for pair in zip(ids, responses, strict=True)
    ]
    column = pl.Series("token_ranges", ranges, pl.List(pl.List(pl.Int32)))
    return column.cast(OPTIONAL_SAMPLES["token_ranges"])


def _decoded(detokenizer: Detokenizer, ids: Sequence[int]) -> tuple[str, np.ndarray]:
    """Return the text that the tokens spell, and each token's range in that."""
    pieces, ranges, length = [], [], 0
    for texts in _whole_characters(detokenizer, ids):
        piece, start = texts[-1], length
        for text in texts:
            n_whole = len(commonprefix([text, piece]))  # noqa: RUF071
            ranges.append((start, length + min(len(piece), n_whole + (n_whole < len(text)))))
            start = max(start, length + n_whole)
        pieces.append(piece)
        length += len(piece)
    return "".join(pieces), np.array(ranges, np.int64).reshape(-1, 2)


def _whole_characters(detokenizer: Detokenizer, ids: Sequence[int]) -> Iterator[list[str]]:
    """Split tokens into runs that end with a whole character, and yield each run's growing text."""
    texts: list[str] = []
    for end in range(1, len(ids) + 1):
        texts.append(detokenizer.text(ids[end - len(texts) - 1 : end]))
        is_cut = texts[-1].endswith("\ufffd")
        if not is_cut or len(texts) == _MOST_PENDING_TOKENS or end == len(ids):
            yield texts
            texts = []


def _places_in(response: str, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Map each offset in the tokens' text to the response's, as a range's start and as its end.

    The two differ where the response was trimmed or cut, and where a tokenizer normalises text.
    Characters of the text that have no match stand for those of the response that have none.
    """
    (spelt, in_text), (given, in_response) = _folded(text), _folded(response)
    pairs = [(a + n, b + n) for a, b, size in _matches(spelt, given) for n in range(size)]
    of_text, of_response = np.array(pairs, np.int64).reshape(-1, 2).T
    matched, places = in_text[of_text], in_response[of_response]
    offsets = np.arange(len(text) + 1)
    n_before = np.searchsorted(matched, offsets)
    following = np.append(places, len(response))[n_before]
    preceding = np.append(0, places + 1)[n_before]
    starts = np.where(np.isin(offsets, matched), following, preceding)
    return starts, np.where(np.isin(offsets - 1, matched), preceding, following)


def _folded(text: str) -> tuple[str, np.ndarray]:
    """Return a text without case and composition, and the origin of each of its characters."""
    parts = [normalize("NFKD", character).casefold() for character in text]
    return "".join(parts), np.arange(len(text)).repeat([len(part) for part in parts] or 0)


def _matches(spelt: str, given: str) -> Sequence[tuple[int, int, int]]:
    """Return the start in each text, and the length, of the stretches that both have."""
    if (start := spelt.find(given)) >= 0:
        # More than white space before a response is a marker that closes the thinking.
        return [(spelt.rfind(given) if spelt[:start].strip() else start, 0, len(given))]
    if (start := given.rfind(bare := spelt.strip())) >= 0:
        return [(spelt.find(bare), start, len(bare))]
    return SequenceMatcher(None, spelt, given, autojunk=False).get_matching_blocks()
