"""Turn finished answers with their activations into a table of ratings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from probestack.detector.model import Answered, DetectorModel
from probestack.detector.span_method import SpanMethod
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.recalibration import Recalibration
from probestack.methods.scoring import Scorer
from probestack.methods.spans.model import SpanModel, SpanRule
from probestack.sites import Activations
from probestack.store.recipe import CaptureRecipe

RATINGS = {"probability": pl.Float64, "flagged": pl.Boolean, "ranking": pl.Float64}
"""The columns that every method gives. `ranking` orders answers for abstaining."""


class LiveMethod(Protocol):
    """A detection method, as a detector applies it to new answers."""

    @property
    def capture(self) -> CaptureRecipe:
        """The activations that it reads."""

    def rate(self, answered: Answered, model: DetectorModel) -> pl.DataFrame:
        """Return a row of `RATINGS` for each answer, of which there may be none.

        Any further columns reach the user. A method may have `model` read more rows, such as
        variants of the answers, as long as no row's rating depends on the other rows.
        """


def live_method(saved: SavedDetector) -> LiveMethod:
    """Return the method that a detector's folder holds."""
    rule, recalibration = saved.manifest.rule, saved.manifest.recalibration
    method: LiveMethod
    if isinstance(rule, SpanRule):
        method = SpanMethod(SpanModel(rule, saved.probes))
    else:
        method = ProbeMethod(Scorer.of(rule, saved.probes))
    return RecalibratedMethod(method, recalibration) if recalibration else method


@dataclass(frozen=True)
class ProbeMethod:
    """A decision rule over probes and answer scores, which rates an answer as a whole."""

    scorer: Scorer

    @property
    def capture(self) -> CaptureRecipe:
        return self.scorer.capture

    def rate(self, answered: Answered, model: DetectorModel) -> pl.DataFrame:
        if not answered.answers:
            return pl.DataFrame(schema=RATINGS)
        rule = self.scorer.rule
        values = self.scorer.values(answered.activations, answered.layers, answered.answers)
        scores = rule.scores(values)
        columns = [rule.probabilities(scores), scores >= rule.threshold, rule.ranking(values)]
        return pl.DataFrame(columns, RATINGS, orient="col")


@dataclass(frozen=True)
class RecalibratedMethod:
    """A method whose probabilities and threshold were fitted again. Its ranking is unchanged."""

    method: LiveMethod
    recalibration: Recalibration

    @property
    def capture(self) -> CaptureRecipe:
        return self.method.capture

    def rate(self, answered: Answered, model: DetectorModel) -> pl.DataFrame:
        ratings = self.method.rate(answered, model)
        probabilities = self.recalibration.apply(ratings["probability"].to_numpy())
        flagged = probabilities >= self.recalibration.threshold
        return ratings.with_columns(probability=probabilities, flagged=flagged)


@dataclass(frozen=True)
class EarlyMethod:
    """A method together with `fused-early`, which rates the questions that it has had skipped."""

    method: LiveMethod
    early: Scorer

    @property
    def capture(self) -> CaptureRecipe:
        own, early = self.method.capture, self.early.capture
        return CaptureRecipe(
            components=tuple(sorted({*own.components, *early.components})),
            positions=tuple(sorted({*own.positions, *early.positions})),
            layers=tuple(sorted({*own.layers, *early.layers})),
        )

    def should_skip(self, states: Activations, layers: Sequence[int]) -> np.ndarray:
        return self._scores(states, layers) >= self.early.rule.threshold

    def rate(self, answered: Answered, model: DetectorModel) -> pl.DataFrame:
        ratings = self.method.rate(answered, model)
        skipped = np.array([answer.finish_reason == "skipped" for answer in answered.answers])
        if not skipped.any():
            return ratings
        early_scores = self._scores(answered.activations, answered.layers)
        return ratings.with_columns(
            probability=np.where(skipped, early_scores, ratings["probability"]),
            flagged=ratings["flagged"] | pl.Series(skipped),
        )

    def _scores(self, states: Activations, layers: Sequence[int]) -> np.ndarray:
        return self.early.rule.scores(self.early.values(states, layers))
