"""Define what the evaluations of all probe runs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import PurePosixPath

import polars as pl

from probestack.evaluate.table import ResultTable
from probestack.formats import printable
from probestack.methods.target_metrics import main_metric
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot


class RunResults(ABC):
    """A run's results as polars tables, computed on first use. Printing it gives them as text."""

    methods: pl.DataFrame
    statistics: pl.DataFrame
    breakdown: pl.DataFrame | None
    verdict: list[str]
    changes: pl.DataFrame | None = None

    def __init__(
        self, snapshot: Snapshot, run: ProbeRun, tested_on: Snapshot, labels: str, by: str | None
    ) -> None:
        self._snapshot, self._run, self._tested_on = snapshot, run, tested_on
        self.store = snapshot.files.location
        self.model = model_of(snapshot)
        self.tested_on = tested_on.files.location
        self.run = run.name
        self.labels = labels
        self.by = by
        self._metric = main_metric(run.target_type)
        target = run.spec.target
        self.target = target.name if target else None
        self.classes = target.classes if target else ()

    def __repr__(self) -> str:
        heading = f"{self.model}, probe run '{self.run}' in {self.store}"
        if self.tested_on != self.store:
            heading += f", tested on {self.tested_on}"
        opening = "\n".join(map(printable, [heading, *self.verdict]))
        return "\n\n".join([opening, *(table.text() for table in self._tables())])

    @cached_property
    def repeats(self) -> pl.DataFrame | None:
        """The main metric's spread over the run and its repeats on other splits, if it has any."""
        return self._spread(shuffles=False)

    @cached_property
    def shuffles(self) -> pl.DataFrame | None:
        """The main metric's spread over the control runs with shuffled labels, if there are any."""
        return self._spread(shuffles=True)

    @abstractmethod
    def _spread(self, shuffles: bool) -> pl.DataFrame | None:
        """Summarise each method's main metric over the shuffles, or else over the repeats."""

    @abstractmethod
    def _tables(self) -> Iterator[ResultTable]:
        """Yield the tables in the order in which they are printed."""


def tables_of(results: RunResults) -> Iterator[ResultTable]:
    """Yield an evaluation's tables in the order in which they are printed."""
    return results._tables()


def main_metric_of(results: RunResults) -> tuple[str, str]:
    """Return the column and the title of the figure that an evaluation leads with."""
    return results._metric


def sources_of(results: RunResults) -> tuple[Snapshot, ProbeRun, Snapshot]:
    """Return an evaluation's store, its run, and the store that it was tested on."""
    return results._snapshot, results._run, results._tested_on


def model_of(snapshot: Snapshot) -> str:
    return snapshot.manifest.recipe.model.name


def data_set_of(snapshot: Snapshot) -> str:
    """Return the name of the store's folder, which an experiment names after its data set."""
    return PurePosixPath(snapshot.files.location).name


def describe_run(results: RunResults) -> str:
    """Say which run and labels an evaluation used."""
    spec = results._run.spec.model_copy(update={"labels": results.labels})
    return f"Using the probe run '{results.run}' of {results.store}, and {spec.describe_labels()}."


def holdout_sentences(snapshot: Snapshot, run: ProbeRun, tested_on: Snapshot) -> list[str]:
    """Return a sentence if the test rows are those that the run held out by a condition."""
    condition = run.spec.settings.get("test_where") if tested_on is snapshot else None
    sentence = f"The test rows are those where {condition}; training saw none of their questions."
    return [sentence] if condition else []
