"""A probe run with its methods chosen, and the rows to test them on."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from probestack.errors import ProbestackWarning, listed
from probestack.evaluate.evidence import Evidence, run_values
from probestack.evaluate.methods import choose_rules
from probestack.evaluate.trials import Trial, own_trial, transfer_trial
from probestack.extract.uncertainty.registry import SCORES
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.train.rules import Rule


@dataclass(frozen=True)
class Study:
    """What an evaluation is made from."""

    snapshot: Snapshot
    run: ProbeRun
    evidence: Evidence
    rules: dict[str, Rule]
    trial: Trial

    @classmethod
    def of(
        cls,
        snapshot: Snapshot,
        run: ProbeRun,
        labels: str | None = None,
        on: Snapshot | None = None,
    ) -> "Study":
        values = run_values(snapshot, run)
        if on is None:
            trial = own_trial(snapshot, run, values, labels)
        else:
            trial = transfer_trial(snapshot, run, on, labels)
        evidence = Evidence.of(snapshot, run, values)
        rules = choose_rules(evidence, run.kinds)
        usable = {n: rule for n, rule in rules.items() if trial.values.keys() >= set(rule.inputs)}
        study = cls(snapshot, run, evidence, usable, trial)
        for message in study._omissions([name for name in rules if name not in usable]):
            warnings.warn(message, ProbestackWarning, stacklevel=3)
        return study

    def _omissions(self, lost: list[str]) -> Iterator[str]:
        if unscored := [n for n in SCORES if n in self.evidence.values and n not in self.rules]:
            yield (
                f"Left out {listed(unscored)}, for lack of scores on some test rows or on "
                "validation rows of both classes; `probestack score` adds them."
            )
        if n_lacking := len(set(self.evidence.probes["name"]).difference(self.trial.values)):
            lost = [name for name in lost if name not in SCORES]
            yield (
                f"Left out {n_lacking:,} probes{f', and so {listed(lost)}' if lost else ''}: "
                f"{self.trial.snapshot.files.location} lacks their sites, or they are scikit-learn "
                "estimators, whose weights are not saved."
            )

    @property
    def is_plain(self) -> bool:
        """Whether the run is tested on its own rows and labels."""
        return self.trial.snapshot is self.snapshot and self.trial.label_set == self.run.spec.labels
