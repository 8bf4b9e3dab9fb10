"""Shifting attention to relevance (Duan et al., 2024): TokenSAR, SentSAR and SAR."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from probestack.models.pair_classifier import Pair
from probestack.uncertainty.base import Question, Sample, ScoreContext

_TAU = 0.001


def token_sar(questions: Sequence[Question], setting: ScoreContext) -> list[float]:
    return [float(own.mean()) for own in _weighted_surprisals(questions, setting)]


def sent_sar(questions: Sequence[Question], setting: ScoreContext) -> list[float]:
    surprisals = [np.array([each.surprisal for each in q.samples]) for q in questions]
    return _shifted(questions, surprisals, setting)


def sar(questions: Sequence[Question], setting: ScoreContext) -> list[float]:
    return _shifted(questions, _weighted_surprisals(questions, setting), setting)


def _weighted_surprisals(questions: Sequence[Question], setting: ScoreContext) -> list[np.ndarray]:
    """Each sample's surprisal, averaged over its tokens by how much each changes its meaning."""
    pairs = [
        [(q.stated(s.text), q.stated(rest)) for s in q.samples for rest in without_each_token(s)]
        for q in questions
    ]
    found = []
    for question, similarities in zip(questions, setting.ask(pairs), strict=True):
        ends = np.cumsum([len(sample.tokens) for sample in question.samples])
        relevances = np.split(1 - similarities[:, 0], ends[:-1])
        found.append(np.array(list(map(_weighted, question.samples, relevances))))
    return found


def _weighted(sample: Sample, relevances: np.ndarray) -> float:
    if not relevances.sum():
        return sample.mean_surprisal
    return float(np.average(sample.surprisals, weights=relevances))


def without_each_token(sample: Sample) -> list[str]:
    """Tokens are looked for in the text, since on their own they may lose a space or a byte.

    One that holds only part of a character stands for all that lies between its whole neighbours.
    """
    text, spans, end = sample.text, list[tuple[int, int]](), 0
    n_partial = 0
    for token in sample.tokens:
        if "\ufffd" in token:
            n_partial += 1
            continue
        word = token.strip()
        start = text.find(word, end)
        if start < 0:
            # It runs on into the stop string.
            start, word = end, text[end:]
        spans += [(end, start)] * n_partial
        begins, end = start if n_partial else end, start + len(word)
        spans.append((begins, end))
        n_partial = 0
    spans += [(end, len(text))] * n_partial
    return [(text[:start] + text[stop:]).strip() for start, stop in spans]


def _shifted(
    questions: Sequence[Question], surprisals: Sequence[np.ndarray], setting: ScoreContext
) -> list[float]:
    """Each sample's probability is raised by those of the others, as far as they resemble it."""
    scores = []
    for own, similarities in zip(
        surprisals, setting.ask(list(map(_pairs, questions))), strict=True
    ):
        weights = np.zeros((len(own), len(own)))
        weights[np.triu_indices(len(own), 1)] = similarities[:, 0] / _TAU
        with np.errstate(divide="ignore"):
            logs = np.log(weights + weights.T + np.eye(len(own))) - own
        scores.append(float(-np.logaddexp.reduce(logs, axis=1).mean()))
    return scores


def _pairs(question: Question) -> list[Pair]:
    """Each in alphabetical order, so that two answers are read once whichever came first."""
    texts = [question.stated(sample.final) for sample in question.samples]
    return [(min(pair), max(pair)) for pair in combinations(texts, 2)]
