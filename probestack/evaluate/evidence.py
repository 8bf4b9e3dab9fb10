"""What a detection method may look at. It holds no test row."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from probestack.extract.uncertainty.registry import SCORES
from probestack.store import schema
from probestack.store.runs import RULE_FILE, ProbeRun
from probestack.store.scores import read_scores
from probestack.store.snapshot import Snapshot
from probestack.train.answer_scores import run_answer_scores
from probestack.train.rules import Rule, Values, at_rows
from probestack.train.sites import named_scores, site_names


def run_values(snapshot: Snapshot, run: ProbeRun) -> Values:
    """Every probe's and score's value for each of the run's rows."""
    of_one_pass = named_scores(run.predictions()) | run_answer_scores(snapshot, run)
    return of_one_pass | sampling_scores(snapshot, run.rows)


def sampling_scores(snapshot: Snapshot, rows: pl.DataFrame) -> dict[str, np.ndarray]:
    """NaN for a row that was not scored."""
    keys = rows.select(schema.ANSWER_KEY)
    return {
        score.name: keys.join(score.table, schema.ANSWER_KEY, "left", maintain_order="left")[
            "score"
        ].to_numpy()
        for score in read_scores(snapshot.files)
        if score.name in SCORES
    }


@dataclass(frozen=True)
class Evidence:
    values: Values
    """For the validation rows."""
    labels: np.ndarray
    probes: pl.DataFrame
    """Each probe's `name`, site, threshold and validation metrics."""
    kind: str
    """The kind of probe whose layers are compared."""
    last_layer: int
    fused: dict[str, Rule]

    @classmethod
    def of(cls, snapshot: Snapshot, run: ProbeRun, values: Values) -> "Evidence":
        validation, blocks = run.places_in("validation"), run.spec.blocks
        probes = run.metrics().drop("^test_.*$").drop_nulls("component")
        return cls(
            values=at_rows(values, validation),
            labels=run.rows["hallucinated"].to_numpy()[validation],
            probes=probes.with_columns(name=pl.Series(site_names(probes))),
            kind=blocks[0].kind,
            last_layer=snapshot.manifest.model.n_layers - 1,
            fused={
                block.kind: Rule.model_validate_json(run.read_file(number, RULE_FILE))
                for number, block in enumerate(blocks)
                if not block.layers
            },
        )
