"""Monte-Carlo entropy, and semantic entropy (Kuhn et al., 2023; Farquhar et al., 2024)."""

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
"""From the samples' log masses and their clusters."""


def monte_carlo(questions: Sequence[Question], setting: ScoreContext) -> list[float]:
    return [float(np.mean([each.surprisal for each in q.samples])) for q in questions]


def normalised_monte_carlo(questions: Sequence[Question], setting: ScoreContext) -> list[float]:
    return [float(np.mean([each.mean_surprisal for each in q.samples])) for q in questions]


def semantic(estimator: Estimator) -> Score:
    def score(questions: Sequence[Question], setting: ScoreContext) -> list[float]:
        return [
            estimator(-np.array([each.mean_surprisal for each in question.samples]), clusters)
            for question, clusters in zip(questions, cluster(questions, setting), strict=True)
        ]

    return score


def by_likelihood(log_masses: np.ndarray, clusters: np.ndarray) -> float:
    logs = _by_cluster(log_masses, clusters) - np.logaddexp.reduce(log_masses)
    return max(0.0, float(-np.exp(logs) @ logs))


def by_count(log_masses: np.ndarray, clusters: np.ndarray) -> float:
    # In order of size, so that equal counts give equal values to the last bit.
    shares = np.sort(np.bincount(clusters)) / len(clusters)
    return max(0.0, float(-shares @ np.log(shares)))


def by_kuhn(log_masses: np.ndarray, clusters: np.ndarray) -> float:
    return float(-_by_cluster(log_masses, clusters).mean())


def _by_cluster(log_masses: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    return np.array([np.logaddexp.reduce(log_masses[clusters == n]) for n in np.unique(clusters)])


def cluster(questions: Sequence[Question], setting: ScoreContext) -> list[np.ndarray]:
    """Each sample's cluster. The first that has none opens one, and takes the later equivalents.

    All questions open their next cluster together, so only the pairs that matter are read.
    """
    texts = [[q.stated(each.final) for each in q.samples] for q in questions]
    waiting = [list(dict.fromkeys(own)) for own in texts]
    cluster_of: list[dict[str, int]] = [{} for _ in questions]
    number = 0
    while any(waiting):
        for found, own, equal in zip(
            cluster_of, waiting, _equivalents(waiting, setting), strict=True
        ):
            found |= dict.fromkeys([*own[:1], *equal], number)
            own[:] = [text for text in own if text not in found]
        number += 1
    return [np.array([found[t] for t in own]) for found, own in zip(cluster_of, texts, strict=True)]


def _equivalents(waiting: Sequence[Sequence[str]], setting: ScoreContext) -> list[list[str]]:
    """For each question, the texts that mean the same as its first."""
    rule = setting.equivalence
    forwards = setting.ask([[(own[0], text) for text in own[1:]] for own in waiting])
    # The way back is read only where it can still make a difference.
    hopeful = [
        {
            text: there
            for text, there in zip(own[1:], logits.argmax(1), strict=True)
            if _same(there, ENTAILMENT, rule)
        }
        for own, logits in zip(waiting, forwards, strict=True)
    ]
    backwards = setting.ask(
        [[(text, own[0]) for text in some] for own, some in zip(waiting, hopeful, strict=True)]
    )
    return [
        [
            text
            for text, back in zip(some, logits.argmax(1), strict=True)
            if _same(some[text], back, rule)
        ]
        for some, logits in zip(hopeful, backwards, strict=True)
    ]


def _same(there: int, back: int, rule: Equivalence) -> bool:
    if rule == "strict":
        return there == back == ENTAILMENT
    both_neutral = there == back == NEUTRAL
    return CONTRADICTION not in (there, back) and not (rule == "lenient" and both_neutral)
