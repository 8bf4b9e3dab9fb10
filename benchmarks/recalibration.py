"""How a live detector does on other stores' questions, before and after recalibrating on 100 rows.

    python benchmarks/recalibration.py DETECTOR STORE [STORE ...]

The detector answers each store's test questions and some of its others, with its own prompt, and
`match` judges the answers. It is recalibrated on draws from the others, and measured on the test
questions. Figures after recalibrating are medians, with the 5th and 95th percentiles of the draws.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from study import show

from probestack import Detector, ProbestackWarning, label_answers, metrics, open_store
from probestack.detector.labelled_rows import MIN_PER_CLASS
from probestack.evaluate.measures import auroc_with_interval
from probestack.methods.recalibration import Recalibration

N_LABELLED, N_TO_DRAW_FROM, N_DRAWS = 100, 400, 200


def answered(detector: Detector, rows: pl.DataFrame) -> pl.DataFrame:
    asked = detector.ask(rows["question"])
    verdicts = label_answers(asked["question"], asked["response"], rows["references"])
    judged = asked.with_columns(rows["group"], hallucinated=pl.Series(verdicts))
    return judged.drop_nulls("hallucinated")


def recalibrations(rows: pl.DataFrame) -> Iterator[Recalibration]:
    """Yield what `recalibrate` fits to each draw of the rows that it would accept."""
    for seed in range(N_DRAWS):
        drawn = rows.sample(N_LABELLED, seed=seed)
        probabilities, labels = drawn["probability"].to_numpy(), drawn["hallucinated"].to_numpy()
        n_rarer = min(labels.sum(), (~labels).sum())
        if n_rarer >= MIN_PER_CLASS and metrics.auroc(probabilities, labels) > 0.5:
            yield Recalibration.fit(probabilities, labels)


def measured(probabilities: np.ndarray, threshold: float, labels: np.ndarray) -> dict[str, float]:
    return {
        "calibration error": metrics.calibration_error(probabilities, labels),
        "Brier score": float(metrics.brier(probabilities, labels)),
        "macro-F1": float(metrics.macro_f1(probabilities >= threshold, labels)),
    }


def column(detector: Detector, store: str) -> dict[str, str]:
    rows, is_test = open_store(store).samples(), pl.col("split") == "test"
    tested = answered(detector, rows.filter(is_test))
    fits = list(recalibrations(answered(detector, rows.filter(~is_test)[:N_TO_DRAW_FROM])))
    probabilities, labels = tested["probability"].to_numpy(), tested["hallucinated"].to_numpy()
    auroc = auroc_with_interval(probabilities, labels, tested["group"].to_numpy()).values()
    figures = {
        "test rows; right ones": f"{len(labels):,}; {(~labels).sum():,}",
        "AUROC": "{:.3f} ({:.3f}, {:.3f})".format(*auroc),
        "draws accepted": f"{len(fits) / N_DRAWS:.0%}",
    }
    after = [measured(fit.apply(probabilities), fit.threshold, labels) for fit in fits]
    for name, before in measured(probabilities, detector.threshold, labels).items():
        figures[f"{name}, before"] = f"{before:.3f}"
        figures[f"{name}, after"] = spread([each[name] for each in after])
    return figures


def spread(values: list[float]) -> str:
    if not values:
        return ""
    return "{:.3f} ({:.3f}, {:.3f})".format(*np.quantile(values, [0.5, 0.05, 0.95]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector")
    parser.add_argument("stores", nargs="+")
    arguments = parser.parse_args()
    detector = Detector.load(arguments.detector)
    with warnings.catch_warnings(action="ignore", category=ProbestackWarning):
        columns = [column(detector, store) for store in arguments.stores]
    header = ["", *(Path(store).name for store in arguments.stores)]
    show(header, ([name, *(each[name] for each in columns)] for name in columns[0]))


if __name__ == "__main__":
    main()
