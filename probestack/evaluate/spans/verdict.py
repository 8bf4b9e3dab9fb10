"""Summarise the figures of a span detector in a few sentences, with any reasons for caution."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from probestack import metrics
from probestack.evaluate.measures import FEW_TEST_ROWS
from probestack.evaluate.spans.baselines import BASELINE_TITLES, WRITER
from probestack.evaluate.spans.figures import RatedAnswers, rival_column
from probestack.evaluate.table import bracketed
from probestack.evaluate.verdict import Figures, is_poorly_calibrated

_NOTABLE_F1 = 0.02

UnitProbabilities = tuple[str, np.ndarray, np.ndarray]
"""The name of a unit, such as "tokens", with the probabilities that it got and the truth."""


def span_verdict(
    tested: RatedAnswers, methods: pl.DataFrame, probabilities: Iterable[UnitProbabilities]
) -> list[str]:
    """Return the sentences about the first of the methods."""
    main, n_sources = methods.row(0, named=True), tested.answers["group"].n_unique()
    sentences = [
        f"The detector has a span F1 of {_figure(main, 'span_f1')}, by characters, on "
        f"{len(tested.answers):,} test answers to {n_sources:,} source{'s' * (n_sources != 1)}.",
        _precision_and_recall(main),
        _against_baseline(methods, "span_f1", "At finding spans"),
        f"For whole answers, of which {tested.labels.mean():.0%} have a span, it has an F1 of "
        f"{_figure(main, 'answer_f1')}"
        + ("." if main["auroc"] is None else f" and an AUROC of {_figure(main, 'auroc')}."),
        _against_baseline(methods, "answer_f1", "At flagging answers"),
    ]
    return [
        *sentences,
        *_within_writer(methods),
        *_cautions(tested, main),
        *_miscalibration(probabilities),
    ]


def _figure(row: Figures, name: str, sign: str = "") -> str:
    return bracketed(name, sign).format_map(row)


def _precision_and_recall(main: Figures) -> str:
    if main["span_precision"] is None:
        return "It marks no text at all."
    return (
        f"It marks {main['span_recall']:.0%} of the unsupported text, and "
        f"{main['span_precision']:.0%} of what it marks is unsupported."
    )


def _against_baseline(methods: pl.DataFrame, metric: str, opening: str) -> str:
    main, best = methods.row(0, named=True), methods[1:].top_k(1, by=metric).row(0, named=True)
    if main[f"{metric}_gain_low"] > 0:
        relation = "is better than"
    else:
        relation = "is worse than" if main[f"{metric}_gain_high"] < 0 else "cannot be told from"
    rival = " or ".join(BASELINE_TITLES[name] for name in main[rival_column(metric)].split(" or "))
    rival_f1 = main[metric] - main[f"{metric}_gain"]
    sentence = (
        f"{opening} it {relation} the best baseline on validation rows ({rival}, with an F1 of "
        f"{rival_f1:.3f}): {_figure(main, f'{metric}_gain', '+')}."
    )
    if best[metric] < rival_f1 + _NOTABLE_F1:
        return sentence
    return f"{sentence} On test rows, {BASELINE_TITLES[best['method']]} reached {best[metric]:.3f}."


def _within_writer(methods: pl.DataFrame) -> Iterator[str]:
    main = methods.row(0, named=True)
    if main.get("auroc_within_writer") is not None:
        yield f"Within one writer its AUROC is {_figure(main, 'auroc_within_writer')}."
        for alone in methods.filter(method=WRITER)["auroc"]:
            yield f"Knowing only the writer gives an AUROC of {alone:.3f} over all answers."


def _cautions(tested: RatedAnswers, main: Figures) -> Iterator[str]:
    if (n_rarer := min(tested.labels.sum(), (~tested.labels).sum())) < FEW_TEST_ROWS:
        yield f"Caution: the rarer class has only {n_rarer} of the test answers."
    if (n_sources := tested.answers["group"].n_unique()) < FEW_TEST_ROWS:
        yield f"Caution: the intervals resample sources, and the test has only {n_sources}."
    if main["auroc_low"] is not None and main["auroc_low"] <= 0.5:
        yield "Caution: it is not shown to rank answers better than chance."
    elif (low := main.get("auroc_within_writer_low")) is not None and low <= 0.5:
        yield "Caution: within one writer it is not shown to be better than chance."


def _miscalibration(probabilities: Iterable[UnitProbabilities]) -> Iterator[str]:
    for unit, given, truth in probabilities:
        if is_poorly_calibrated(given, error := metrics.calibration_error(given, truth)):
            yield f"Caution: its probabilities for {unit} are off by {error:.2f} on average."
