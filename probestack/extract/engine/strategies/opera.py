"""OPERA in the decoding loop: each candidate of each beam is a row, read one step ahead."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel

from probestack.extract.engine.answers import Answer, StopRule
from probestack.extract.engine.architectures import Architecture
from probestack.extract.engine.attention import Step
from probestack.extract.engine.batch import Batch, Row
from probestack.extract.engine.strategies.base import Strategy, distributions
from probestack.extract.engine.strategies.beams import Beam, Candidate, Reading, Search, Settings


class Opera(Strategy):
    """It finds answers and captures nothing: a row's states are of a beam that may yet lose."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.slots_per_request = settings.beams**2
        self._weights: Tensor | None = None

    @contextmanager
    def around_pass(
        self, model: PreTrainedModel, architecture: Architecture, step: Step
    ) -> Iterator[None]:
        step.watched_layer = architecture.n_layers - 1
        yield
        self._weights = step.weights

    def advance(self, batch: Batch, logits: Tensor, rule: StopRule) -> None:
        readings, slots_of = self._readings(batch, logits), defaultdict(list)
        for slot, row in enumerate(batch.rows):
            slots_of[row.index].append(slot)
        rows, sources = [], []
        for slots in slots_of.values():
            for row, source in self._next_rows(batch, slots, readings, rule):
                rows.append(row)
                sources.append(source)
        batch.regroup(rows, sources)

    def _next_rows(
        self, batch: Batch, slots: list[int], readings: list[Reading], rule: StopRule
    ) -> list[tuple[Row, int]]:
        """Of one question. A row's state is its search and its candidate."""
        first, row = slots[0], batch.rows[slots[0]]
        if row.state is None:
            search = Search(self.settings, rule)
            ahead = [
                (each, first) for each in search.candidates(Beam(Answer(), readings[first], 0))
            ]
        else:
            search = row.state[0]
            ahead = search.advance([(batch.rows[n].state[1], readings[n], n) for n in slots])
        if ahead:
            return [(_row_for(row, search, candidate), source) for candidate, source in ahead]
        assert search.best
        return [(replace(row, answer=search.best.answer, n_fed=len(search.best.answer.ids)), first)]

    def _readings(self, batch: Batch, logits: Tensor) -> list[Reading]:
        logprobs, entropies = distributions(logits)
        best = logprobs.topk(self.settings.beams + self.settings.most_roll_backs)
        facts = zip(best.indices.tolist(), best.values.tolist(), entropies.tolist(), strict=True)
        return [
            Reading(list(zip(tokens, chances, strict=True)), entropy, attention)
            for (tokens, chances, entropy), attention in zip(
                facts, self._attention(batch), strict=True
            )
        ]

    def _attention(self, batch: Batch) -> Iterator[np.ndarray]:
        """The maximum over the heads, made to sum to one, and then cut down to the answer."""
        peaks = np.empty((0, 0))
        if self._weights is not None:
            peaks = self._weights.amax(1).double().cpu().numpy()
            peaks /= peaks.sum(1, keepdims=True)
        for slot, row in enumerate(batch.rows):
            start = len(batch.prefix.ids) + len(row.own_prompt)
            yield peaks[slot, start : start + row.n_fed].copy() if row.n_fed else np.empty(0)


def _row_for(row: Row, search: Search, candidate: Candidate) -> Row:
    """Even an end token is read, since its penalty depends on where it attends."""
    fed = candidate.beam.answer.copy()
    fed.append(candidate.token, candidate.logprob, candidate.beam.reading.entropy)
    fed.provisional = False
    return replace(row, answer=fed, n_fed=len(fed.ids) - 1, state=(search, candidate))
