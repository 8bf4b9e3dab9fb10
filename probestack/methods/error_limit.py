"""Choose where to abstain, so that few of the other validation answers are hallucinated.

`Detector.ask(max_error=)` and the table of thresholds both choose here. `ranking` rises with
hallucination, as `DecisionRule.ranking` does.
"""

import numpy as np

from probestack import metrics


def threshold_for_error(ranking: np.ndarray, labels: np.ndarray, max_error: float) -> float | None:
    """Return the highest ranking to answer at, or None if none holds the error to `max_error`."""
    levels, errors = _shown_errors(ranking, labels)
    if not len(allowed := np.flatnonzero(errors <= max_error)):
        return None
    # The threshold is halfway to the next level, so rounding cannot move a row across it.
    return float(np.append(levels, np.inf)[allowed[-1] : allowed[-1] + 2].mean())


def least_error(ranking: np.ndarray, labels: np.ndarray) -> float:
    """Return the lowest `max_error`, in thousandths, for which there is a threshold."""
    return float(np.ceil(1000 * _shown_errors(ranking, labels)[1].min(initial=1)) / 1000)


def _shown_errors(ranking: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    levels, coverage, risks = metrics.risk_coverage(ranking, labels)
    # A few right answers prove nothing, so n rows cannot show an error below 1 / n.
    return levels, np.maximum(risks, 1 / np.rint(coverage * len(labels)))
