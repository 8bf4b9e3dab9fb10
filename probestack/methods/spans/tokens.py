"""Go between answers, their tokens and their spans.

A value for each token is a flat array that holds the tokens of one answer after another. Spans and
the ranges of tokens count the characters of a response, and exclude their end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa

from probestack.store.span_runs import FOUND_SPANS

# A Gaussian's weight beyond this many standard deviations is negligible.
_GAUSSIAN_REACH = 3

Calibrate = Callable[[np.ndarray], np.ndarray]


def flat(lists: pl.Series) -> np.ndarray:
    """Join a column that has a list of values for each answer."""
    return lists.explode(empty_as_null=False, keep_nulls=False).to_numpy()


@dataclass(frozen=True)
class AnswerTokens:
    """The places of some answers' tokens in their responses."""

    responses: list[str]
    lengths: np.ndarray
    """The number of tokens in each answer."""
    ranges: np.ndarray
    """The start and end of each token, as (token, 2)."""

    @classmethod
    def of(cls, answers: pl.DataFrame) -> "AnswerTokens":
        """Read the columns `response` and `token_ranges`."""
        ranges = answers["token_ranges"]
        lengths = ranges.list.len().to_numpy().astype(np.int64)
        return cls(answers["response"].to_list(), lengths, flat(ranges).reshape(-1, 2))

    @cached_property
    def bounds(self) -> np.ndarray:
        """The index of each answer's first token, and at last the number of tokens."""
        return np.concatenate([[0], self.lengths.cumsum()])

    @cached_property
    def slices(self) -> list[slice]:
        """The tokens of each answer."""
        return [slice(*pair) for pair in pairwise(self.bounds.tolist())]

    @cached_property
    def is_first(self) -> np.ndarray:
        """Whether each token begins an answer."""
        return np.isin(np.arange(len(self.ranges)), self.bounds)

    def by_answer(self, values: np.ndarray) -> pl.Series:
        """Divide the tokens' values into a list for each answer."""
        return pl.Series(pa.LargeListArray.from_arrays(self.bounds, values))

    def highest(self, values: np.ndarray, if_empty: float) -> np.ndarray:
        """Return each answer's highest value."""
        result, has_tokens = np.full(len(self.lengths), if_empty, float), self.lengths > 0
        result[has_tokens] = np.maximum.reduceat(values, self.bounds[:-1][has_tokens])
        return result

    def smoothed(self, values: np.ndarray, sigma: float) -> np.ndarray:
        """Return a Gaussian average over each token's neighbours in its own answer."""
        if not sigma or not len(values):
            return values
        reach = int(np.ceil(_GAUSSIAN_REACH * sigma))
        kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
        # The answers are laid out with gaps that the kernel cannot reach across.
        places = np.arange(len(values)) + reach * np.arange(len(self.lengths)).repeat(self.lengths)
        spread, present = np.zeros((2, places[-1] + 1))
        spread[places], present[places] = values, 1
        sums, weights = (np.convolve(each, kernel)[places + reach] for each in (spread, present))
        return sums / weights

    def characters_in(self, spans: pl.Series) -> np.ndarray:
        """Count each token's characters that lie in one of its answer's spans."""
        counts = np.zeros(len(self.ranges), np.int32)
        for tokens, response, own in zip(self.slices, self.responses, spans.to_list(), strict=True):
            if own:
                inside = np.zeros(len(response) + 1, bool)
                for span in own:
                    inside[span["start"] + 1 : span["end"] + 1] = True
                counts[tokens] = np.diff(inside.cumsum()[self.ranges[tokens]])[:, 0]
        return counts

    def spans_above(
        self, scores: np.ndarray, threshold: float, calibrate: Calibrate = np.asarray
    ) -> pl.Series:
        """Return each answer's runs of tokens that reach the threshold, without outer white space.

        The `probability` of a span is the calibrated mean of its tokens' scores.
        """
        found = [
            _runs(response, self.ranges[tokens], scores[tokens], threshold, calibrate)
            for tokens, response in zip(self.slices, self.responses, strict=True)
        ]
        return pl.Series("found", pa.array(found, pl.Series(dtype=FOUND_SPANS).to_arrow().type))


def _runs(
    response: str, ranges: np.ndarray, scores: np.ndarray, threshold: float, calibrate: Calibrate
) -> list[dict[str, float]]:
    edges = np.flatnonzero(np.diff(scores >= threshold, prepend=False, append=False))
    spans = []
    for first, stop in edges.reshape(-1, 2).tolist():
        start, end = int(ranges[first, 0]), int(ranges[stop - 1, 1])
        text = response[start:end]
        if text.strip():
            spans.append(
                {
                    "start": end - len(text.lstrip()),
                    "end": start + len(text.rstrip()),
                    "probability": float(calibrate(scores[first:stop].mean())),
                }
            )
    return spans


def best_f1_threshold(scores: np.ndarray, positives: np.ndarray, sizes: np.ndarray) -> float:
    """Return the threshold with the best F1, where each scored item has a size and a positive part.

    It is halfway to the next lower score, so that rounding cannot move an item across it.
    """
    levels, level_of_item = np.unique(-scores.astype(np.float64), return_inverse=True)
    found, flagged = (np.bincount(level_of_item, each).cumsum() for each in (positives, sizes))
    best = (found / np.maximum(1, flagged + found[-1])).argmax()
    return float(-levels[best : best + 2].mean())
