"""The fused detectors: a logistic regression over pools of linear probes and the answer's scores.

It is fitted on the training rows, where each probe's score comes from a fold that left the row
out. So it never sees a score that was fitted to its label. Validation rows only calibrate it.
"""

from collections.abc import Sequence

import numpy as np

from probestack.methods.features import FUSED, named_scores
from probestack.methods.rules import (
    DecisionRule,
    InputValues,
    at_rows,
    fit_logit,
    logits_of,
    run_answer_scores,
)
from probestack.metrics import best_threshold
from probestack.sites import ArrayName
from probestack.store.runs import OUT_OF_FOLD_FILE, ProbeBlock, ProbeRun
from probestack.store.snapshot import Snapshot

SHARE_POOLED = 0.1
FUSED_SCORES = ("PE", "LN-PE", "token-entropy", "length")
"""Not the two probabilities. Among unlikely answers they hardly vary, so the weights fitted to them
would run wild on a likely one."""


def fuse(snapshot: Snapshot, run: ProbeRun, kind: str) -> tuple[DecisionRule, np.ndarray]:
    """The rule, and its score for each of the run's rows."""
    labels = run.rows["hallucinated"].to_numpy()
    train, validation = run.places_in("train"), run.places_in("validation")
    every_score = run_answer_scores(snapshot, run)
    of_answers = {name: every_score[name] for name in FUSED_SCORES if kind == FUSED}
    values, out_of_fold = dict(of_answers), dict(at_rows(of_answers, train))
    pools: dict[ArrayName, list[str]] = {}
    for number, block in run.spec.probe_blocks.items():
        if feeds(block, kind):
            values |= (scores := named_scores(run.block_scores(number)))
            out_of_fold |= named_scores(run.block_scores(number, OUT_OF_FOLD_FILE))
            pools.setdefault(block.array, []).extend(scores)

    best = [best_share(pool, out_of_fold, labels[train]) for pool in pools.values()]
    weights = stack([*best, *([name] for name in of_answers)], out_of_fold, labels[train])
    n_probes = sum(map(len, best))
    read = f"and {len(of_answers)} answer scores" if of_answers else "of the prompt alone"
    description = f"{n_probes:,} probe{'s' * (n_probes > 1)} {read}"
    rule = _calibrated(description, weights, at_rows(values, validation), labels[validation])
    return rule, rule.scores(values)


def best_share(
    pool: Sequence[str], out_of_fold: InputValues, labels: np.ndarray, share: float = SHARE_POOLED
) -> list[str]:
    """The probes of least log loss."""
    losses = np.logaddexp(0, logits_of(pool, out_of_fold) * (1 - 2 * labels)).mean(1)
    return [pool[index] for index in np.sort(losses.argsort()[: max(1, round(share * len(pool)))])]


def stack(
    pools: Sequence[Sequence[str]], out_of_fold: InputValues, labels: np.ndarray
) -> dict[str, float]:
    """Each input's weight. The members of a pool share one, since they say much the same."""
    means = np.array([logits_of(pool, out_of_fold).mean(0) for pool in pools])
    weights, _ = fit_logit(means, labels)
    return {name: w / len(pool) for pool, w in zip(pools, weights, strict=True) for name in pool}


def _calibrated(
    description: str, weights: dict[str, float], values: InputValues, labels: np.ndarray
) -> DecisionRule:
    """The probes fitted on all the training rows are a little surer than those of the folds."""
    raw = np.array(list(weights.values()))
    (slope,), bias = fit_logit((raw @ logits_of(list(weights), values))[None], labels)
    rule = DecisionRule(
        description=description,
        inputs=tuple(weights),
        combine="stack",
        weights=tuple(slope * raw),
        bias=bias,
    )
    return rule.model_copy(update={"threshold": float(best_threshold(rule.scores(values), labels))})


def feeds(block: ProbeBlock, fusion: str) -> bool:
    """A fused detector reads what one pass over the whole answer, or the prompt alone, gives."""
    if block.kind != "linear" or block.array.tokens_seen is not None:
        return False
    return fusion == FUSED or block.position == "prompt_last"
