"""Measure several methods' ratings of the same answers, with intervals that resample sources."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from probestack import metrics
from probestack.evaluate.spans.baselines import WRITER
from probestack.evaluate.spans.token_auroc import TokenAuroc
from probestack.methods.spans.characters import TrueCharacters
from probestack.methods.spans.tokens import AnswerTokens, flat

SPAN_F1 = "span_f1", "span F1"
"""The column and the title of the main metric."""
COMPARED = "span_f1", "answer_f1", "auroc"
"""The metrics in which each method is compared with the baseline that was best on validation."""


def rival_column(metric: str) -> str:
    """Name the column that says which baseline was best in a metric, in each answer's fold."""
    return f"best_baseline_in_{metric}"


@dataclass(frozen=True)
class RatedAnswers:
    """Answers with their true spans, and each method's ratings of them in the same order.

    `weights` say how often a resample drew each answer, as in `probestack.metrics`.
    """

    answers: pl.DataFrame
    ratings: Mapping[str, pl.DataFrame]

    def only(self, rows: np.ndarray) -> "RatedAnswers":
        """Keep the answers at these indices."""
        ratings = {name: table[rows] for name, table in self.ratings.items()}
        return RatedAnswers(self.answers[rows], ratings)

    @cached_property
    def labels(self) -> np.ndarray:
        return self.answers["spans"].list.len().to_numpy() > 0

    @cached_property
    def token_labels(self) -> np.ndarray:
        """Whether any character of each token is in a true span."""
        return AnswerTokens.of(self.answers).characters_in(self.answers["spans"]) > 0

    @cached_property
    def characters(self) -> np.ndarray:
        """The characters that are in both, found, and true, as (3, method, answer)."""
        truth = TrueCharacters(self.answers)
        return np.stack([truth.overlap(each["found"]) for each in self.ratings.values()], axis=1)

    def table(self) -> pl.DataFrame:
        """Return a row of metrics for each method, with its paired gain over the best baseline."""

        def stacked(weights: np.ndarray) -> np.ndarray:
            return np.stack(list(self._all_figures(weights).values()))

        figures, columns = self._all_figures(None), dict[str, object](method=list(self.ratings))
        lows, highs = metrics.interval(metrics.bootstrap(stacked, self._sources))
        for (name, values), low, high in zip(figures.items(), lows, highs, strict=True):
            columns |= {name: values, f"{name}_low": low, f"{name}_high": high}
        return pl.DataFrame(columns).fill_nan(None)

    def span_figures(self, weights: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return each method's precision, recall and F1 by characters."""
        return _precision_recall_f1("span", self.characters, weights)

    def main_figures(self, weights: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return each method's precision, recall and F1 for spans and answers, and its AUROC."""
        return (
            self.span_figures(weights)
            | _precision_recall_f1("answer", self._verdicts, weights)
            | {"auroc": metrics.auroc(self._scores, self.labels, weights)}
        )

    def _all_figures(self, weights: np.ndarray | None) -> dict[str, np.ndarray]:
        figures = self.main_figures(weights)
        by_source = None if weights is None else weights[self._first_of_source]
        figures["token_auroc"] = np.stack([each(by_source) for each in self._token_aurocs])
        if WRITER in self.answers.columns:
            figures["auroc_within_writer"] = self._within_writer(weights)
        rivals = self._rivals.main_figures(weights)
        for place, name in enumerate(COMPARED):
            figures[f"{name}_gain"] = figures[name] - rivals[name][place]
        return figures

    @cached_property
    def _rivals(self) -> "RatedAnswers":
        """The ratings of the best baseline in each compared metric, which may differ by fold."""
        every = pl.concat(each["found", "score", "flagged"] for each in self.ratings.values())
        methods, n_answers = pl.Enum(list(self.ratings)), len(self.answers)

        def ratings(metric: str) -> pl.DataFrame:
            chosen = self.answers[rival_column(metric)].cast(methods).to_physical().to_numpy()
            return every[chosen.astype(np.int64) * n_answers + np.arange(n_answers)]

        return RatedAnswers(self.answers, {metric: ratings(metric) for metric in COMPARED})

    @cached_property
    def _scores(self) -> np.ndarray:
        return np.stack([each["score"].to_numpy() for each in self.ratings.values()])

    @cached_property
    def _verdicts(self) -> np.ndarray:
        """Whether an answer is both, flagged, and hallucinated, as (3, method, answer)."""
        flagged = np.stack([each["flagged"].to_numpy() for each in self.ratings.values()])
        return np.stack(np.broadcast_arrays(flagged & self.labels, flagged, self.labels))

    @cached_property
    def _sources(self) -> np.ndarray:
        """The number of each answer's source."""
        return self.answers["group"].rank("dense").to_numpy().astype(np.int64) - 1

    @cached_property
    def _first_of_source(self) -> np.ndarray:
        return np.unique(self._sources, return_index=True)[1]

    @cached_property
    def _token_aurocs(self) -> list[TokenAuroc]:
        sources = self._sources.repeat(self.answers["token_ranges"].list.len().to_numpy())
        n_sources = len(self._first_of_source)
        return [
            TokenAuroc.of(flat(each["token_scores"]), self.token_labels, sources, n_sources)
            for each in self.ratings.values()
        ]

    @cached_property
    def _rows_by_writer(self) -> list[np.ndarray]:
        """The answers of each writer that has both classes."""
        writers = self.answers.select(WRITER).with_row_index().group_by(WRITER, maintain_order=True)
        every = (rows.to_numpy() for rows in writers.agg("index")["index"])
        return [rows for rows in every if 0 < self.labels[rows].sum() < len(rows)]

    def _within_writer(self, weights: np.ndarray | None) -> np.ndarray:
        """Return the AUROC over only those pairs of answers that have the same writer."""
        resamples = () if weights is None else weights.shape[1:]
        wins, pairs = np.zeros((2, len(self.ratings), *resamples))
        for rows in self._rows_by_writer:
            labels, own = self.labels[rows], None if weights is None else weights[rows]
            n_pairs = metrics.weighted_sum(labels, own) * metrics.weighted_sum(~labels, own)
            wins += n_pairs * np.nan_to_num(metrics.auroc(self._scores[:, rows], labels, own))
            pairs += n_pairs
        with np.errstate(invalid="ignore"):
            return wins / pairs


def _precision_recall_f1(
    unit: str, counts: np.ndarray, weights: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Micro-average the counts: they are summed over the answers before they are divided."""
    both, found, true = metrics.weighted_sum(counts, weights)
    with np.errstate(invalid="ignore"):
        shares = {"precision": both / found, "recall": both / true, "f1": 2 * both / (found + true)}
    return {f"{unit}_{name}": values for name, values in shares.items()}
