"""One question's OPERA search (Huang et al., 2024), apart from the model that feeds it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from probestack.extract.engine.answers import Answer, StopRule


@dataclass(frozen=True)
class Settings:
    strength: float = 1.0
    """Of the penalty. At zero there is no roll-back either, which leaves plain beam search."""
    beams: int = 5
    """Also each beam's candidates."""
    scale: float = 50.0
    window: int = 20
    repeats: int = 15
    """A column that is over-trusted so often within the window is rolled back to."""
    most_roll_backs: int = 5
    """To one position."""


@dataclass(frozen=True)
class Reading:
    """What the model made of a sequence's newest token."""

    options: list[tuple[int, float]]
    """The likeliest next tokens, with their log-probabilities."""
    entropy: float
    attention: np.ndarray
    """To each answer token so far."""


@dataclass(frozen=True)
class Beam:
    answer: Answer
    reading: Reading
    slot: int
    """Where the model has just read it."""
    score: float = 0.0
    ancestors: tuple["Beam", ...] = ()
    """Number n has n tokens."""
    column: int = 0


@dataclass(frozen=True)
class Candidate:
    beam: Beam
    token: int
    logprob: float


def over_trust(attention: Sequence[np.ndarray], settings: Settings) -> tuple[float, int]:
    """The greatest product down a column of the window, and that column's place in the answer.

    Row i holds answer token i's attention to the answer tokens up to itself.
    """
    first = max(0, len(attention) - settings.window)
    products = np.ones(len(attention) - first)
    for row in attention[first:]:
        products[: len(row) - first] *= settings.scale * row[first:]
    return float(products.max()), first + int(products.argmax())


@dataclass
class Search:
    settings: Settings
    rule: StopRule
    best: Beam | None = None
    """Of the answers that have ended."""
    _tried: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    """By position: the tokens after it that were rolled back."""
    _last_column: int = 0

    def candidates(self, beam: Beam, banned: Sequence[int] = ()) -> list[Candidate]:
        allowed = [option for option in beam.reading.options if option[0] not in banned]
        return [Candidate(beam, *option) for option in allowed[: self.settings.beams]]

    def advance(
        self, read: Sequence[tuple[Candidate, Reading, int]]
    ) -> list[tuple[Candidate, int]]:
        """From the candidates as read to the next ones, each with the slot that it continues."""
        by_beam = defaultdict(list)
        for each in read:
            by_beam[id(each[0].beam)].append(each)
        grown = [beam for siblings in by_beam.values() for beam in self._grow(siblings)]
        kept = sorted(grown, key=lambda beam: (-beam.score, beam.answer.ids))[: self.settings.beams]
        ended = [beam for beam in (self.best, *kept) if beam and beam.answer.finish_reason]
        self.best = max(ended, key=lambda beam: beam.score, default=None)
        # Scores only fall, so a beam that is behind an ended answer cannot win.
        live = [beam for beam in kept if not self.best or beam.score > self.best.score]
        if live and (position := self._roll_back(live[0])) is not None:
            again = self.candidates(live[0].ancestors[position + 1], self._tried[position])
            return [(candidate, live[0].slot) for candidate in again]
        return [(candidate, beam.slot) for beam in live for candidate in self.candidates(beam)]

    def _grow(self, siblings: Sequence[tuple[Candidate, Reading, int]]) -> list[Beam]:
        """The penalty shares out anew the probability that one beam's candidates have together."""
        parent = siblings[0][0].beam
        line = (*parent.ancestors, parent)
        earlier = [beam.reading.attention for beam in line[1:]]
        trusts = [over_trust([*earlier, read.attention], self.settings) for _, read, _ in siblings]
        logprobs = np.array([candidate.logprob for candidate, _, _ in siblings])
        penalties = self.settings.strength * np.array([trust for trust, _ in trusts])
        # From the least, since a penalty can be so large that it would swallow the logits.
        penalised = logprobs - (penalties - penalties.min())
        gains = penalised + (np.logaddexp.reduce(logprobs) - np.logaddexp.reduce(penalised))
        beams = []
        for (candidate, read, slot), gain, (_, column) in zip(siblings, gains, trusts, strict=True):
            answer = parent.answer.copy()
            answer.extend(candidate.token, candidate.logprob, parent.reading.entropy, self.rule)
            beams.append(Beam(answer, read, slot, parent.score + gain, line, column))
        return beams

    def _roll_back(self, beam: Beam) -> int | None:
        """The position of the last token to keep, if the beam keeps over-trusting one column."""
        settings = self.settings
        recent = [each.column for each in (*beam.ancestors[1:], beam)[-settings.window :]]
        ((column, count),) = Counter(recent).most_common(1)
        if not settings.strength or count < settings.repeats or column < self._last_column:
            return None
        for position in range(column, -1, -1):
            if len(self._tried[position]) < settings.most_roll_backs:
                self._tried[position].append(beam.answer.ids[position + 1])
                self._last_column = column
                return position
        return None
