"""The spread of each method's AUROC over a run's repeats, and over its shuffled controls."""

import polars as pl

from probestack import metrics
from probestack.errors import DataError
from probestack.evaluate.evidence import Evidence, run_values
from probestack.evaluate.methods import choose_rules
from probestack.evaluate.trials import own_trial
from probestack.store.runs import ProbeRun, all_runs
from probestack.store.snapshot import Snapshot


def spread_over(snapshot: Snapshot, run: ProbeRun, shuffles: bool) -> pl.DataFrame | None:
    """Of the finished repeats with the run itself, or of the shuffles. None if there are none."""
    companions = [
        other
        for other in all_runs(snapshot.files)
        if other.spec.companion_of == run.name
        and ("shuffle" in other.spec.settings) == shuffles
        and not other.open_blocks()
    ]
    if not companions:
        return None
    runs = companions if shuffles else [run, *companions]
    found = [pair for each in runs for pair in _aurocs(snapshot, each).items()]
    auroc = pl.col("auroc")
    table = pl.DataFrame(found, {"method": pl.String, "auroc": pl.Float64}, orient="row")
    return table.group_by("method", maintain_order=True).agg(
        runs=pl.len(), mean=auroc.mean(), deviation=auroc.std(), least=auroc.min(), most=auroc.max()
    )


def _aurocs(snapshot: Snapshot, run: ProbeRun) -> dict[str, float]:
    values = run_values(snapshot, run)
    try:
        trial = own_trial(snapshot, run, values, None)
    except DataError:
        # A split may leave one class in test. The column `runs` shows that it did not count.
        return {}
    rules = choose_rules(Evidence.of(snapshot, run, values), run.kinds)
    return {
        name: float(metrics.auroc(rule.scores(trial.values), trial.labels))
        for name, rule in rules.items()
        if trial.values.keys() >= set(rule.inputs)
    }
