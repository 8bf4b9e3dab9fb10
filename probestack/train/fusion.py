"""Fit the fused detectors: logistic regressions over pools of linear probes and answer scores.

The regression is fitted on the training rows, where each probe's score comes from a fold that left
the row out. It therefore never sees a score that was fitted to the row's own label. Validation rows
only calibrate it.
"""

from collections.abc import Sequence

import numpy as np

from probestack.methods.features import FUSED, named_logits, named_scores
from probestack.methods.rules import (
    DecisionRule,
    InputValues,
    at_rows,
    fit_logistic,
    run_answer_scores,
    stack_inputs,
)
from probestack.metrics import best_threshold
from probestack.sites import CONTEXT_ATTENTION, ArrayName
from probestack.store.run_specs import FusionBlock, ProbeBlock
from probestack.store.runs import OUT_OF_FOLD_FILE, ProbeRun
from probestack.store.snapshot import Snapshot

POOLED_SHARE = 0.1
FUSED_SCORES = ("PE", "LN-PE", "token-entropy", "length")
"""The answer scores that are fused.

The two probabilities are left out. They hardly vary among unlikely answers, so the weights fitted
to them would give extreme scores to a likely answer.
"""


def fuse(snapshot: Snapshot, run: ProbeRun, kind: str) -> tuple[DecisionRule, np.ndarray]:
    """Fit a fused detector, and return its rule with its logit for each of the run's rows."""
    labels = run.rows["hallucinated"].to_numpy()
    train, validation = run.places_in("train"), run.places_in("validation")
    all_answer_scores = run_answer_scores(snapshot, run)
    answer_inputs = {name: all_answer_scores[name] for name in FUSED_SCORES if kind == FUSED}
    values, out_of_fold = dict(answer_inputs), dict(at_rows(answer_inputs, train))
    pools: dict[ArrayName, list[str]] = {}
    for number, block in run.spec.probe_blocks.items():
        if is_fusion_input(block, kind):
            predictions = run.block_scores(number)
            values |= (scores := named_scores(predictions)) | named_logits(predictions)
            out_of_fold |= named_scores(run.block_scores(number, OUT_OF_FOLD_FILE))
            pools.setdefault(block.array, []).extend(scores)

    best = [best_probes(pool, out_of_fold, labels[train]) for pool in pools.values()]
    weights = fit_stack([*best, *([name] for name in answer_inputs)], out_of_fold, labels[train])
    n_probes = sum(map(len, best))
    read = f"and {len(answer_inputs)} answer scores" if answer_inputs else "of the prompt alone"
    description = f"{n_probes:,} probe{'s' * (n_probes > 1)} {read}"
    rule = _calibrated(description, weights, at_rows(values, validation), labels[validation])
    return rule, rule.logits(values)


def best_probes(
    pool: Sequence[str], out_of_fold: InputValues, labels: np.ndarray, share: float = POOLED_SHARE
) -> list[str]:
    """Return the share of a pool's probes that has the lowest out-of-fold log loss."""
    losses = np.logaddexp(0, stack_inputs(pool, out_of_fold) * (1 - 2 * labels)).mean(1)
    return [pool[index] for index in np.sort(losses.argsort()[: max(1, round(share * len(pool)))])]


def fit_stack(
    pools: Sequence[Sequence[str]], out_of_fold: InputValues, labels: np.ndarray
) -> dict[str, float]:
    """Fit each input's weight. The probes of a pool share one, since they are highly correlated."""
    means = np.array([stack_inputs(pool, out_of_fold).mean(0) for pool in pools])
    weights, _ = fit_logistic(means, labels)
    return {name: w / len(pool) for pool, w in zip(pools, weights, strict=True) for name in pool}


def _calibrated(
    description: str, weights: dict[str, float], values: InputValues, labels: np.ndarray
) -> DecisionRule:
    """Fit a stack's slope, bias and threshold on validation rows.

    Probes that were fitted on all training rows are a little more confident than those of the
    folds, to which the weights were fitted.
    """
    raw = np.array(list(weights.values()))
    (slope,), bias = fit_logistic((raw @ stack_inputs(list(weights), values))[None], labels)
    rule = DecisionRule(
        description=description,
        inputs=tuple(weights),
        combine="stack",
        weights=tuple(slope * raw),
        bias=bias,
    )
    return rule.model_copy(update={"threshold": float(best_threshold(rule.scores(values), labels))})


def needs_folds(run: ProbeRun, block: ProbeBlock) -> bool:
    """Return whether a block of this run keeps out-of-fold scores, to be fused."""
    return FusionBlock(kind=FUSED) in run.spec.blocks and is_fusion_input(block, FUSED)


def is_fusion_input(block: ProbeBlock, fusion: str) -> bool:
    """Return whether a fused detector reads this block.

    `fused` reads the linear probes of the whole answer, and `fused-early` those of the prompt.
    """
    if block.kind != "linear" or block.array.tokens_seen is not None:
        return False
    # The attention on the context is measured only once an answer is known.
    is_early = block.position == "prompt_last" and block.component != CONTEXT_ATTENTION
    return fusion == FUSED or is_early
