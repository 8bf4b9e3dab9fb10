"""Withhold the most suspect answers, at a threshold that the validation rows give."""

from numbers import Real

import numpy as np
import polars as pl

from probestack.config.base import briefly
from probestack.errors import ConfigError
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.error_limit import least_error, threshold_for_error


def abstention_threshold(saved: SavedDetector, max_error: float | None, skip_early: bool) -> float:
    """Return the highest logit to answer at, to keep the validation error to `max_error`.

    For a rule without logits, return the highest score.
    """
    if not isinstance(skip_early, int | np.bool_ | None):
        raise ConfigError(f"Expected `skip_early` as True or False, not {briefly(skip_early)}.")
    if skip_early and not saved.manifest.early_rule:
        raise ConfigError("This detector cannot skip early: its run had no 'fused-early'.")
    if max_error is None:
        return np.inf
    if not (isinstance(max_error, Real) and 0 < max_error <= 1):
        raise ConfigError(f"Expected max_error as a share from 0 to 1, not {briefly(max_error)}.")
    scores = saved.validation.get("logits", saved.validation["scores"])
    labels = saved.validation["labels"]
    if skip_early and (early := saved.manifest.early_rule):
        answered = saved.validation["early_scores"] < early.threshold
        scores, labels = scores[answered], labels[answered]
    if (limit := threshold_for_error(scores, labels, max_error)) is None:
        raise ConfigError(
            f"No threshold is shown to hold the error to {max_error:g} on the validation "
            f"rows; give at least {least_error(scores, labels):g}."
        )
    return limit


def with_abstentions(questions: pl.Series, ratings: pl.DataFrame, limit: float) -> pl.DataFrame:
    """Make the table that `ask` returns, withholding the answers that rank above `limit`."""
    abstained = pl.col("skipped") | (pl.col("ranking") > limit)
    # The columns that quote an answer are withheld with it.
    quoting = pl.selectors.by_name("response", "spans", "read_as", require_all=False)
    texts = pl.when(~abstained).then(quoting)
    table = ratings.with_columns(texts, question=questions, abstained=abstained)
    first = "question", "response", "probability", "flagged", "abstained", "skipped"
    return table.select(*first, pl.exclude(*first, "ranking"))
