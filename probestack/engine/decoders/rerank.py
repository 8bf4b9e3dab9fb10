"""Implement best-of-n reranking: sample several answers, and keep the one that scores best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from probestack.engine.capture import CaptureChoice
from probestack.engine.decoders.greedy import Sampling
from probestack.engine.loop import Engine, Generation, OnRowsDone
from probestack.engine.requests import Answer, Request
from probestack.sites import Activations

_CANDIDATES_AT_ONCE = 256


class AnswerScorer(Protocol):
    """The part of a detector that reranking needs."""

    @property
    def capture(self) -> CaptureChoice:
        """The activations that it reads."""

    def scores(
        self, activations: Activations, layers: Sequence[int], answers: Sequence[Answer]
    ) -> np.ndarray:
        """Score each answer. A higher score means that it is more likely hallucinated."""


@dataclass
class Rerank(Sampling):
    """A decoder whose main answer is the sampled answer that a detector trusts most."""

    samples: int
    scorer: AnswerScorer

    @property
    def own_capture(self) -> CaptureChoice:
        return self.scorer.capture

    def generate(
        self, engine: Engine, requests: Sequence[Request], on_rows_done: OnRowsDone
    ) -> Generation:
        """Answer each question's main request and then its samples, which come in that order."""
        sampler = engine.capturing(self.own_capture)
        draws = [replace(each, captured=True) for each in requests if each.seed is not None]
        step = self.samples * max(1, _CANDIDATES_AT_ONCE // self.samples)
        answers = []
        for start in range(0, len(draws), step):
            sampled = sampler.generate(draws[start : start + step], self, on_rows_done)
            scores = self.scorer.scores(sampled.activations, sampler.spec.layers, sampled.answers)
            for first in range(0, len(scores), self.samples):
                question = slice(first, first + self.samples)
                candidates = sampled.answers[question]
                answers += [candidates[scores[question].argmin()], *candidates]
            on_rows_done(len(scores) // self.samples)
        return engine.replay(requests, answers)


DECODER = Rerank
