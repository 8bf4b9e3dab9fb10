"""Collect the answers and activations of one call, whose rows finish in any order."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from probestack.engine.capture import CaptureSpec
from probestack.engine.requests import Answer, Request
from probestack.sites import TOKENS, Activations, ArrayName


@dataclass(frozen=True)
class Generation:
    """The answers to all requests, and the activations of the captured ones, in request order."""

    answers: list[Answer]
    activations: Activations
    watched_logprobs: Sequence[list[float]] = ()
    """The log-probabilities of `watched_ids`, for each request that has any."""


class Results:
    """The requests of one call, and what has been found for them so far."""

    def __init__(self, spec: CaptureSpec, requests: Sequence[Request]) -> None:
        self.requests, self._spec = requests, spec
        self.answers: dict[int, Answer] = {}
        captured = (number for number, request in enumerate(requests) if request.captured)
        self._row_of = dict(zip(captured, count()))
        self._values = torch.empty(len(self._row_of), len(spec.reductions), spec.width)
        self._token_states: dict[int, Sequence[Tensor]] = {}
        self._watched: dict[int, list[float]] = {}

    def unanswered(self, given: bool) -> list[int]:
        """Return the numbers of the unanswered requests that have a given answer, or have none."""
        return [
            number
            for number, request in enumerate(self.requests)
            if number not in self.answers and (request.given_ids is not None) == given
        ]

    def keep_states(self, number: int, values: Tensor, token_states: Sequence[Tensor]) -> None:
        """Keep a captured request's (position, feature) values and its answer tokens' states."""
        self._values[self._row_of[number]] = values
        self._token_states[number] = token_states

    def keep_watched(self, number: int, logits: Tensor) -> None:
        """Keep what a request watches of the (vocabulary,) logits that follow its prompt."""
        if ids := list(self.requests[number].watched_ids):
            self._watched[number] = logits.log_softmax(-1)[ids].tolist()

    def generation(self) -> Generation:
        states = dict(zip(self._spec.reductions, self._values.unbind(1), strict=True))
        if TOKENS in self._spec.positions:
            tokens = [state[None] for n in self._row_of for state in self._token_states[n]]
            states[TOKENS] = torch.cat([torch.empty(0, self._spec.width), *tokens])
        activations: Activations = {
            ArrayName(component, position): part.numpy()
            for position, position_states in states.items()
            for component, part in self._spec.split(position_states).items()
        }
        answers = [self.answers[n] for n in range(len(self.requests))]
        return Generation(answers, activations, [self._watched[n] for n in sorted(self._watched)])
