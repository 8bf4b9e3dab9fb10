"""Count the characters that true and found spans cover, which is how RAGTruth compares them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl


@dataclass(frozen=True)
class TrueCharacters:
    """The characters of some answers, laid end to end, and which of them are unsupported."""

    answers: pl.DataFrame
    """The columns `response` and `spans`."""

    @cached_property
    def _bounds(self) -> np.ndarray:
        lengths = self.answers["response"].str.len_chars().to_numpy()
        return np.concatenate([[0], lengths.cumsum(dtype=np.int64)])

    @cached_property
    def _is_true(self) -> np.ndarray:
        return self._covered(self.answers["spans"])

    def overlap(self, found: pl.Series) -> np.ndarray:
        """Count each answer's characters that are in both, found, and true, as (3, answer)."""
        is_found, starts, ends = self._covered(found), self._bounds[:-1], self._bounds[1:]
        marked = is_found & self._is_true, is_found, self._is_true
        return np.stack([_count_between(each, starts, ends) for each in marked])

    def true_shares(self, found: pl.Series) -> np.ndarray:
        """Return, for one found span after another, the share of it that lies in true spans."""
        starts, ends = self._places(found)
        return _count_between(self._is_true, starts, ends) / np.maximum(1, ends - starts)

    def _places(self, spans: pl.Series) -> tuple[np.ndarray, np.ndarray]:
        offsets = self._bounds[:-1].repeat(spans.list.len().to_numpy())
        each = spans.explode(empty_as_null=False).struct.unnest()
        return offsets + each["start"].to_numpy(), offsets + each["end"].to_numpy()

    def _covered(self, spans: pl.Series) -> np.ndarray:
        """Mark the characters that are in any span. Spans may overlap."""
        starts, ends = self._places(spans)
        changes = np.zeros(self._bounds[-1] + 1, np.int32)
        np.add.at(changes, starts, 1)
        np.subtract.at(changes, ends, 1)
        return changes.cumsum(out=changes)[:-1] > 0


def _count_between(is_marked: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    marked = np.flatnonzero(is_marked)
    return np.searchsorted(marked, ends) - np.searchsorted(marked, starts)
