"""Decode greedily in a batch that single requests join and leave while it runs."""

from bisect import insort
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from probestack.engine.loop import Engine
from probestack.engine.reading import read_prefix
from probestack.engine.requests import Answer, Request, StopCriteria
from probestack.engine.results import Generation, Results
from probestack.engine.rows import Prefix, Transcript
from probestack.engine.scheduler import Scheduler, Ticket
from probestack.engine.strategy import GREEDY


class OpenBatch:
    """A batch whose caller runs each step. All of its prompts begin with one prefix."""

    def __init__(self, engine: Engine, prefix: Prefix) -> None:
        self.engine, self.prefix, self._spec = engine, prefix, engine.spec.while_decoding
        self._scheduler = Scheduler(engine.backend, self._spec, engine.stop, engine.budget)

    @classmethod
    @torch.inference_mode()
    def after(cls, engine: Engine, prefix_ids: Sequence[int]) -> "OpenBatch":
        """Open a batch that reads these first tokens only once, if the back end can."""
        if not (prefix_ids and engine.backend.shares_prefix):
            return cls(engine, Prefix())
        return cls(engine, read_prefix(engine.backend, engine.spec, tuple(prefix_ids)))

    def suits(self, request: Request) -> bool:
        n_prefix, ids = len(self.prefix.ids), request.prompt_ids
        return len(ids) > n_prefix and tuple(ids[:n_prefix]) == self.prefix.ids

    def add(self, request: Request, stop: StopCriteria) -> Ticket:
        """Let a request that suits the batch join it. Its ticket is open until it is answered."""
        ticket = Ticket(Results(self._spec, [request]), GREEDY, self.prefix, 1, stop)
        # Those that join at one step enter in the back end's order, and share their first tokens.
        insort(self._scheduler.tickets, ticket, key=self._admission_order)
        return ticket

    def _admission_order(self, ticket: Ticket) -> tuple[int, list[int]]:
        own_prompt = ticket.results.requests[0].prompt_ids[len(self.prefix.ids) :]
        return self.engine.backend.sort_key(Transcript(own_prompt))

    @torch.inference_mode()
    def withdraw(self, ticket: Ticket) -> None:
        self._scheduler.withdraw(ticket)

    @torch.inference_mode()
    def step(self) -> None:
        self._scheduler.step()

    def growing_answers(self) -> Iterator[tuple[Ticket, Answer]]:
        return self._scheduler.growing_answers()

    @torch.inference_mode()
    def generation(self, tickets: Sequence[Ticket]) -> Generation:
        """Return what `Engine.generate` would have, for the requests of some answered tickets."""
        parts = [ticket.results.generation() for ticket in tickets]
        activations = {
            name: np.concatenate([part.activations[name] for part in parts])
            for name in parts[0].activations
        }
        joined = Generation([part.answers[0] for part in parts], activations)
        requests = [ticket.results.requests[0] for ticket in tickets]
        return self.engine.completed(requests, joined, self.prefix, GREEDY)
