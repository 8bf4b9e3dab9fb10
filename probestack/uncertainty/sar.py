"""Compute TokenSAR, SentSAR and SAR, from Shifting Attention to Relevance (Duan et al., 2024)."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from probestack.models.pair_classifier import Pair
from probestack.uncertainty.base import Question, Sample, ScoreContext

_TAU = 0.001


def token_sar(questions: Sequence[Question], context: ScoreContext) -> list[float]:
    """Return the mean over the samples of their relevance-weighted token surprisals."""
    return [float(own.mean()) for own in _weighted_surprisals(questions, context)]


def sent_sar(questions: Sequence[Question], context: ScoreContext) -> list[float]:
    """Return the samples' mean surprisal, which is lowered where samples resemble each other."""
    surprisals = [np.array([each.surprisal for each in q.samples]) for q in questions]
    return _sentence_sar(questions, surprisals, context)


def sar(questions: Sequence[Question], context: ScoreContext) -> list[float]:
    """Compute SentSAR from the relevance-weighted surprisals of TokenSAR."""
    return _sentence_sar(questions, _weighted_surprisals(questions, context), context)


def _weighted_surprisals(questions: Sequence[Question], context: ScoreContext) -> list[np.ndarray]:
    """Average each sample's token surprisals, weighted by how much each token changes its
    meaning."""
    pairs = [
        [
            (q.with_question(s.text), q.with_question(rest))
            for s in q.samples
            for rest in without_each_token(s)
        ]
        for q in questions
    ]
    found = []
    for question, similarities in zip(questions, context.score_pairs(pairs), strict=True):
        ends = np.cumsum([len(sample.tokens) for sample in question.samples])
        relevances = np.split(1 - similarities[:, 0], ends[:-1])
        found.append(np.array(list(map(_weighted, question.samples, relevances))))
    return found


def _weighted(sample: Sample, relevances: np.ndarray) -> float:
    if not relevances.sum():
        return sample.mean_surprisal
    return float(np.average(sample.surprisals, weights=relevances))


def without_each_token(sample: Sample) -> list[str]:
    """Return the sample's text once for each token, with that token removed.

    Tokens are looked for in the text, since a token decoded alone may lose a space or a byte. A
    token that holds only part of a character stands for all the text between the whole tokens on
    either side of it. An empty token is a leading byte of the next one's character.
    """
    text, spans, end = sample.text, list[tuple[int, int]](), 0
    n_partial = n_empty = 0
    for token in sample.tokens:
        if not token:
            n_empty += 1
            continue
        if "\ufffd" in token:
            n_partial += 1
            continue
        word = token.strip()
        start = text.find(word, end)
        if start < 0:
            # This token runs on into the stop string, which the text does not hold.
            start, word = end, text[end:]
        spans += [(end, start)] * n_partial
        begins, end = start if n_partial else end, start + len(word)
        spans += [(begins, end)] * (n_empty + 1)
        n_partial = n_empty = 0
    spans += [(end, len(text))] * (n_partial + n_empty)
    return [(text[:start] + text[stop:]).strip() for start, stop in spans]


def _sentence_sar(
    questions: Sequence[Question], surprisals: Sequence[np.ndarray], context: ScoreContext
) -> list[float]:
    """Return the mean surprisal after adding to each sample's probability those of the others.

    Each of the others is weighted by its similarity to the sample.
    """
    scores = []
    for own, similarities in zip(
        surprisals, context.score_pairs(list(map(_sample_pairs, questions))), strict=True
    ):
        weights = np.zeros((len(own), len(own)))
        weights[np.triu_indices(len(own), 1)] = similarities[:, 0] / _TAU
        with np.errstate(divide="ignore"):
            logs = np.log(weights + weights.T + np.eye(len(own))) - own
        scores.append(float(-np.logaddexp.reduce(logs, axis=1).mean()))
    return scores


def _sample_pairs(question: Question) -> list[Pair]:
    """Pair the samples, each pair in sorted order so that the cache sees it in one order only."""
    texts = [question.with_question(question.said_by(sample)) for sample in question.samples]
    return [(min(pair), max(pair)) for pair in combinations(texts, 2)]
