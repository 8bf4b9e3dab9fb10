"""Implement OPERA (Huang et al., 2024): beam search with an over-trust penalty and rollback."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from probestack.engine.backends.base import Backend, Step
from probestack.engine.batch import Batch
from probestack.engine.capture import NOTHING
from probestack.engine.decoders.base import Decoder
from probestack.engine.logits import distributions
from probestack.engine.loop import Engine, Generation, OnRowsDone
from probestack.engine.requests import Answer, Request, StopCriteria
from probestack.engine.rows import Row


@dataclass
class SearchSettings:
    """The settings of the search. The defaults are the paper's."""

    strength: float
    """The weight of the penalty. At zero nothing is rolled back, which leaves plain beam search."""
    beams: int
    """The number of beams, and also of each beam's candidates."""
    scale: float = 50.0
    window: int = 20
    repeats: int = 15
    """The search rolls back to a column that is over-trusted this often within the window."""
    max_rollbacks: int = 5
    """The maximum number of times that the search rolls back to one position."""


@dataclass(frozen=True)
class TokenOutput:
    """The model's outputs at a sequence's newest token."""

    top_tokens: list[tuple[int, float]]
    """The likeliest next tokens, with their log-probabilities."""
    entropy: float
    attention: np.ndarray
    """The token's attention to each answer token so far."""


@dataclass(frozen=True)
class Beam:
    """A partial answer in the search."""

    answer: Answer
    output: TokenOutput
    slot: int
    """The slot in which the model has just read it."""
    score: float = 0.0
    ancestors: tuple["Beam", ...] = ()
    """The beams that it grew from. The one at index n has n tokens."""
    column: int = 0
    """The answer token that it over-trusts most."""


@dataclass(frozen=True)
class Candidate:
    """A token that may extend a beam."""

    beam: Beam
    token: int
    logprob: float


def over_trust(attention: Sequence[np.ndarray], settings: SearchSettings) -> tuple[float, int]:
    """Return the greatest product down a column of the window, and that column's answer index.

    Row i holds answer token i's attention to the answer tokens up to itself.
    """
    first = max(0, len(attention) - settings.window)
    products = np.ones(len(attention) - first)
    for row in attention[first:]:
        products[: len(row) - first] *= settings.scale * row[first:]
    return float(products.max()), first + int(products.argmax())


@dataclass
class Search:
    """The state of one question's search, apart from the model that feeds it."""

    settings: SearchSettings
    stop: StopCriteria
    best: Beam | None = None
    """The best of the beams whose answers have ended."""
    _tried: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    """For each position, the tokens after it that were rolled back."""
    _last_column: int = 0

    def candidates(self, beam: Beam, banned: Sequence[int] = ()) -> list[Candidate]:
        allowed = [option for option in beam.output.top_tokens if option[0] not in banned]
        return [Candidate(beam, *option) for option in allowed[: self.settings.beams]]

    def advance(
        self, read: Sequence[tuple[Candidate, TokenOutput, int]]
    ) -> list[tuple[Candidate, int]]:
        """Take the candidates that the model has read, and return the next ones.

        Each is returned with the slot that it continues.
        """
        by_beam = defaultdict(list)
        for each in read:
            by_beam[id(each[0].beam)].append(each)
        expanded = [beam for siblings in by_beam.values() for beam in self._expand(siblings)]
        kept = sorted(expanded, key=lambda beam: (-beam.score, beam.answer.ids))[
            : self.settings.beams
        ]
        ended = [beam for beam in (self.best, *kept) if beam and beam.answer.finish_reason]
        self.best = max(ended, key=lambda beam: beam.score, default=None)
        # Scores only fall, so a beam that is behind an ended answer cannot win.
        live = [beam for beam in kept if not self.best or beam.score > self.best.score]
        if live and (position := self._roll_back(live[0])) is not None:
            again = self.candidates(live[0].ancestors[position + 1], self._tried[position])
            return [(candidate, live[0].slot) for candidate in again]
        return [(candidate, beam.slot) for beam in live for candidate in self.candidates(beam)]

    def _expand(self, siblings: Sequence[tuple[Candidate, TokenOutput, int]]) -> list[Beam]:
        """Turn one beam's candidates into beams.

        The penalty redistributes the probability that those candidates have together.
        """
        parent = siblings[0][0].beam
        path = (*parent.ancestors, parent)
        earlier = [beam.output.attention for beam in path[1:]]
        over_trusts = [
            over_trust([*earlier, read.attention], self.settings) for _, read, _ in siblings
        ]
        logprobs = np.array([candidate.logprob for candidate, _, _ in siblings])
        penalties = self.settings.strength * np.array([trust for trust, _ in over_trusts])
        # Subtract the smallest penalty, since one can be so large that it swallows the logits.
        penalised = logprobs - (penalties - penalties.min())
        gains = penalised + (np.logaddexp.reduce(logprobs) - np.logaddexp.reduce(penalised))
        beams = []
        for (candidate, read, slot), gain, (_, column) in zip(
            siblings, gains, over_trusts, strict=True
        ):
            answer = parent.answer.copy()
            answer.extend(candidate.token, candidate.logprob, parent.output.entropy, self.stop)
            beams.append(Beam(answer, read, slot, parent.score + gain, path, column))
        return beams

    def _roll_back(self, beam: Beam) -> int | None:
        """Return the position to roll back to, if the beam keeps over-trusting one column."""
        settings = self.settings
        recent = [each.column for each in (*beam.ancestors[1:], beam)[-settings.window :]]
        ((column, count),) = Counter(recent).most_common(1)
        if not settings.strength or count < settings.repeats or column < self._last_column:
            return None
        for position in range(column, -1, -1):
            if len(self._tried[position]) < settings.max_rollbacks:
                self._tried[position].append(beam.answer.ids[position + 1])
                self._last_column = column
                return position
        return None


