"""Gather a target's test rows, with each probe's predictions for them."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from probestack.errors import DataError, ProbestackWarning
from probestack.evaluate.held_out import require_test_rows
from probestack.methods.features import probe_names, store_reader
from probestack.methods.rules import sigmoid
from probestack.methods.scoring import saved_probes
from probestack.methods.target_metrics import METRIC_TITLES, ProbePredictions, main_metric
from probestack.store import schema
from probestack.store.labels import label_set_names
from probestack.store.run_specs import Target
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.train.targets import target_of_other_store


@dataclass(frozen=True)
class TargetTest:
    """The test rows of a run with a target, and what its probes predict for them."""

    run: ProbeRun
    target: Target
    snapshot: Snapshot
    """The store that the rows are in."""
    all_rows: pl.DataFrame
    """The rows of every split, whether or not they have a value."""
    probes: pl.DataFrame
    """Each probe's site, threshold and validation metrics."""
    scores: np.ndarray
    """Each probe's probability, class index or number for each of `rows`."""
    ranking: np.ndarray
    """The logits of binary probes, and otherwise the scores again."""

    def __post_init__(self) -> None:
        needed = 1 if self.target.type == "multiclass" else 2
        if (n_values := len(set(self.labels))) < needed:
            raise DataError(
                f"The probe run '{self.run.name}' has {len(self.rows):,} test rows in "
                f"{self.snapshot.files.location}, with {n_values} distinct value"
                f"{'s' * (n_values != 1)} of the target '{self.target.name}', and "
                f"{self.metrics[self.main_metric]} needs {needed}; test on other rows."
            )

    @property
    def metrics(self) -> dict[str, str]:
        """The title of each metric that suits the target."""
        return METRIC_TITLES[self.target.type]

    @property
    def main_metric(self) -> str:
        return main_metric(self.target.type)[0]

    @cached_property
    def rows(self) -> pl.DataFrame:
        return _tested(self.all_rows)

    @cached_property
    def labels(self) -> np.ndarray:
        values = self.rows["target_value"].to_numpy()
        return values.astype(bool) if self.target.type == "binary" else values

    @cached_property
    def groups(self) -> np.ndarray:
        return self.rows["group"].to_numpy()

    @cached_property
    def predictions(self) -> ProbePredictions:
        """The predictions of the probes in order, and last those of the baseline."""
        values = self.scores
        if self.target.type == "binary":
            values = values >= self.probes["threshold"].to_numpy()[:, None]
        constant = np.full((1, len(self.rows)), self.baseline, values.dtype)
        return ProbePredictions(np.vstack([values, constant]), np.vstack([self.ranking, constant]))

    @cached_property
    def baseline(self) -> float:
        """The best guess without activations: the training rows' mean or most common class."""
        trained = self.run.labels[self.run.places_in("train")]
        if self.target.type == "number":
            return float(trained.mean())
        return int(np.bincount(trained.astype(int)).argmax())

    def samples(self) -> pl.DataFrame:
        """Return the stored columns of `rows`, with the verdicts of the run's or default labels."""
        labels = self.snapshot.labels_like(self.run.spec.labels)
        labels = labels if labels in label_set_names(self.snapshot.files) else ""
        stored = self.snapshot.labelled_for_run(labels).drop("prompt_ids", "split")
        keys = self.rows.lazy().select(*schema.ANSWER_KEY, "split")
        return keys.join(stored, schema.ANSWER_KEY, "left", maintain_order="left").collect()


def _tested(all_rows: pl.DataFrame) -> pl.DataFrame:
    return all_rows.filter(split="test").drop_nulls("target_value")


def _probes(run: ProbeRun) -> pl.DataFrame:
    return run.metrics().drop("^test_.*$")


def own_target_test(snapshot: Snapshot, run: ProbeRun, target: Target) -> TargetTest:
    """Return the run's own test rows, with its saved predictions."""
    require_test_rows(snapshot, run)
    saved, places = run.predictions(), run.places_in("test")
    scores, ranking = (
        np.stack([row.to_numpy()[places] for row in saved[name]])
        for name in ("scores", "logits" if target.type == "binary" else "scores")
    )
    return TargetTest(run, target, snapshot, run.all_rows, _probes(run), scores, ranking)


def transfer_target_test(
    snapshot: Snapshot, run: ProbeRun, target: Target, other: Snapshot
) -> TargetTest:
    """Apply the probes to another store's test rows, except the questions that the run has seen."""
    stored = other.samples.select(*schema.ANSWER_KEY, "group", "split").with_row_index("place")
    seen = run.rows.filter(pl.col("split") != "test")
    all_rows = stored.collect().hstack(target_of_other_store(other, run, target))
    all_rows = all_rows.filter(split="test", draw=0).join(
        seen, "group", "anti", maintain_order="left"
    )
    places = _tested(all_rows)["place"].to_numpy()
    if not len(places):
        raise DataError(
            f"The store {other.files.location} has no test row with a new question and a value of "
            f"the target '{target.name}' that the run knows; test on another store."
        )
    read, outputs = store_reader(other, places), dict[str, np.ndarray]()
    for saved in saved_probes(snapshot.manifest, run):
        if usable := saved.only(saved.names_within(other.arrays)):
            logits = usable.logits(read)
            values = logits.argmax(1) if target.type == "multiclass" else logits
            outputs |= zip(usable.group.names, values.float().numpy(), strict=True)
    probes = _probes(run)
    is_applied = [name in outputs for name in probe_names(probes)]
    if not all(is_applied):
        reason = (
            f"{other.files.location} lacks their sites, or they are scikit-learn estimators, whose "
            "weights are not saved."
        )
        if not outputs:
            raise DataError(f"None of the run's probes can be applied: {reason}")
        message = f"Left out {is_applied.count(False):,} probes: {reason}"
        warnings.warn(message, ProbestackWarning, stacklevel=3)
    probes = probes.filter(pl.Series(is_applied))
    ranking = np.stack([outputs[name] for name in probe_names(probes)])
    scores = sigmoid(ranking) if target.type == "binary" else ranking
    return TargetTest(run, target, other, all_rows, probes, scores, ranking)
