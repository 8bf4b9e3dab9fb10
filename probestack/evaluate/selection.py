"""What a detection method may look at. It holds no test row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from probestack.methods.features import FUSED, FUSED_EARLY, named_scores, probe_names
from probestack.methods.rules import (
    ANSWER_SCORES,
    DecisionRule,
    InputValues,
    at_rows,
    fit_logit,
    run_answer_scores,
)
from probestack.metrics import best_threshold
from probestack.sites import AFTER_TOKENS, describe_layer_and_head
from probestack.store import schema
from probestack.store.derived import read_scores
from probestack.store.runs import RULE_FILE, ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.uncertainty.registry import SCORES

BEST = (pl.col("validation_macro_f1") - pl.col("one_class")).arg_max()
"""Of some probes. One that predicts a single class is passed over, unless all of them do."""


def run_values(snapshot: Snapshot, run: ProbeRun) -> InputValues:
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
class ValidationData:
    values: InputValues
    """For the validation rows."""
    labels: np.ndarray
    probes: pl.DataFrame
    """Each probe's `name`, site, threshold and validation metrics."""
    kind: str
    """The kind of probe whose layers are compared."""
    last_layer: int
    fused: dict[str, DecisionRule]

    @classmethod
    def of(cls, snapshot: Snapshot, run: ProbeRun, values: InputValues) -> "ValidationData":
        validation, blocks = run.places_in("validation"), run.spec.blocks
        probes = run.metrics().drop("^test_.*$").drop_nulls("component")
        return cls(
            values=at_rows(values, validation),
            labels=run.rows["hallucinated"].to_numpy()[validation],
            probes=probes.with_columns(name=pl.Series(probe_names(probes))),
            kind=blocks[0].kind,
            last_layer=snapshot.manifest.model.n_layers - 1,
            fused={
                block.kind: DecisionRule.model_validate_json(run.read_file(number, RULE_FILE))
                for number, block in run.spec.fusion_blocks.items()
            },
        )


Method = Callable[[ValidationData], DecisionRule | None]
"""None where the run lacks the probes that the method needs."""


def _tuned(rule: DecisionRule, evidence: ValidationData) -> DecisionRule:
    threshold = best_threshold(rule.scores(evidence.values), evidence.labels)
    return rule.model_copy(update={"threshold": float(threshold)})


def _calibrated(rule: DecisionRule, evidence: ValidationData) -> DecisionRule:
    (slope,), bias = fit_logit(np.arcsinh(rule.scores(evidence.values))[None], evidence.labels)
    return rule.model_copy(update={"calibration": (float(slope), bias)})


def _best_of(probes: pl.DataFrame, description: str) -> DecisionRule | None:
    """`description` may hold {component} and {position}."""
    if probes.is_empty():
        return None
    probe = probes.row(probes.select(BEST).item(), named=True)
    site = describe_layer_and_head(probe["layer"], probe["head"])
    return DecisionRule(
        description=f"{description.format_map(probe)} ({site})",
        inputs=(probe["name"],),
        threshold=probe["threshold"],
    )


def _layer_probes(evidence: ValidationData, **more: Any) -> pl.DataFrame:
    return evidence.probes.filter(component="residual", position="last", **more)


def _ensemble(evidence: ValidationData) -> pl.DataFrame:
    """Without the probes that predict one class for the whole validation set."""
    return _layer_probes(evidence, kind=evidence.kind, one_class=False)


def answer_score(evidence: ValidationData, name: str) -> DecisionRule:
    rule = DecisionRule(description=ANSWER_SCORES[name].description, inputs=(name,))
    return _calibrated(_tuned(rule, evidence), evidence)


def sampling_score(evidence: ValidationData, name: str) -> DecisionRule | None:
    """From the validation rows that were scored."""
    scored = ~np.isnan(evidence.values.get(name, np.full(len(evidence.labels), np.nan)))
    if len(set(labels := evidence.labels[scored])) < 2:
        return None
    evidence = replace(evidence, values={name: evidence.values[name][scored]}, labels=labels)
    rule = DecisionRule(description=SCORES[name].description, inputs=(name,))
    return _calibrated(_tuned(rule, evidence), evidence)


def last_layer_probe(evidence: ValidationData, kind: str, description: str) -> DecisionRule | None:
    return _best_of(_layer_probes(evidence, kind=kind, layer=evidence.last_layer), description)


def most_accurate(evidence: ValidationData) -> DecisionRule | None:
    return _best_of(_ensemble(evidence), "most accurate layer")


def most_confident(evidence: ValidationData) -> DecisionRule | None:
    if not (names := tuple(_ensemble(evidence)["name"])):
        return None
    description = f"most confident layer of {len(names)}"
    return _tuned(DecisionRule(description=description, inputs=names, combine="surest"), evidence)


def majority_vote(evidence: ValidationData) -> DecisionRule | None:
    if (probes := _ensemble(evidence)).is_empty():
        return None
    rule = DecisionRule(
        description=f"majority vote of the layers ({len(probes)})",
        inputs=tuple(probes["name"]),
        combine="vote",
        cuts=tuple(probes["threshold"]),
        # At the threshold counts as hallucinated, so a tie goes to that class.
        threshold=0.5,
    )
    return _calibrated(rule, evidence)


def best_site(evidence: ValidationData, kind: str) -> DecisionRule | None:
    whole_answers = ~pl.col("position").str.starts_with(AFTER_TOKENS)
    probes = evidence.probes.filter(whole_answers, kind=kind)
    return _best_of(probes, "best site: {component}, {position}")


METHODS: dict[str, Method] = {
    "PE": partial(answer_score, name="PE"),
    "LP": partial(last_layer_probe, kind="linear", description="linear probe"),
    "NLP": partial(last_layer_probe, kind="saplma", description="SAPLMA's network"),
    "MA": most_accurate,
    "MC": most_confident,
    "MV": majority_vote,
    FUSED: lambda evidence: evidence.fused.get(FUSED),
    FUSED_EARLY: lambda evidence: evidence.fused.get(FUSED_EARLY),
    **{name: partial(answer_score, name=name) for name in ANSWER_SCORES},
    **{name: partial(sampling_score, name=name) for name in SCORES},
}


def choose_rules(evidence: ValidationData, kinds: Sequence[str]) -> dict[str, DecisionRule]:
    """The methods that the run allows, and under each kind's name its best site."""
    methods = METHODS | {kind: partial(best_site, kind=kind) for kind in kinds}
    return {name: rule for name, method in methods.items() if (rule := method(evidence))}


def main_method(names: Sequence[str]) -> str:
    """The one to headline and to export: by a fixed order, and never by its test figures."""
    of_probes = [name for name in reversed(names) if name not in {*ANSWER_SCORES, *SCORES}]
    return next(name for name in (FUSED, "MA", *of_probes, "PE") if name in names)