@dataclass
class Opera(SearchSettings, Decoder):
    """Search without capturing, since any beam may yet lose, and then read the winners again."""

    _weights: Tensor | None = field(default=None, init=False)

    @property
    def slots_per_request(self) -> int:
        return self.beams**2

    def generate(
        self, engine: Engine, requests: Sequence[Request], on_rows_done: OnRowsDone
    ) -> Generation:
        searches = [replace(each, captured=False) for each in requests]
        found = engine.capturing(NOTHING).generate(searches, self, on_rows_done)
        return engine.replay(requests, found.answers)

    def unmet_need(self, backend: Backend) -> str | None:
        if backend.gives_attention_weights:
            return None
        return "the packed engine, for the attention weights"

    @contextmanager
    def forward_hooks(self, backend: Backend, step: Step) -> Iterator[None]:
        step.keeps_weights = True
        yield
        self._weights = step.weights

    def advance(self, batch: Batch, logits: Tensor, stop: StopCriteria) -> None:
        outputs, slots_of = self._outputs(batch, logits), defaultdict(list)
        for slot, row in enumerate(batch.rows):
            slots_of[row.index].append(slot)
        rows, sources = [], []
        for slots in slots_of.values():
            for row, source in self._next_rows(batch, slots, outputs, stop):
                rows.append(row)
                sources.append(source)
        batch.reorder(rows, sources)

    def _next_rows(
        self, batch: Batch, slots: list[int], outputs: list[TokenOutput], stop: StopCriteria
    ) -> list[tuple[Row, int]]:
        """Return one question's next rows. A row's state is its search and its candidate."""
        first, row = slots[0], batch.rows[slots[0]]
        if row.state is None:
            search = Search(self, stop)
            upcoming = [
                (each, first) for each in search.candidates(Beam(Answer(), outputs[first], 0))
            ]
        else:
            search = row.state[0]
            upcoming = search.advance([(batch.rows[n].state[1], outputs[n], n) for n in slots])
        if upcoming:
            return [(_row_for(row, search, candidate), source) for candidate, source in upcoming]
        assert search.best
        return [(replace(row, answer=search.best.answer, n_fed=len(search.best.answer.ids)), first)]

    def _outputs(self, batch: Batch, logits: Tensor) -> list[TokenOutput]:
        logprobs, entropies = distributions(logits)
        best = logprobs.topk(self.beams + self.max_rollbacks)
        rows = zip(best.indices.tolist(), best.values.tolist(), entropies.tolist(), strict=True)
        return [
            TokenOutput(list(zip(tokens, top_logprobs, strict=True)), entropy, attention)
            for (tokens, top_logprobs, entropy), attention in zip(
                rows, self._attention(batch), strict=True
            )
        ]

    def _attention(self, batch: Batch) -> Iterator[np.ndarray]:
        """Yield each row's attention: its maximum over heads, normalised, and cut to the answer."""
        weights = np.empty((0, 0))
        if self._weights is not None:
            weights = self._weights.amax(1).double().cpu().numpy()
            weights /= weights.sum(1, keepdims=True)
        for slot, row in enumerate(batch.rows):
            start = len(batch.prefix.ids) + len(row.own_prompt)
            yield weights[slot, start : start + row.n_fed].copy() if row.n_fed else np.empty(0)


def _row_for(row: Row, search: Search, candidate: Candidate) -> Row:
    """Make a candidate's row. Even an end token is read, since its attention sets its penalty."""
    fed = candidate.beam.answer.copy()
    fed.append(candidate.token, candidate.logprob, candidate.beam.output.entropy)
    fed.provisional = False
    return replace(row, answer=fed, n_fed=len(fed.ids) - 1, state=(search, candidate))


DECODER = Opera
