"""Rate answers without reading any activations, by rules that are tuned on validation rows.

Ratings are a table with a row for each answer: its `token_scores`, the spans `found`, its `score`,
and whether it is `flagged`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from probestack import metrics
from probestack.methods.spans.overlap import new_phrases
from probestack.methods.spans.tokens import AnswerTokens, best_f1_threshold, flat
from probestack.store.span_runs import FOUND_SPANS

WRITER = "writer"
EVERYTHING = "everything"
BASELINE_TITLES = {
    "length": "length",
    "new-words": "words that are not in the source",
    "surprisal": "surprisal",
    WRITER: "the writer alone",
    EVERYTHING: "flagging everything",
}

_SIGMAS = 0, 1, 2, 4, 8, 16, 32

Variants = Iterator[tuple[str, np.ndarray]]
"""The ways in which a baseline can score, each with its description."""


@dataclass(frozen=True)
class Baselines:
    """The baselines of some validation and test answers. They never see a test row's spans."""

    answers: pl.DataFrame

    def rate(self) -> dict[str, pl.DataFrame]:
        """Return each baseline's ratings of all the answers, with its `description`."""
        variants = {
            "length": self._lengths,
            "new-words": lambda: self._smoothed("words not in the source", self._is_new),
            "surprisal": lambda: self._smoothed("surprisal", -flat(self.answers["token_logprobs"])),
        }
        if WRITER in self._validation and self._validation[WRITER].count():
            variants[WRITER] = self._writers
        return {name: self._tuned(each) for name, each in variants.items()} | {
            EVERYTHING: self._everything()
        }

    @cached_property
    def _tokens(self) -> AnswerTokens:
        return AnswerTokens.of(self.answers)

    @cached_property
    def _is_validation(self) -> np.ndarray:
        return (self.answers["split"] == "validation").to_numpy()

    @cached_property
    def _is_validation_token(self) -> np.ndarray:
        return self._is_validation.repeat(self._tokens.lengths)

    @cached_property
    def _validation(self) -> pl.DataFrame:
        return self.answers.filter(self._is_validation)

    @cached_property
    def _labels(self) -> np.ndarray:
        return self._validation["spans"].list.len().to_numpy() > 0

    @cached_property
    def _characters(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of unsupported characters in each validation token, and of all of them."""
        tokens = AnswerTokens.of(self._validation)
        return tokens.characters_in(self._validation["spans"]), np.diff(tokens.ranges)[:, 0]

    @cached_property
    def _is_new(self) -> np.ndarray:
        return new_phrases(self.answers, self._tokens)[:, 0].astype(float)

    def _lengths(self) -> Variants:
        lengths, starts = self._tokens.lengths, self._tokens.bounds[:-1]
        yield "the answer's number of tokens", lengths.repeat(lengths)
        yield "the tokens so far", np.arange(1, lengths.sum() + 1) - starts.repeat(lengths)
        yield "the answer's shortness", -lengths.repeat(lengths)

    def _smoothed(self, name: str, values: np.ndarray) -> Variants:
        for sigma in _SIGMAS:
            description = f"{name}, smoothed with sigma {sigma}" if sigma else name
            # Rounding keeps equal averages equal, whatever the order of their sums.
            yield description, self._tokens.smoothed(values, sigma).round(6)

    def _writers(self) -> Variants:
        inside, sizes = (self._sums(each) for each in self._characters)
        counts = self._validation.select(WRITER, inside=inside, size=sizes, label=self._labels)
        shares = {"answers": pl.mean("label"), "characters": pl.sum("inside") / pl.sum("size")}
        for unit, share in shares.items():
            known = counts.group_by(WRITER).agg(share=share)
            found = self.answers.select(WRITER).join(
                known, WRITER, "left", nulls_equal=True, maintain_order="left"
            )
            values = found["share"].fill_nan(None).fill_null(counts.select(share).item())
            description = f"the writer's share of unsupported {unit}"
            yield description, values.to_numpy().repeat(self._tokens.lengths)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        """Sum the validation tokens' values by answer."""
        lengths = self._tokens.lengths[self._is_validation]
        return np.bincount(np.arange(len(lengths)).repeat(lengths), values, len(lengths))

    def _tuned(self, variants: Callable[[], Variants]) -> pl.DataFrame:
        """Choose one variant to mark spans, and one whose highest token scores the answer."""
        for_spans, token_scores = max(variants(), key=lambda each: self._cut(each[1])[0])
        for_answers, scores = max(
            ((name, self._highest(values)) for name, values in variants()),
            key=lambda each: self._auroc(each[1]),
        )
        tuned_on = scores[self._is_validation]
        threshold = best_f1_threshold(tuned_on, self._labels, np.ones(len(tuned_on)))
        return self._ratings(
            _standardised(token_scores, self._is_validation_token),
            self._tokens.spans_above(token_scores, self._cut(token_scores)[1]),
            _standardised(scores, self._is_validation),
            scores >= threshold,
            for_spans + f"; for answers, {for_answers}" * (for_answers != for_spans),
        )

    def _cut(self, token_scores: np.ndarray) -> tuple[float, float]:
        """Return the best F1 by characters on validation rows, and the threshold that gives it."""
        scores, (inside, sizes) = token_scores[self._is_validation_token], self._characters
        threshold = best_f1_threshold(scores, inside, sizes)
        found = scores >= threshold
        return 2 * inside[found].sum() / max(1, sizes[found].sum() + inside.sum()), threshold

    def _highest(self, token_scores: np.ndarray) -> np.ndarray:
        return self._tokens.highest(token_scores, token_scores[self._is_validation_token].min())

    def _auroc(self, scores: np.ndarray) -> float:
        return float(np.nan_to_num(metrics.auroc(scores[self._is_validation], self._labels)))

    def _everything(self) -> pl.DataFrame:
        whole = pl.struct(start=0, end=pl.col("response").str.len_chars(), probability=1)
        found = self.answers.select(pl.concat_list(whole).cast(FOUND_SPANS)).to_series()
        token_scores, scores = np.zeros(len(self._tokens.ranges)), np.zeros(len(self.answers))
        return self._ratings(token_scores, found, scores, scores == 0, "every character is flagged")

    def _ratings(
        self,
        token_scores: np.ndarray,
        found: pl.Series,
        scores: np.ndarray,
        flagged: np.ndarray,
        description: str,
    ) -> pl.DataFrame:
        columns = {
            "token_scores": self._tokens.by_answer(token_scores.astype(np.float32)),
            "found": found,
            "score": scores,
            "flagged": flagged,
        }
        return pl.DataFrame(columns).with_columns(description=pl.lit(description))


def _standardised(scores: np.ndarray, is_validation: np.ndarray) -> np.ndarray:
    """Rescale scores without changing their order, so that those of several folds can be pooled."""
    reference = scores[is_validation]
    return (scores - reference.mean()) / (reference.std() or 1)
