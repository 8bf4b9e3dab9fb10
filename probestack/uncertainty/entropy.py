"""Compute Monte-Carlo entropy and semantic entropy (Kuhn et al., 2023; Farquhar et al., 2024)."""

from collections.abc import Callable, Sequence

import numpy as np

from probestack.config.labels import Equivalence
from probestack.uncertainty.base import (
    CONTRADICTION,
    ENTAILMENT,
    NEUTRAL,
    Question,
    Score,
    ScoreContext,
)

Estimator = Callable[[np.ndarray, np.ndarray], float]
"""Estimates an entropy from each sample's log probability mass and its cluster number."""


def monte_carlo(questions: Sequence[Question], context: ScoreContext) -> list[float]:
    """Return the mean surprisal of each question's samples."""
    return [float(np.mean([each.surprisal for each in q.samples])) for q in questions]


def normalised_monte_carlo(questions: Sequence[Question], context: ScoreContext) -> list[float]:
    """Return the mean of the samples' surprisals, each divided by its number of tokens."""
    return [float(np.mean([each.mean_surprisal for each in q.samples])) for q in questions]


def semantic(estimator: Estimator) -> Score:
    """Make a score that clusters the samples by meaning and applies `estimator` to the clusters."""

    def score(questions: Sequence[Question], context: ScoreContext) -> list[float]:
        return [
            estimator(-np.array([each.mean_surprisal for each in question.samples]), clusters)
            for question, clusters in zip(questions, cluster(questions, context), strict=True)
        ]

    return score


def by_likelihood(log_masses: np.ndarray, clusters: np.ndarray) -> float:
    """Return the entropy of the clusters, weighting each by its samples' total mass."""
    logs = _cluster_log_masses(log_masses, clusters) - np.logaddexp.reduce(log_masses)
    return max(0.0, float(-np.exp(logs) @ logs))


def by_count(log_masses: np.ndarray, clusters: np.ndarray) -> float:
    """Return the entropy of the clusters, weighting each by its number of samples."""
    # The shares are sorted, so that equal counts give equal values to the last bit.
    shares = np.sort(np.bincount(clusters)) / len(clusters)
    return max(0.0, float(-shares @ np.log(shares)))


def by_kuhn(log_masses: np.ndarray, clusters: np.ndarray) -> float:
    """Return Kuhn et al.'s estimate, which is the mean of the clusters' negative log masses."""
    return float(-_cluster_log_masses(log_masses, clusters).mean())


def _cluster_log_masses(log_masses: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    return np.array([np.logaddexp.reduce(log_masses[clusters == n]) for n in np.unique(clusters)])


def cluster(questions: Sequence[Question], context: ScoreContext) -> list[np.ndarray]:
    """Return the cluster number of each sample of each question.

    The first sample without a cluster opens one, which takes the later samples that mean the same.
    All questions open their next cluster together, so that only the pairs that matter are
    classified, in large batches.
    """
    texts = [[q.with_question(q.said_by(each)) for each in q.samples] for q in questions]
    unclustered = [list(dict.fromkeys(own)) for own in texts]
    cluster_of: list[dict[str, int]] = [{} for _ in questions]
    number = 0
    while any(unclustered):
        for found, own, equal in zip(
            cluster_of, unclustered, _equivalents(unclustered, context), strict=True
        ):
            found |= dict.fromkeys([*own[:1], *equal], number)
            own[:] = [text for text in own if text not in found]
        number += 1
    return [np.array([found[t] for t in own]) for found, own in zip(cluster_of, texts, strict=True)]


def _equivalents(unclustered: Sequence[Sequence[str]], context: ScoreContext) -> list[list[str]]:
    """Return, for each question, the texts that mean the same as its first text."""
    rule = context.equivalence
    forwards = context.score_pairs([[(own[0], text) for text in own[1:]] for own in unclustered])
    # The reverse pair is classified only where it can still change the outcome.
    candidates = [
        {
            text: forward
            for text, forward in zip(own[1:], logits.argmax(1), strict=True)
            if _are_equivalent(forward, ENTAILMENT, rule)
        }
        for own, logits in zip(unclustered, forwards, strict=True)
    ]
    backwards = context.score_pairs(
        [
            [(text, own[0]) for text in some]
            for own, some in zip(unclustered, candidates, strict=True)
        ]
    )
    return [
        [
            text
            for text, backward in zip(some, logits.argmax(1), strict=True)
            if _are_equivalent(some[text], backward, rule)
        ]
        for some, logits in zip(candidates, backwards, strict=True)
    ]


def _are_equivalent(forward: int, backward: int, rule: Equivalence) -> bool:
    """Decide from the NLI classes of a pair and of its reverse whether two texts mean the same."""
    if rule == "strict":
        return forward == backward == ENTAILMENT
    both_neutral = forward == backward == NEUTRAL
    return CONTRADICTION not in (forward, backward) and not (rule == "lenient" and both_neutral)
