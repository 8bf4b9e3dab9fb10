"""Summarise an evaluation in a few sentences, with any reasons for caution."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from probestack import metrics
from probestack.evaluate.held_out import HeldOutRows, RunUnderTest
from probestack.evaluate.label_disagreement import disagreement_cautions
from probestack.evaluate.measures import FEW_TEST_ROWS, REFERENCE, best_free_score, class_sizes
from probestack.evaluate.table import bracketed
from probestack.formats import probability_text
from probestack.methods.rules import ANSWER_SCORES, DecisionRule
from probestack.uncertainty.registry import SCORES

_TOO_FEW_TEST_ROWS = 15
_FEW_VALIDATION_ROWS = 10
_POOR_CALIBRATION = 0.1
_SIMULATIONS = 200

Figures = Mapping[str, Any]
"""One method's row of the table of methods."""


def verdict(methods: pl.DataFrame, name: str, tested: RunUnderTest) -> list[str]:
    """Return the sentences about the method with this name."""
    rows = {row["method"]: row for row in methods.iter_rows(named=True)}
    main, rule, held_out = rows[name], tested.rules[name], tested.held_out
    labels, n_rarer = held_out.labels, min(class_sizes(held_out.labels, held_out.groups))
    sentences = [
        f"'{name}' has an AUROC of {bracketed('auroc').format_map(main)} on "
        f"{len(labels):,} test answers, of which {labels.mean():.0%} are hallucinated by the "
        f"labels '{held_out.label_set}'."
    ]
    if n_rarer < _TOO_FEW_TEST_ROWS:
        sentences.append(
            f"Caution: the rarer class has only {n_rarer} of the test questions. That is too few "
            "to judge the method, or to say whether it beats the answer's own probability; a "
            f"test needs {FEW_TEST_ROWS} or more of each class."
        )
    else:
        free = rows[best_free_score(tested.validation)]
        sentences += _comparisons(main, free, "is" if n_rarer >= FEW_TEST_ROWS else "seems")
        sentences.append(_most_trusted(rule, held_out))
    sentences += _flagging(rule, held_out)
    if _TOO_FEW_TEST_ROWS <= n_rarer < FEW_TEST_ROWS:
        sentences.append(f"Caution: the rarer class has only {n_rarer} of the test questions.")
    sentences += _cautions(main, rows["length"], rule, tested)
    return sentences + disagreement_cautions(held_out, rule.ranking(held_out.values))


def _comparisons(main: Figures, free: Figures, verb: str) -> Iterator[str]:
    """Compare a method with the best single layer, and with what is known without any probe."""
    if main["method"] != REFERENCE and main["over_ma"] is not None:
        yield _against(main, "over_ma", f"{REFERENCE}, the best single layer", verb)
    if main["method"] == free["method"]:
        return
    other = f"{free['method']} ({free['description']}), the best score that needs no probe"
    yield _against(main, "over_free", other, verb)
    if main["method"] not in {*ANSWER_SCORES, *SCORES} and main["over_free_low"] <= 0:
        doubt = "" if main["over_free_high"] <= 0 else " that this test can show"
        yield (
            f"Caution: the probes add nothing{doubt}; {free['method']} alone has an AUROC of "
            f"{free['auroc']:.3f}."
        )


def _against(main: Figures, gain: str, other: str, verb: str) -> str:
    if main[f"{gain}_low"] > 0:
        relation = f"{verb} better than"
    else:
        relation = f"{verb} worse than" if main[f"{gain}_high"] < 0 else "cannot be told from"
    return f"It {relation} {other}: {bracketed(gain, '+').format_map(main)}."


def _most_trusted(rule: DecisionRule, held_out: HeldOutRows) -> str:
    _, coverage, risk = metrics.risk_coverage(rule.ranking(held_out.values), held_out.labels)
    half = np.searchsorted(coverage, 0.5)
    low, high = metrics.share_interval(risk[half], coverage[half] * len(set(held_out.groups)))
    return (
        f"Of the {coverage[half]:.0%} that it trusts most, {risk[half]:.0%} ({low:.0%} to "
        f"{high:.0%}) are hallucinated."
    )


def _flagging(rule: DecisionRule, held_out: HeldOutRows) -> Iterator[str]:
    if not rule.rises:
        return
    flagged, labels = rule.scores(held_out.values) >= rule.threshold, held_out.labels
    threshold = probability_text(rule.probability_threshold)
    yield (
        f"It flags an answer at a probability of {threshold} or more, the threshold from "
        f"validation: here {flagged[labels].sum():,} of the {labels.sum():,} hallucinated answers, "
        f"and {flagged[~labels].sum():,} of the {(~labels).sum():,} right ones."
    )


def _cautions(
    main: Figures, length: Figures, rule: DecisionRule, tested: RunUnderTest
) -> Iterator[str]:
    held_out, validation_labels = tested.held_out, tested.validation.labels
    if (n_questions := len(set(held_out.groups))) < min(FEW_TEST_ROWS, len(held_out.groups)):
        yield f"Caution: the intervals resample questions, and the test has only {n_questions}."
    if main["auroc_low"] <= 0.5:
        yield "Caution: it is not shown to be better than chance."
    by_length = max(length["auroc"], 1 - length["auroc"])
    if by_length >= main["auroc_low"] and not length["auroc_low"] <= 0.5 <= length["auroc_high"]:
        yield (
            f"Caution: the answer's length alone reaches {by_length:.3f}, so length may be all "
            "that the detector sees."
        )
    error = main["calibration_error"]
    if is_poorly_calibrated(rule.probabilities(rule.scores(held_out.values)), error):
        yield f"Caution: its probabilities are off by {error:.2f} on average."
    if (n_rarer := min(validation_labels.sum(), (~validation_labels).sum())) < _FEW_VALIDATION_ROWS:
        yield f"Caution: the rarer class has only {n_rarer} of the validation answers."


def is_poorly_calibrated(probabilities: np.ndarray, error: float) -> bool:
    """Return whether a calibration error is large, and above what exact probabilities may show."""
    if error <= _POOR_CALIBRATION:
        return False
    random = np.random.default_rng(0)
    by_chance = [
        metrics.calibration_error(probabilities, random.random(len(probabilities)) < probabilities)
        for _ in range(_SIMULATIONS)
    ]
    return bool(error > np.quantile(by_chance, 0.95))
