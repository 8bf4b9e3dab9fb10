"""Set a limit on a statistic, so that few new rows of the same kind go past it."""

import numpy as np

MIN_ROWS = 50
"""Fewer rows than this set no limit, since over 2% of new rows would go past all of them."""

# A row undergoes several checks, whose false alarms should add up to 1 or 2%.
_FALSE_ALARMS = 0.005


def upper_limit(values: np.ndarray) -> float:
    """Return the value that 0.5% of new rows exceed, or the largest if there are too few."""
    n_above = max(1, int(_FALSE_ALARMS * (len(values) + 1)))
    return float(np.sort(values)[-n_above])


def lower_limit(values: np.ndarray) -> float:
    """Return the value that 0.5% of new rows fall below, or the least if there are too few."""
    return -upper_limit(-values)
