"""Detection metrics, for many scorers at once. The positive class is `hallucinated`.

`scores` are (..., row) and rise with the positive class; `labels` are boolean (row,). A score at
or above a threshold predicts the positive class. `weights` are (row, resample): how often each
row was drawn. With them, a result gains a last axis of resamples.
"""

from probestack.metrics.bootstrap import bootstrap, interval
from probestack.metrics.calibration import brier, calibration_bins, calibration_error
from probestack.metrics.decisions import best_threshold, macro_f1, risk_coverage
from probestack.metrics.ranking import auprc, auroc, roc_curve

__all__ = [
    "auprc",
    "auroc",
    "best_threshold",
    "bootstrap",
    "brier",
    "calibration_bins",
    "calibration_error",
    "interval",
    "macro_f1",
    "risk_coverage",
    "roc_curve",
]
