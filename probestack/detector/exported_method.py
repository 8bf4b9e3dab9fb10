"""Take from a probe run the one method that a detector applies, with its figures."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from probestack.errors import ConfigError, listed
from probestack.evaluate.held_out import RunUnderTest
from probestack.evaluate.measures import compare_methods, compare_with_free
from probestack.evaluate.selection import main_method
from probestack.evaluate.spans.comparison import DETECTOR, measure_spans
from probestack.evaluate.spans.predictions import own_predictions
from probestack.evaluate.verdict import verdict
from probestack.methods.features import FUSED_EARLY
from probestack.methods.rules import ANSWER_SCORES, DecisionRule
from probestack.methods.scoring import SavedProbes, probes_named, saved_probes
from probestack.methods.spans.model import SpanModel, SpanRule
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import HELD_OUT_FILE, SPAN_BLOCK, is_span_run
from probestack.uncertainty.registry import SCORES


@dataclass(frozen=True)
class ExportedMethod:
    """A method with all that it has learnt. The fields are those of a detector's folder."""

    name: str
    rule: DecisionRule | SpanRule
    early_rule: DecisionRule | None
    probes: list[SavedProbes]
    validation: dict[str, np.ndarray]
    test_metrics: dict[str, Any]
    verdict: list[str]


def exported_method(snapshot: Snapshot, run: ProbeRun, name: str | None) -> ExportedMethod:
    """Return the named method of a run, or by default its main one."""
    if is_span_run(run):
        return _span_method(snapshot, run, _chosen(name or DETECTOR, [DETECTOR], run.name))
    tested = RunUnderTest.of(snapshot, run)
    return _answer_method(snapshot, tested, _chosen(name, list(tested.rules), run.name))


def _span_method(snapshot: Snapshot, run: ProbeRun, name: str) -> ExportedMethod:
    model = SpanModel.of_run(snapshot.manifest, run)
    held_out = run.read_table(run.spec.blocks.index(SPAN_BLOCK), HELD_OUT_FILE)
    validation = {
        "scores": held_out["probability"].to_numpy(),
        "labels": held_out["hallucinated"].to_numpy(),
    }
    measured = measure_spans(own_predictions(snapshot, run))
    return ExportedMethod(
        name, model.rule, None, model.probes, validation, measured.test_metrics, measured.verdict
    )


def _answer_method(snapshot: Snapshot, tested: RunUnderTest, name: str) -> ExportedMethod:
    """Take a method together with `fused-early` if the run has it, so decoding can be skipped."""
    if name in SCORES:
        raise ConfigError(f"A detector answers once, and '{name}' needs samples; export another.")
    rule, early_rule = tested.rules[name], tested.rules.get(FUSED_EARLY)
    if not rule.rises:
        raise ConfigError(
            f"On the validation rows, '{name}' does not rise with hallucination, so it would "
            "flag the wrong answers; export another method."
        )
    rules = {"scores": rule} | ({"early_scores": early_rule} if early_rule else {})
    inputs = {read for each in rules.values() for read in each.inputs}.difference(ANSWER_SCORES)
    probes = probes_named(saved_probes(snapshot.manifest, tested.run), inputs)
    if inputs != {probe for some in probes for probe in some.group.names}:
        raise ConfigError(
            f"The method '{name}' uses a scikit-learn estimator, which only a pickle could "
            "save; export another method."
        )
    validation = {key: each.scores(tested.validation.values) for key, each in rules.items()}
    if rule.has_logits(tested.validation.values):
        validation["logits"] = rule.logits(tested.validation.values)
    validation["labels"] = tested.validation.labels

    measured = compare_methods(tested.rules, tested.held_out)
    figures = measured.filter(method=name).drop("method", "description", "^over.*$")
    test_metrics = {"rows": len(tested.held_out.rows)} | figures.row(0, named=True)
    gains = compare_with_free(tested.rules, tested.held_out, tested.validation)
    sentences = verdict(measured.hstack(gains), name, tested)
    return ExportedMethod(name, rule, early_rule, probes, validation, test_metrics, sentences)


def _chosen(method: str | None, methods: list[str], run: str) -> str:
    if method is None:
        return main_method(methods)
    if (found := {name.lower(): name for name in methods}.get(method.lower())) is None:
        raise ConfigError(
            f"The probe run '{run}' has no method '{method}'; choose from {listed(methods, 30)}."
        )
    return found
