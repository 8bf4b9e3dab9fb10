"""Compare a span detector with its baselines, given a table of its predictions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from probestack import metrics
from probestack.errors import DataError
from probestack.evaluate.analyses import MIN_TO_RESAMPLE, groups_by
from probestack.evaluate.spans.baselines import WRITER, Baselines
from probestack.evaluate.spans.figures import COMPARED, RatedAnswers, rival_column
from probestack.evaluate.spans.verdict import UnitProbabilities, span_verdict
from probestack.methods.spans.characters import TrueCharacters
from probestack.methods.spans.tokens import flat
from probestack.store.span_runs import FOUND_SPANS, SPAN_BLOCK

DETECTOR = SPAN_BLOCK.kind
FOLD = "fold"


def measure_spans(predictions: pl.DataFrame) -> "SpanComparison":
    """Measure a span detector and its baselines on the test rows of a table of predictions.

    Args:
        predictions: Validation and test answers, as `own_predictions` gives them. They need
            `group`, `split`, `spans`, the detector's `SPAN_RATINGS`, and the samples' `question`,
            `context`, `response`, `token_ranges` and `token_logprobs`. A column `writer` adds the
            figures within writers. With a column `fold`, each fold's baselines are tuned on its own
            validation rows, and the test rows of all folds are pooled.
    """
    rows = predictions.filter(pl.col("split") != "train").drop_nulls("spans")
    folds = rows.partition_by(FOLD) if FOLD in rows.columns else [rows]
    _require_spans(rows, "test")
    for fold in folds:
        _require_spans(fold, "validation")
    tested = list(map(_rate_test_rows, folds))
    ratings = {name: pl.concat(each.ratings[name] for each in tested) for name in tested[0].ratings}
    return SpanComparison(RatedAnswers(pl.concat(each.answers for each in tested), ratings))


def _require_spans(rows: pl.DataFrame, split: str) -> None:
    rows = rows.filter(split=split)
    if not rows["spans"].list.len().sum():
        raise DataError(
            f"None of the {len(rows):,} {split} answers with span labels has a span, and span F1 "
            f"needs some; add answers, or give {split} a larger share."
        )


def _rate_test_rows(fold: pl.DataFrame) -> RatedAnswers:
    """Tune the baselines on the validation rows, and note which is best there in each metric."""
    baselines = Baselines(fold).rate()
    validation, test = (np.flatnonzero(fold["split"] == each) for each in ("validation", "test"))
    figures = RatedAnswers(fold, baselines).only(validation).main_figures()
    best = (
        pl.lit([*baselines][np.nan_to_num(figures[name]).argmax()]).alias(rival_column(name))
        for name in COMPARED
    )
    detector = fold.select(
        pl.col("found").cast(FOUND_SPANS),
        "flagged",
        token_scores="token_probabilities",
        score=pl.col("probability").cast(pl.Float64),
        description=pl.lit("the detector, which reads the activations"),
    )
    return RatedAnswers(fold.with_columns(best), {DETECTOR: detector} | baselines).only(test)


@dataclass(frozen=True)
class SpanComparison:
    """The test figures of a span detector and its baselines, computed on first use."""

    tested: RatedAnswers

    @cached_property
    def methods(self) -> pl.DataFrame:
        """A row of metrics with intervals for each method, the detector's first."""
        descriptions = [
            " or ".join(each["description"].unique(maintain_order=True))
            for each in self.tested.ratings.values()
        ]
        rivals = {
            column: pl.lit(" or ".join(self.tested.answers[column].unique(maintain_order=True)))
            for column in map(rival_column, COMPARED)
        }
        return self.tested.table().with_columns(**rivals, description=pl.Series(descriptions))

    @cached_property
    def writers(self) -> pl.DataFrame | None:
        """The same metrics within each writer, if the predictions name the writers."""
        answers = self.tested.answers
        return self.break_down(answers.select(WRITER), WRITER) if WRITER in answers else None

    @cached_property
    def calibration(self) -> pl.DataFrame:
        """How well the probabilities of answers, found spans and tokens match the truth."""
        rows = [
            {
                "unit": unit,
                "count": len(truth),
                "mean_probability": given.mean(),
                "share_unsupported": truth.mean(),
                "calibration_error": metrics.calibration_error(given, truth),
                "brier": float(metrics.brier(given, truth)),
            }
            for unit, given, truth in self.probabilities()
        ]
        return pl.DataFrame(rows)

    @property
    def test_metrics(self) -> dict[str, Any]:
        """The detector's figures, as an exported detector keeps them."""
        figures = self.methods.select(pl.selectors.float()).drop("^.*_gain.*$").row(0, named=True)
        calibration = self.calibration["brier", "calibration_error"].row(0, named=True)
        return {"rows": len(self.tested.answers)} | figures | calibration

    @property
    def verdict(self) -> list[str]:
        """A few sentences about the detector, with any reasons for caution."""
        return span_verdict(self.tested, self.methods, self.probabilities())

    def probabilities(self) -> Iterator[UnitProbabilities]:
        """Yield each unit that the detector gives probabilities to, with those and the truth."""
        answers = self.tested.answers
        yield "answers", answers["probability"].to_numpy(), self.tested.labels
        found = answers["found"].explode(empty_as_null=False)
        if len(found):
            shares = TrueCharacters(answers).true_shares(answers["found"])
            yield "found spans", found.struct["probability"].to_numpy(), shares
        yield "tokens", flat(answers["token_probabilities"]).astype(float), self.tested.token_labels

    def break_down(self, samples: pl.DataFrame, by: str) -> pl.DataFrame:
        """Measure each method within each value of a column or SQL over the test rows' samples."""
        parts = []
        for value, places in groups_by(samples, by).iter_rows():
            part = self.tested.only(np.array(places))
            figures = part.table().drop("^auroc_within.*$")
            if part.answers["group"].filter(part.labels).n_unique() < MIN_TO_RESAMPLE:
                ends = figures.select("^.*_(low|high)$").columns
                figures = figures.with_columns(pl.lit(None, pl.Float64).alias(end) for end in ends)
            summary = {
                "value": value,
                "rows": len(places),
                "share_hallucinated": part.labels.mean(),
            }
            parts.append(pl.DataFrame(summary).join(figures, how="cross", maintain_order="right"))
        return pl.concat(parts)
