"""The tables of docs/study.md, in Markdown, with a column for each store.

    python benchmarks/study.py STORE [STORE ...]

Figures are test AUROC in points, with 95% intervals. Those of differences are paired.
"""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from probestack import metrics
from probestack.evaluate.evaluation import evaluate_probes, run_under_test
from probestack.evaluate.held_out import HeldOutRows
from probestack.methods.features import probe_names
from probestack.methods.rules import probe_ranking

METHODS = ("PE", "LP", "NLP", "MA", "MC", "MV", "fused-early", "fused")
COMPONENTS = {"residual": "LAY", "mlp": "MLP", "attention": "AH"}
POSITIONS = {"last": "LT", "prompt_last": "PLT", "least_likely": "LLT", "max": "MAX"}
SITES = [f"{c} {p}" for c in COMPONENTS.values() for p in POSITIONS.values()]
DIFFERENCES = (
    *(("LP", "PE"), ("NLP", "PE"), ("NLP", "LP"), ("MA", "LP"), ("MV", "LP"), ("MC", "LP")),
    *(("MLP LT", "LAY LT"), ("AH LT", "LAY LT"), ("LAY PLT", "PE")),
    *(("LAY LT", f"LAY {other}") for other in ("PLT", "LLT", "MAX")),
    ("fused", "MA"),
)


@dataclass(frozen=True)
class Column:
    title: str
    aurocs: dict[str, np.ndarray]
    """By method or site: on the test rows, and then on each of their resamples."""
    statistics: pl.DataFrame
    calibration_error: float

    @classmethod
    def of(cls, store: str, run: str) -> "Column":
        evaluation = evaluate_probes(store, name=run)
        tested, sites = run_under_test(evaluation), evaluation.sites
        scores = {name: tested.rules[name].ranking(tested.held_out.values) for name in METHODS}
        for site, name in zip(sites.iter_rows(named=True), probe_names(sites), strict=True):
            title = f"{COMPONENTS[site['component']]} {POSITIONS[site['position']]}"
            scores[title] = probe_ranking(name, tested.held_out.values)
        return cls(
            "/".join(Path(store).parts[-2:]),
            {name: resampled_auroc(values, tested.held_out) for name, values in scores.items()},
            evaluation.statistics,
            evaluation.methods.filter(method="fused")["calibration_error"].item(),
        )


def resampled_auroc(scores: np.ndarray, held_out: HeldOutRows) -> np.ndarray:
    auroc = partial(metrics.auroc, scores, held_out.labels)
    return 100 * np.append(auroc(), metrics.bootstrap(auroc, held_out.groups))


def cells(figures: Sequence[np.ndarray], sign: str = "") -> list[str]:
    """One for each store, and their mean."""
    each = [
        f"{point:{sign}.1f} ({low:.1f}, {high:.1f})"
        for point, (low, high) in ((x[0], metrics.interval(x[1:])) for x in figures)
    ]
    return [*each, f"{np.mean([x[0] for x in figures]):{sign}.1f}"]


def counts(statistics: pl.DataFrame) -> dict[str, str]:
    rows, right, open_ = (statistics[name].sum() for name in ("rows", "right", "no_verdict"))
    margin = 1.96 * np.sqrt(right * (rows - right) / rows**3)
    return {
        **{f"{split} rows": f"{n:,}" for split, n in statistics.select("split", "rows").rows()},
        "right": f"{right / rows:.1%} ± {100 * margin:.1f}",
        "abstained, or no verdict": f"{open_ + statistics['abstained'].sum():,}",
    }


def show(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(row)} |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+")
    parser.add_argument("--name", default="paper", help="the probe run")
    given = parser.parse_args()
    columns = [Column.of(store, given.name) for store in given.stores]
    header = ["", *(column.title for column in columns), "Mean"]
    for names in METHODS, SITES:
        show(header, ([name, *cells([c.aurocs[name] for c in columns])] for name in names))
    counted = [counts(column.statistics) for column in columns]
    show(header[:-1], ([name, *(each[name] for each in counted)] for name in counted[0]))
    differences = {
        f"{a} minus {b}": [c.aurocs[a] - c.aurocs[b] for c in columns] for a, b in DIFFERENCES
    }
    show(header, ([name, *cells(figures, "+")] for name, figures in differences.items()))
    print("Calibration error of fused:", *(f"{c.calibration_error:.3f}" for c in columns))


if __name__ == "__main__":
    main()
