"""How `fused` does on a question set that it was not trained on, and what recalibrating mends.

    python benchmarks/transfer.py STORE STORE [STORE ...]

Each store is tested with its own detector, with the first store's, and with one trained on all the
other stores. Figures are test AUROC in points, with 95% intervals; those of differences are paired.
The first store's detector is then recalibrated on draws of each store's training rows, and those
figures are medians with the 5th and 95th percentiles.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from study import cells, resampled_auroc, show

from probestack import metrics
from probestack.detector.labelled_rows import MIN_PER_CLASS
from probestack.evaluate.held_out import RunUnderTest
from probestack.evaluate.measures import best_free_score
from probestack.methods.features import FUSED, store_reader
from probestack.methods.recalibration import Recalibration
from probestack.methods.rules import answer_scores, at_rows
from probestack.methods.scoring import Scorer, saved_probes
from probestack.store.reader import current_run
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes

N_LABELLED, N_DRAWS = 100, 50


def trained_on(stores: list[str]) -> RunUnderTest:
    name, snapshot = train_probes(stores, workers=1), Snapshot.open(stores[0])
    return RunUnderTest.of(snapshot, current_run(snapshot, name))


@dataclass(frozen=True)
class Applied:
    """A run's fused detector on the rows of a store's own run."""

    own: RunUnderTest
    logits: np.ndarray
    probabilities: np.ndarray
    threshold: float

    @classmethod
    def of(cls, trained: RunUnderTest, own: RunUnderTest) -> "Applied":
        seen = trained.run.rows.filter(pl.col("split") != "test")
        assert own.held_out.rows.join(seen, "group", "semi").is_empty()
        rule, places = trained.rules[FUSED], own.snapshot.places_of(own.run.rows)
        values = at_rows(answer_scores(own.snapshot.samples.collect()), places)
        probes = list(saved_probes(trained.snapshot.manifest, trained.run))
        for some in Scorer.of(rule, probes).probes:
            values = {**values, **some.values(store_reader(own.snapshot, places))}
        return cls(own, rule.logits(values), rule.scores(values), rule.threshold)

    def auroc(self) -> np.ndarray:
        return resampled_auroc(self.logits[self.own.run.places_in("test")], self.own.held_out)

    def as_it_is(self) -> tuple[float, float]:
        return self._measured(self.probabilities, self.threshold)

    def recalibrated(self) -> np.ndarray:
        """Return the figures after each draw of training rows that `recalibrate` would accept."""
        random, labels = np.random.default_rng(0), self.own.run.rows["hallucinated"].to_numpy()
        found = []
        for _ in range(N_DRAWS):
            drawn = random.choice(self.own.run.places_in("train"), N_LABELLED, replace=False)
            own, verdicts = self.probabilities[drawn], labels[drawn]
            n_rarer = min(verdicts.sum(), (~verdicts).sum())
            if n_rarer >= MIN_PER_CLASS and metrics.auroc(own, verdicts) > 0.5:
                fitted = Recalibration.fit(own, verdicts)
                found.append(self._measured(fitted.apply(self.probabilities), fitted.threshold))
        return np.reshape(found, (-1, 2))

    def _measured(self, probabilities: np.ndarray, threshold: float) -> tuple[float, float]:
        """Return the test rows' calibration error and macro-F1."""
        tested, labels = probabilities[self.own.run.places_in("test")], self.own.held_out.labels
        macro_f1 = float(metrics.macro_f1(tested >= threshold, labels))
        return metrics.calibration_error(tested, labels), macro_f1


def spread(values: np.ndarray) -> str:
    return "{:.3f} ({:.3f}, {:.3f})".format(*np.quantile(values, [0.5, 0.05, 0.95]))


def column(own: RunUnderTest, first: RunUnderTest, mixture: RunUnderTest) -> dict[str, str]:
    itself, moved, mixed = (Applied.of(each, own) for each in (own, first, mixture))
    held_out, free = own.held_out, best_free_score(own.validation)
    free_auroc, after = resampled_auroc(held_out.values[free], held_out), moved.recalibrated()
    aurocs = {"its own": itself.auroc(), "the first": moved.auroc(), "the others": mixed.auroc()}
    figures = {
        "training rows": f"{len(own.run.places_in('train')):,}",
        "test rows, and right ones": f"{len(held_out.labels):,}, {(~held_out.labels).sum():,}",
        "best free score": f"{cells([free_auroc])[0]}, {free}",
        **{f"trained on {name}": cells([auroc])[0] for name, auroc in aurocs.items()},
        **{f"{n} minus free": cells([auroc - free_auroc], "+")[0] for n, auroc in aurocs.items()},
        "draws accepted": f"{len(after)} of {N_DRAWS}",
    }
    for index, metric in enumerate(["calibration error", "macro-F1"]):
        figures |= {
            f"{metric}, its own": f"{itself.as_it_is()[index]:.3f}",
            f"{metric}, the first": f"{moved.as_it_is()[index]:.3f}",
            f"{metric}, recalibrated": spread(after[:, index]) if len(after) else "",
        }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+")
    stores = parser.parse_args().stores
    alone = [trained_on([store]) for store in stores]
    columns = [
        column(own, alone[0], trained_on([other for other in stores if other != store]))
        for store, own in zip(stores, alone, strict=True)
    ]
    header = ["", *(Path(store).name for store in stores)]
    show(header, ([name, *(each[name] for each in columns)] for name in columns[0]))


if __name__ == "__main__":
    main()
