"""Choose each detection method's decision rule on validation rows. No test row is used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from probestack.methods.features import FUSED, FUSED_EARLY, named_logits, named_scores, probe_names
from probestack.methods.rules import (
    ANSWER_SCORES,
    DecisionRule,
    InputValues,
    at_rows,
    fit_logistic,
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
"""The index of the best probe. One that predicts a single class is skipped, unless all do."""


def run_values(snapshot: Snapshot, run: ProbeRun) -> InputValues:
    """Return the value of every probe and score for each of the run's rows."""
    predictions = run.predictions()
    probes = named_scores(predictions) | named_logits(predictions)
    return probes | run_answer_scores(snapshot, run) | sampling_scores(snapshot, run.rows)


def sampling_scores(snapshot: Snapshot, rows: pl.DataFrame) -> dict[str, np.ndarray]:
    """Return the scores from sampled answers, with NaN for a row that was not scored."""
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
    """Everything that a method may use to choose its rule."""

    values: InputValues
    """The values of the probes and scores for the validation rows."""
    labels: np.ndarray
    probes: pl.DataFrame
    """Each probe's `name`, site, threshold and validation metrics."""
    kind: str
    """The kind of probe whose layers are compared."""
    last_layer: int
    fused: dict[str, DecisionRule]
    """The rules of the fused detectors, which were fitted during training."""

    @classmethod
    def of(cls, snapshot: Snapshot, run: ProbeRun, values: InputValues) -> "ValidationData":
        indices, blocks = run.places_in("validation"), run.spec.blocks
        probes = run.metrics().drop("^test_.*$").drop_nulls("component")
        return cls(
            values=at_rows(values, indices),
            labels=run.rows["hallucinated"].to_numpy()[indices],
            probes=probes.with_columns(name=pl.Series(probe_names(probes))),
            kind=blocks[0].kind,
            last_layer=snapshot.manifest.model.n_layers - 1,
            fused={
                block.kind: DecisionRule.model_validate_json(run.read_file(number, RULE_FILE))
                for number, block in run.spec.fusion_blocks.items()
            },
        )


Method = Callable[[ValidationData], DecisionRule | None]
"""A function that chooses a rule. It returns None if the run lacks the probes that it needs."""


def _tuned(rule: DecisionRule, validation: ValidationData) -> DecisionRule:
    threshold = best_threshold(rule.scores(validation.values), validation.labels)
    return rule.model_copy(update={"threshold": float(threshold)})


def _calibrated(rule: DecisionRule, validation: ValidationData) -> DecisionRule:
    (slope,), bias = fit_logistic(
        np.arcsinh(rule.scores(validation.values))[None], validation.labels
    )
    return rule.model_copy(update={"calibration": (float(slope), bias)})


def _best_of(probes: pl.DataFrame, description: str) -> DecisionRule | None:
    """Return the rule of the best probe. `description` may contain {component} and {position}."""
    if probes.is_empty():
        return None
    probe = probes.row(probes.select(BEST).item(), named=True)
    site = describe_layer_and_head(probe["layer"], probe["head"])
    return DecisionRule(
        description=f"{description.format_map(probe)} ({site})",
        inputs=(probe["name"],),
        threshold=probe["threshold"],
    )


def _layer_probes(validation: ValidationData, **more: Any) -> pl.DataFrame:
    return validation.probes.filter(component="residual", position="last", **more)


def _ensemble(validation: ValidationData) -> pl.DataFrame:
    """Return the layers' probes, except those that predict one class for all validation rows."""
    return _layer_probes(validation, kind=validation.kind, one_class=False)


def answer_score(validation: ValidationData, name: str) -> DecisionRule:
    rule = DecisionRule(description=ANSWER_SCORES[name].description, inputs=(name,))
    return _calibrated(_tuned(rule, validation), validation)


def sampling_score(validation: ValidationData, name: str) -> DecisionRule | None:
    """Tune and calibrate a sampling score on the validation rows that have it."""
    scored = ~np.isnan(validation.values.get(name, np.full(len(validation.labels), np.nan)))
    if len(set(labels := validation.labels[scored])) < 2:
        return None
    validation = replace(validation, values={name: validation.values[name][scored]}, labels=labels)
    rule = DecisionRule(description=SCORES[name].description, inputs=(name,))
    return _calibrated(_tuned(rule, validation), validation)


def last_layer_probe(
    validation: ValidationData, kind: str, description: str
) -> DecisionRule | None:
    return _best_of(_layer_probes(validation, kind=kind, layer=validation.last_layer), description)


def most_accurate(validation: ValidationData) -> DecisionRule | None:
    return _best_of(_ensemble(validation), "most accurate layer")


def most_confident(validation: ValidationData) -> DecisionRule | None:
    if not (names := tuple(_ensemble(validation)["name"])):
        return None
    description = f"most confident layer of {len(names)}"
    return _tuned(DecisionRule(description=description, inputs=names, combine="surest"), validation)


def majority_vote(validation: ValidationData) -> DecisionRule | None:
    if (probes := _ensemble(validation)).is_empty():
        return None
    rule = DecisionRule(
        description=f"majority vote of the layers ({len(probes)})",
        inputs=tuple(probes["name"]),
        combine="vote",
        cuts=tuple(probes["threshold"]),
        # A score at the threshold counts as hallucinated, so a tied vote goes to that class.
        threshold=0.5,
    )
    return _calibrated(rule, validation)


def best_site(validation: ValidationData, kind: str) -> DecisionRule | None:
    whole_answers = ~pl.col("position").str.starts_with(AFTER_TOKENS)
    probes = validation.probes.filter(whole_answers, kind=kind)
    return _best_of(probes, "best site: {component}, {position}")


METHODS: dict[str, Method] = {
    "PE": partial(answer_score, name="PE"),
    "LP": partial(last_layer_probe, kind="linear", description="linear probe"),
    "NLP": partial(last_layer_probe, kind="saplma", description="SAPLMA's network"),
    "MA": most_accurate,
    "MC": most_confident,
    "MV": majority_vote,
    FUSED: lambda validation: validation.fused.get(FUSED),
    FUSED_EARLY: lambda validation: validation.fused.get(FUSED_EARLY),
    **{name: partial(answer_score, name=name) for name in ANSWER_SCORES},
    **{name: partial(sampling_score, name=name) for name in SCORES},
}


def choose_rules(validation: ValidationData, kinds: Sequence[str]) -> dict[str, DecisionRule]:
    """Return the rule of each method that the run supports, and of each kind's best site."""
    methods = METHODS | {kind: partial(best_site, kind=kind) for kind in kinds}
    return {name: rule for name, method in methods.items() if (rule := method(validation))}


def main_method(names: Sequence[str]) -> str:
    """Pick the method to headline and export. The order is fixed, and ignores test results."""
    probe_methods = [name for name in reversed(names) if name not in {*ANSWER_SCORES, *SCORES}]
    return next(name for name in (FUSED, "MA", *probe_methods, "PE") if name in names)
