"""Ways to fuse probes, compared by validation AUROC. No test row is read.

    python benchmarks/fusion.py STORE [STORE ...]

Each store needs a probe run over all its sites. Every way is fitted on out-of-fold scores of the
training rows. A run named `clap` is listed too; like MA, it was itself chosen on validation rows.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegressionCV
from sklearn.preprocessing import StandardScaler

from probestack.evaluate.selection import ValidationData, most_accurate, run_values
from probestack.formats import text_table
from probestack.methods.features import FUSED, named_scores
from probestack.methods.rules import InputValues, at_rows, fit_logistic, stack_inputs
from probestack.metrics import auroc
from probestack.store.run_choice import finished_run
from probestack.store.runs import OUT_OF_FOLD_FILE, find_run
from probestack.store.snapshot import Snapshot
from probestack.train.fusion import (
    FUSED_SCORES,
    POOLED_SHARE,
    best_probes,
    fit_stack,
    is_fusion_input,
)

OF_ANSWERS = [[name] for name in FUSED_SCORES]


@dataclass(frozen=True)
class Scores:
    out_of_fold: InputValues
    labels: np.ndarray
    pools: list[list[str]]
    """The probes of each component and position."""
    validation: ValidationData

    @classmethod
    def of(cls, snapshot: Snapshot, name: str | None) -> "Scores":
        run = finished_run(snapshot.files, name)
        values, train = run_values(snapshot, run), run.places_in("train")
        out_of_fold, pools = at_rows({name: values[name] for name in FUSED_SCORES}, train), {}
        for number, block in run.spec.probe_blocks.items():
            if is_fusion_input(block, FUSED):
                out_of_fold |= (scores := named_scores(run.block_scores(number, OUT_OF_FOLD_FILE)))
                pools.setdefault((block.component, block.position), []).extend(scores)
        labels = run.rows["hallucinated"].to_numpy()[train]
        return cls(
            out_of_fold, labels, list(pools.values()), ValidationData.of(snapshot, run, values)
        )

    def best(self, share: float = POOLED_SHARE) -> list[list[str]]:
        return [best_probes(pool, self.out_of_fold, self.labels, share) for pool in self.pools]

    def stacked(self, pools: list[list[str]]) -> np.ndarray:
        weights = fit_stack(pools, self.out_of_fold, self.labels)
        return list(weights.values()) @ stack_inputs(list(weights), self.validation.values)

    def by_estimator(self, estimator: object, pools: list[list[str]]) -> np.ndarray:
        train, validation = (
            np.array([stack_inputs(pool, values).mean(0) for pool in pools]).T
            for values in (self.out_of_fold, self.validation.values)
        )
        scale = StandardScaler().fit(train).transform
        return estimator.fit(scale(train), self.labels).decision_function(scale(validation))


def pooled(scores: Scores, share: float) -> np.ndarray:
    return scores.stacked(scores.best(share) + OF_ANSWERS)


def greedy(scores: Scores, n_sites: int = 20) -> np.ndarray:
    """Adds the probe that, beyond what is chosen, most follows the errors that are left."""
    names, chosen = [name for pool in scores.pools for name in pool], list(FUSED_SCORES)
    candidates = stack_inputs(names, scores.out_of_fold)
    for _ in range(n_sites):
        inputs = stack_inputs(chosen, scores.out_of_fold)
        weights, bias = fit_logistic(inputs, scores.labels)
        errors = scores.labels - 1 / (1 + np.exp(-weights @ inputs - bias))
        basis, _ = np.linalg.qr(np.vstack([inputs, np.ones(len(errors))]).T)
        new = candidates - candidates @ basis @ basis.T
        chosen.append(names[np.argmax(new @ errors / (np.linalg.norm(new, axis=1) + 1e-3))])
    return scores.stacked([[name] for name in chosen])


def weight_for_each(scores: Scores) -> np.ndarray:
    estimator = LogisticRegressionCV(
        Cs=np.logspace(-4.5, -2.5, 5),
        l1_ratios=(0,),
        cv=3,
        scoring="neg_log_loss",
        use_legacy_attributes=False,
    )
    return scores.by_estimator(estimator, [[n] for pool in scores.pools for n in pool] + OF_ANSWERS)


def boosted(scores: Scores) -> np.ndarray:
    estimator = HistGradientBoostingClassifier(learning_rate=0.03, max_depth=3, max_iter=200)
    return scores.by_estimator(estimator, scores.best() + OF_ANSWERS)


WAYS: dict[str, Callable[[Scores], np.ndarray]] = {
    "MA": lambda scores: most_accurate(scores.validation).ranking(scores.validation.values),
    "answer scores alone": lambda scores: scores.stacked(OF_ANSWERS),
    "pools alone": lambda scores: scores.stacked(scores.best()),
    "fused": partial(pooled, share=POOLED_SHARE),
    "pools of one probe": partial(pooled, share=0),
    "pools of all probes": partial(pooled, share=1),
    "greedy choice of 20 sites": greedy,
    "a weight for each probe": weight_for_each,
    "boosted trees over the pools": boosted,
}


def aurocs_in(store: str, name: str | None) -> dict[str, float]:
    snapshot = Snapshot.open(store)
    scores = Scores.of(snapshot, name)
    found = {
        way: float(auroc(fuse(scores), scores.validation.labels)) for way, fuse in WAYS.items()
    }
    if clap := find_run(snapshot.files, "clap"):
        found["CLAP"] = clap.metrics(kind="clap")["validation_auroc"].max()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+")
    parser.add_argument("--name", help="the probe run; by default the newest")
    given = parser.parse_args()
    columns = [aurocs_in(store, given.name) for store in given.stores]
    rows = []
    for way in columns[0]:
        figures = [column.get(way, np.nan) for column in columns]
        rows.append([way, *(f"{figure:.3f}" for figure in (*figures, np.mean(figures)))])
    print(text_table(["Way", *map(str, range(1, len(columns) + 1)), "Mean"], rows))


if __name__ == "__main__":
    main()
