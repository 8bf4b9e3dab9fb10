"""The detection methods. Each makes a rule from the evidence, which is of validation rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from probestack.evaluate.evidence import Evidence
from probestack.extract.uncertainty.registry import SCORES
from probestack.metrics import best_threshold
from probestack.train.answer_scores import ANSWER_SCORES
from probestack.train.rules import Rule, fit_logit
from probestack.train.sites import AFTER_TOKENS, FUSED, FUSED_EARLY

Method = Callable[[Evidence], Rule | None]
"""None where the run lacks the probes that the method needs."""

BEST = (pl.col("validation_macro_f1") - pl.col("one_class")).arg_max()
"""Of some probes. One that predicts a single class is passed over, unless all of them do."""


def site_text(site: Mapping[str, Any]) -> str:
    if site["layer"] is None:
        return "all layers"
    return f"layer {site['layer']}" + ("" if site["head"] is None else f", head {site['head']}")


def _tuned(rule: Rule, evidence: Evidence) -> Rule:
    threshold = best_threshold(rule.scores(evidence.values), evidence.labels)
    return rule.model_copy(update={"threshold": float(threshold)})


def _calibrated(rule: Rule, evidence: Evidence) -> Rule:
    (slope,), bias = fit_logit(np.arcsinh(rule.scores(evidence.values))[None], evidence.labels)
    return rule.model_copy(update={"calibration": (float(slope), bias)})


def _best_of(probes: pl.DataFrame, description: str) -> Rule | None:
    """`description` may hold {component} and {position}."""
    if probes.is_empty():
        return None
    probe = probes.row(probes.select(BEST).item(), named=True)
    return Rule(
        description=f"{description.format_map(probe)} ({site_text(probe)})",
        inputs=(probe["name"],),
        threshold=probe["threshold"],
    )


def _layer_probes(evidence: Evidence, **more: Any) -> pl.DataFrame:
    return evidence.probes.filter(component="residual", position="last", **more)


def _ensemble(evidence: Evidence) -> pl.DataFrame:
    """Without the probes that predict one class for the whole validation set."""
    return _layer_probes(evidence, kind=evidence.kind, one_class=False)


def answer_score(evidence: Evidence, name: str) -> Rule:
    rule = Rule(description=ANSWER_SCORES[name].description, inputs=(name,))
    return _calibrated(_tuned(rule, evidence), evidence)


def sampling_score(evidence: Evidence, name: str) -> Rule | None:
    """From the validation rows that were scored."""
    scored = ~np.isnan(evidence.values.get(name, np.full(len(evidence.labels), np.nan)))
    if len(set(labels := evidence.labels[scored])) < 2:
        return None
    evidence = replace(evidence, values={name: evidence.values[name][scored]}, labels=labels)
    rule = Rule(description=SCORES[name].description, inputs=(name,))
    return _calibrated(_tuned(rule, evidence), evidence)


def last_layer_probe(evidence: Evidence, kind: str, description: str) -> Rule | None:
    return _best_of(_layer_probes(evidence, kind=kind, layer=evidence.last_layer), description)


def most_accurate(evidence: Evidence) -> Rule | None:
    return _best_of(_ensemble(evidence), "most accurate layer")


def most_confident(evidence: Evidence) -> Rule | None:
    if not (names := tuple(_ensemble(evidence)["name"])):
        return None
    description = f"most confident layer of {len(names)}"
    return _tuned(Rule(description=description, inputs=names, combine="surest"), evidence)


def majority_vote(evidence: Evidence) -> Rule | None:
    if (probes := _ensemble(evidence)).is_empty():
        return None
    rule = Rule(
        description=f"majority vote of the layers ({len(probes)})",
        inputs=tuple(probes["name"]),
        combine="vote",
        cuts=tuple(probes["threshold"]),
        # At the threshold counts as hallucinated, so a tie goes to that class.
        threshold=0.5,
    )
    return _calibrated(rule, evidence)


def best_site(evidence: Evidence, kind: str) -> Rule | None:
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


def choose_rules(evidence: Evidence, kinds: Sequence[str]) -> dict[str, Rule]:
    """The methods that the run allows, and under each kind's name its best site."""
    methods = METHODS | {kind: partial(best_site, kind=kind) for kind in kinds}
    return {name: rule for name, method in methods.items() if (rule := method(evidence))}


def main_method(names: Sequence[str]) -> str:
    """The one to headline and to export: by a fixed order, and never by its test figures."""
    of_probes = [name for name in reversed(names) if name not in {*ANSWER_SCORES, *SCORES}]
    return next(name for name in (FUSED, "MA", *of_probes, "PE") if name in names)
