"""Fuse a run's token probes into a span detector.

Everything here is fitted to held-out scores, so no probe is trusted for labels that it has seen.
"""

from collections.abc import Iterable, Mapping
from itertools import product

import numpy as np
import polars as pl

from probestack.methods.features import probe_names
from probestack.methods.recalibration import Recalibration, logits_of
from probestack.methods.rules import sigmoid
from probestack.methods.scoring import saved_probes
from probestack.methods.spans.characters import TrueCharacters
from probestack.methods.spans.model import (
    Smoothing,
    SpanModel,
    SpanRule,
    peaks,
    stack_input,
    stacked,
)
from probestack.methods.spans.text import NEW_PHRASES, TOKEN_PROBABILITIES, AnswerText
from probestack.methods.spans.tokens import best_f1_threshold
from probestack.store import schema
from probestack.store.runs import RULE_FILE
from probestack.store.span_runs import HELD_OUT_FILE, RATINGS_FILE, SPAN_BLOCK, SPAN_RATINGS
from probestack.train.spans.rows import IS_FUSED, BlockResult, SpanRows
from probestack.train.spans.stack import fit_rising

_STACK_PENALTY = 1e-3
_LEAST_SLOPE = 0.01
_DEPTH_TOLERANCE = 0.005
"""Deeper layers take longer to reach, so they must lower the loss by more than this share."""

SMOOTHINGS = [
    Smoothing(sigma=sigma, sentence_share=share)
    for sigma, share in product((0, 1, 2, 4, 8), (0, 0.25, 0.5, 0.75))
]


def fuse_token_probes(rows: SpanRows) -> BlockResult:
    """Fit the rule, and rate all of the run's answers with it."""
    run, logits = rows.run, dict[str, np.ndarray]()
    depths = dict.fromkeys(NEW_PHRASES, 0)
    for number, block in run.spec.probe_blocks.items():
        [name] = probe_names(run.block_metrics(number))
        logits[name] = run.read_table(number, HELD_OUT_FILE)["logit"].to_numpy()
        depths[name] = 1 + block.layers[-1]
    depths |= dict.fromkeys(TOKEN_PROBABILITIES, 1 + rows.manifest.model.n_layers)
    text = AnswerText(pl.concat(part.table() for part in rows.where(IS_FUSED)))
    rule = fit_rule(text, logits, depths, run.spec.settings["fuse"])

    held_out = text.answers.hstack(rule.rate(text, logits))
    held_out = held_out.select(*schema.ANSWER_KEY, "store", "hallucinated", "probability")
    model = SpanModel.of(rule, saved_probes(rows.manifest, run))
    rated = model.rate_stored(rows.parts).sort("number")
    own = rated.filter(pl.col("store").is_null())
    details = {"kind": SPAN_BLOCK.kind, "threshold": rule.probability_threshold}
    of_all, of_held_out = (logits_of(each["probability"].to_numpy()) for each in (rated, held_out))
    return rows.results(of_all, of_held_out, details), {
        RULE_FILE: rule.model_dump_json().encode(),
        RATINGS_FILE: own.select(*schema.ANSWER_KEY, *SPAN_RATINGS),
        HELD_OUT_FILE: held_out,
    }


def fit_rule(
    text: AnswerText, logits: Mapping[str, np.ndarray], depths: Mapping[str, int], fuse: bool = True
) -> SpanRule:
    """Fit a rule to answers with true `spans`, and to their tokens' held-out logits by probe.

    `depths` names every possible input, with the number of layers that must run to give it.
    """
    tokens, spans = text.tokens, text.answers["spans"]
    inside, sizes = tokens.characters_in(spans), np.diff(tokens.ranges)[:, 0]
    inputs = {name: stack_input(name, text, logits) for name in depths}
    choices = _up_to_each_depth(depths, logits) if fuse else [[name] for name in logits]
    weights, bias = _best_stack(choices, inputs, inside > 0)
    fused = stacked(weights, bias, text, logits)
    smoothing = max(
        SMOOTHINGS, key=lambda each: _average_precision(each.apply(text, fused), inside, sizes)
    )
    by_token = smoothing.apply(text, fused)
    threshold = best_f1_threshold(by_token, inside, sizes)
    answer_weights, answer_bias, answer_threshold = _for_answers(
        spans, peaks(text, fused, by_token)
    )
    return SpanRule(
        weights=weights,
        bias=bias,
        smoothing=smoothing,
        token_threshold=threshold,
        span_calibration=_for_spans(text.answers, tokens.spans_above(by_token, threshold)),
        answer_weights=tuple(answer_weights),
        answer_bias=answer_bias,
        probability_threshold=answer_threshold,
    )


def _up_to_each_depth(depths: Mapping[str, int], probes: Iterable[str]) -> list[list[str]]:
    """List the inputs that are known at each probe's depth, and at last all of them."""
    limits = sorted({depths[name] for name in probes} | {max(depths.values())})
    return [[name for name in depths if depths[name] <= limit] for limit in limits]


def _best_stack(
    choices: list[list[str]], inputs: Mapping[str, np.ndarray], labels: np.ndarray
) -> tuple[dict[str, float], float]:
    """Fit a stack to each choice of inputs, and keep the first that is about as good as any."""
    fits = [
        fit_rising(np.array([inputs[name] for name in names]), labels, _STACK_PENALTY)
        for names in choices
    ]
    losses = np.array([loss for *_, loss in fits])
    chosen = int((losses <= (1 + _DEPTH_TOLERANCE) * losses.min()).argmax())
    weights, bias, _ = fits[chosen]
    return {name: float(w) for name, w in zip(choices[chosen], weights, strict=True) if w}, bias


def _average_precision(scores: np.ndarray, inside: np.ndarray, sizes: np.ndarray) -> float:
    """Return the average precision by characters. It is steadier than the best F1."""
    order = np.argsort(-scores, kind="stable")
    precisions = inside[order].cumsum() / np.maximum(1, sizes[order].cumsum())
    return float(precisions @ inside[order] / max(1, inside.sum()))


def _for_spans(answers: pl.DataFrame, found: pl.Series) -> Recalibration:
    """Fit the map from the found spans' mean probabilities to their true shares."""
    if not len(shares := TrueCharacters(answers).true_shares(found)):
        return Recalibration(slope=1, bias=0)
    logits = logits_of(found.explode(empty_as_null=False).struct["probability"].to_numpy())
    (slope,), bias, _ = fit_rising(logits[None], shares, 1 / len(shares), _LEAST_SLOPE)
    return Recalibration(slope=slope, bias=bias)


def _for_answers(spans: pl.Series, inputs: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return the weights and the bias of an answer's logit, and the threshold of its probability.

    That has the best F1 that the probabilities themselves expect. The best F1 by the labels of a
    few hundred answers would move with single ones.
    """
    labels = spans.list.len().to_numpy() > 0
    weights, bias, _ = fit_rising(inputs, labels, 1 / len(labels), _LEAST_SLOPE)
    probabilities = sigmoid(weights @ inputs + bias)
    return weights, bias, best_f1_threshold(probabilities, probabilities, np.ones(len(labels)))
