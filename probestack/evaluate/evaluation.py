"""A probe run's methods and probes, measured on test rows."""

import warnings
from collections.abc import Iterator
from functools import cached_property

import polars as pl

from probestack.errors import ProbestackWarning
from probestack.evaluate.breakdown import break_down
from probestack.evaluate.companions import spread_over
from probestack.evaluate.costs import costs
from probestack.evaluate.measures import compare_methods, count_verdicts, measure_probes
from probestack.evaluate.methods import BEST, main_method
from probestack.evaluate.study import Study
from probestack.evaluate.trials import Trial
from probestack.evaluate.verdict import verdict
from probestack.extract.uncertainty.labels import ENTROPY_LABELLER
from probestack.extract.uncertainty.registry import SCORES
from probestack.store import schema
from probestack.store.reader import StoreLike, current_run, snapshot_of, warn_if_unfinished
from probestack.store.runs import main_runs
from probestack.train.rules import Rule
from probestack.train.sites import AFTER_TOKENS

_ARRAY = ["kind", "component", "position"]
_AFTER_TOKENS = pl.col("position").str.starts_with(AFTER_TOKENS)


class Evaluation:
    """Polars tables, each worked out when it is first read. Printing it gives them as text."""

    def __init__(self, study: Study, by: str | None = None) -> None:
        self._study = study
        self.store = study.snapshot.files.location
        self.model = study.snapshot.manifest.recipe.model.name
        self.tested_on = study.trial.snapshot.files.location
        self.run = study.run.name
        self.labels = study.trial.label_set
        self.by = by
        self.methods = _measured(study.rules, study.trial)
        self.verdict = verdict(
            self.methods,
            main_method(list(study.rules)),
            study.rules,
            study.trial,
            study.evidence.labels,
        )
        self.statistics = count_verdicts(study.trial)
        self.breakdown = None if by is None else break_down(study.rules, study.trial, by)

    def __repr__(self) -> str:
        from probestack.evaluate.tables import evaluation_text

        return evaluation_text(self)

    @cached_property
    def _probes(self) -> pl.DataFrame:
        applied = pl.col("name").is_in(list(self._study.trial.values))
        return self._study.evidence.probes.filter(applied)

    @cached_property
    def probes(self) -> pl.DataFrame:
        """Every probe, with its interval."""
        measured = measure_probes(self._probes, self._study.trial, intervals=True)
        return measured.select(*schema.SITE, "validation_auroc", "^auroc.*$", "macro_f1")

    @cached_property
    def sites(self) -> pl.DataFrame:
        """By kind, component and position: the site that is best on validation, and the mean."""
        asked = pl.col("kind").is_in(self._study.run.kinds)
        return self._best_and_mean(self._probes.filter(asked, ~_AFTER_TOKENS))

    @cached_property
    def tokens(self) -> pl.DataFrame | None:
        """The same by the answer tokens seen, from none where `prompt_last` was probed."""
        probes = self._probes.filter(kind=self._study.evidence.kind)
        if (after := probes.filter(_AFTER_TOKENS)).is_empty():
            return None
        before = probes.filter(component=after["component"][0], position="prompt_last")
        seen = pl.col("position").str.extract(r"(\d+)").cast(pl.Int64).fill_null(0)
        table = self._best_and_mean(pl.concat([before, after])).with_columns(seen.alias("position"))
        lengths = self._study.trial.values["length"]
        complete = pl.Series([(lengths <= count).mean() for count in table["position"]])
        return table.rename({"position": "tokens_seen"}).with_columns(share_complete=complete)

    @cached_property
    def costs(self) -> pl.DataFrame | None:
        """Where answers were sampled: each method's AUROC and passes, and any entropy probe's."""
        if not SCORES.keys() & self._study.rules.keys():
            return None
        tables = [self.methods, *_entropy_probe(self._study)]
        return pl.concat(each.select("method", "^auroc.*$", "^.*passes$") for each in tables)

    @cached_property
    def repeats(self) -> pl.DataFrame | None:
        return self._spread(shuffles=False)

    @cached_property
    def shuffles(self) -> pl.DataFrame | None:
        return self._spread(shuffles=True)

    def _spread(self, shuffles: bool) -> pl.DataFrame | None:
        study = self._study
        return spread_over(study.snapshot, study.run, shuffles) if study.is_plain else None

    def _best_and_mean(self, probes: pl.DataFrame) -> pl.DataFrame:
        trial = self._study.trial
        arrays = measure_probes(probes, trial, intervals=False).group_by(
            _ARRAY, maintain_order=True
        )
        best = arrays.agg(
            pl.col("name", "layer", "head", "threshold").get(BEST),
            sites=pl.len(),
            mean_auroc=pl.col("auroc").mean(),
            mean_macro_f1=pl.col("macro_f1").mean(),
        )
        return measure_probes(best, trial, intervals=True).drop("name", "threshold")


def _measured(rules: dict[str, Rule], trial: Trial) -> pl.DataFrame:
    return compare_methods(rules, trial).hstack(costs(rules, trial))


def _entropy_probe(study: Study) -> Iterator[pl.DataFrame]:
    """The main method of the newest other run on semantic entropy that has the same test."""
    snapshot, trial = study.snapshot, study.trial
    for run in reversed(main_runs(snapshot.files) if trial.snapshot is snapshot else []):
        if run.spec.labels != ENTROPY_LABELLER or run.name == study.run.name or run.open_blocks():
            continue
        if trial.rows.join(run.rows.filter(split="test"), schema.ANSWER_KEY, "anti").is_empty():
            with warnings.catch_warnings(action="ignore", category=ProbestackWarning):
                other = Study.of(snapshot, run, trial.label_set)
            if len(other.trial.rows) == len(trial.rows):
                rule = other.rules[main_method(list(other.rules))]
                yield _measured({"semantic-entropy-probe": rule}, other.trial)
                return


def study_of(evaluation: Evaluation) -> Study:
    return evaluation._study


def evaluate_probes(
    store: StoreLike,
    *,
    name: str | None = None,
    labels: str | None = None,
    on: StoreLike | None = None,
    by: str | None = None,
) -> Evaluation:
    """Compare the methods of a probe run on test rows. Nothing is retrained or chosen anew.

    Args:
        store: A store, or its path or URL.
        name: The probe run. By default the newest.
        labels: A label set to hold the scores against, in place of the run's.
        on: Another store of the same model, whose test rows take the place of the run's.
        by: A column, or an SQL expression over the samples, to break the AUROC down by.
    """
    snapshot, other = snapshot_of(store), None if on is None else snapshot_of(on)
    for each in filter(None, (snapshot, other)):
        warn_if_unfinished(each)
    return Evaluation(Study.of(snapshot, current_run(snapshot, name), labels, other), by)
