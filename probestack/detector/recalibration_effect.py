"""Measure what a recalibration does, on rows that each fit has left out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from probestack import metrics
from probestack.detector.labelled_rows import MIN_PER_CLASS
from probestack.evaluate.measures import (
    FEW_TEST_ROWS,
    auroc_with_interval,
    class_sizes,
    with_interval,
)
from probestack.evaluate.table import bracketed
from probestack.formats import text_table
from probestack.methods.detector_folder import DetectorManifest
from probestack.methods.recalibration import Recalibration


@dataclass(frozen=True)
class RecalibrationEffect:
    """How a detector does on some rows. Each pair holds the values before and after."""

    labels: np.ndarray
    groups: np.ndarray
    ranking: np.ndarray
    probabilities: np.ndarray
    flagged: np.ndarray
    """Like `probabilities`, it is (2, row), and its second row is cross-validated."""
    thresholds: tuple[float, float]

    @classmethod
    def of(cls, rows: pl.DataFrame, manifest: DetectorManifest) -> "RecalibrationEffect":
        """Measure rows that have a verdict, and the method's own `probability` and `ranking`."""
        from sklearn.model_selection import StratifiedGroupKFold

        names = "hallucinated", "group", "ranking", "probability"
        labels, groups, ranking, raw = (rows[name].to_numpy() for name in names)
        before = manifest.recalibration.apply(raw) if manifest.recalibration else raw
        after, cuts = np.empty((2, len(rows)))
        for seen, unseen in StratifiedGroupKFold(MIN_PER_CLASS).split(raw, labels, groups):
            fitted = Recalibration.fit(raw[seen], labels[seen])
            after[unseen], cuts[unseen] = fitted.apply(raw[unseen]), fitted.threshold
        flagged = np.array([before >= manifest.threshold, after >= cuts])
        thresholds = manifest.threshold, Recalibration.fit(raw, labels).threshold
        return cls(labels, groups, ranking, np.array([before, after]), flagged, thresholds)

    @cached_property
    def _pairs(self) -> dict[str, Any]:
        return {
            "calibration_error": [
                metrics.calibration_error(p, self.labels) for p in self.probabilities
            ],
            "brier": metrics.brier(self.probabilities, self.labels),
            "macro_f1": metrics.macro_f1(self.flagged, self.labels),
        }

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The new detector's `test_metrics`."""
        found = auroc_with_interval(self.ranking[None], self.labels, self.groups) | self._pairs
        return {"rows": len(self.labels)} | {name: float(each[-1]) for name, each in found.items()}

    def __str__(self) -> str:
        titled = {
            "Mean probability": self.probabilities.mean(1),
            "Calibration error": self._pairs["calibration_error"],
            "Brier score": self._pairs["brier"],
            "Threshold": self.thresholds,
            "Share flagged": self.flagged.mean(1),
            "Macro-F1": self._pairs["macro_f1"],
        }
        cells = [[title, *(f"{value:.3f}" for value in pair)] for title, pair in titled.items()]
        table = text_table(["", "Before", "After, cross-validated"], cells)
        return "\n".join([*self._sentences(), "", table])

    def _sentences(self) -> list[str]:
        def change(weights: np.ndarray | None = None) -> np.ndarray:
            before, after = metrics.brier(self.probabilities, self.labels, weights)
            return after - before

        brier = with_interval("change", change, self.groups)
        sentences = [
            f"Of these {len(self.labels):,} answers, {self.labels.mean():.0%} are hallucinated. "
            f"The detector has an AUROC of {bracketed('auroc').format_map(self.figures)} on them, "
            "which recalibrating does not change.",
            f"The Brier score changes by {bracketed('change', '+').format_map(brier)}, and lower "
            "is better.",
        ]
        if brier["change_high"] >= 0:
            sentences.append("Caution: the new probabilities are not shown to be better.")
        if self.figures["auroc_low"] <= 0.5:
            sentences.append("Caution: it is not shown to rank these answers better than chance.")
        if (n_rarer := min(class_sizes(self.labels, self.groups))) < FEW_TEST_ROWS:
            sentences.append(
                f"Caution: the rarer class has only {n_rarer}, so the thresholds are rough."
            )
        return sentences
