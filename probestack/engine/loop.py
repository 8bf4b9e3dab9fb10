"""Offer the engine's two operations: generating answers, and reading answers that are known."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from probestack.engine.backends.base import Backend
from probestack.engine.backends.packing import n_shared
from probestack.engine.capture import CaptureChoice, CaptureSpec
from probestack.engine.memory import smaller_budget
from probestack.engine.reading import Reading, read_prefix
from probestack.engine.requests import Answer, Budget, Request, StopCriteria
from probestack.engine.results import Generation, Results
from probestack.engine.rows import Prefix
from probestack.engine.scheduler import Scheduler, Ticket
from probestack.engine.strategy import GREEDY, Strategy
from probestack.models.checkpoint import is_out_of_memory
from probestack.sites import Activations, ArrayName

__all__ = ["Engine", "Executor", "Generation", "OnRowsDone", "call_directly"]

OnRowsDone = Callable[[int], object]
"""A callback that takes the number of requests that have just been answered."""

Executor = Callable[..., Any]
"""A function that calls its first argument with the others, and never runs two calls at once."""

_MAX_UNSHARED_TOKENS = 16
"""The number of tokens that a call leaves out of its prefix, if that lets it join a batch."""


def call_directly(work: Callable[..., Any], *arguments: Any) -> Any:
    return work(*arguments)


class Engine:
    """One model with what to capture. It keeps the last shared prefix between calls.

    All work on the model goes through `executor`, a step at a time. With one that takes turns,
    several threads may call the engine at once, and their requests then share a batch.
    """

    def __init__(
        self,
        backend: Backend,
        spec: CaptureSpec,
        stop: StopCriteria,
        budget: Budget,
        executor: Executor = call_directly,
    ) -> None:
        self.backend, self.model = backend, backend.model
        self.spec, self.stop, self.budget = spec, stop, budget
        self.longest_prefix: int | None = None
        """A cap on the cached prefix, so that it can serve later calls with other questions."""
        self.scores_given_answers = True
        """Whether given answers get log-probabilities. Without, their pass stops early."""
        self._executor = executor
        self._scheduler = Scheduler(backend, spec.while_decoding, stop, budget)
        self._prefix = Prefix()
        self._variants: dict[object, Engine] = {}

    def capturing(self, choice: CaptureChoice) -> "Engine":
        """Return an engine for the same model that captures other activations."""
        spec = self.spec.selecting(choice)
        variant = Engine(self.backend, spec, self.stop, self.budget, self._executor)
        key = spec.components, spec.positions, *map(spec.layers_of, spec.components)
        return self._variants.setdefault(key, variant)

    def generate(
        self,
        requests: Sequence[Request],
        strategy: Strategy = GREEDY,
        on_rows_done: OnRowsDone = int,
    ) -> Generation:
        """Answer each request, capturing as the answer grows, or read the answer that it gives."""
        all_given = all(request.given_ids is not None for request in requests)
        spec = self.spec if all_given else self.spec.while_decoding
        results, prefix = Results(spec, requests), self._run(self._shared_prefix, requests)
        reading = Reading(self.backend, spec, prefix, strategy, results)
        self._read(replace(reading, with_logits=self.scores_given_answers), on_rows_done)
        if n_open := len(results.unanswered(given=False)):
            self._decode(Ticket(results, strategy, prefix, n_open), on_rows_done)
        return self.completed(requests, self._run(results.generation), prefix, strategy)

    def completed(
        self,
        requests: Sequence[Request],
        generation: Generation,
        prefix: Prefix,
        strategy: Strategy,
    ) -> Generation:
        """Add to finished answers the activations that only a further reading gives."""
        all_given = all(request.given_ids is not None for request in requests)
        answered = _teacher_forced(requests, generation.answers)
        activations = generation.activations | self._read_endings(answered, prefix)
        if self.spec.late_positions and not all_given:
            activations |= self._read_states(answered, self.spec.late_positions, prefix, strategy)
        return replace(generation, activations=activations)

    def read_states(self, requests: Sequence[Request]) -> Activations:
        """Capture the states of given answers, and stop at the last layer that is captured.

        No logits are made, so the position `least_likely` needs `given_logprobs`.
        """
        prefix = self._run(self._shared_prefix, requests)
        activations = self._read_states(requests, self.spec.positions, prefix, GREEDY)
        return activations | self._read_endings(requests, prefix)

    def replay(self, requests: Sequence[Request], answers: list[Answer]) -> Generation:
        """Capture the activations of answers that were found by other means."""
        return replace(self.generate(_teacher_forced(requests, answers)), answers=answers)

    def _run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return self._executor(torch.inference_mode()(work), *arguments)

    def _read(self, reading: Reading, on_rows_done: OnRowsDone = int) -> None:
        passes = replace(reading, free_batch=self._scheduler.free_batch).passes(self.budget)
        while n_read := self._run(lambda: next(passes, 0)):
            on_rows_done(n_read)

    def _decode(self, ticket: Ticket, on_rows_done: OnRowsDone) -> None:
        n_unreported = ticket.n_open
        try:
            self._executor(self._scheduler.tickets.append, ticket)
            while n_unreported:
                self._run(self._scheduler.step)
                n_done = n_unreported - ticket.n_open
                n_unreported -= n_done
                on_rows_done(n_done)  # Even with none done, this lets the caller cancel.
        finally:
            self._run(self._scheduler.withdraw, ticket)

    def _read_states(
        self,
        answered: Sequence[Request],
        positions: tuple[str, ...],
        prefix: Prefix,
        strategy: Strategy,
    ) -> Activations:
        spec = replace(self.spec, positions=positions)
        results = Results(spec, answered)
        self._read(Reading(self.backend, spec, prefix, strategy, results, with_logits=False))
        return self._run(results.generation).activations

    def _read_endings(self, answered: Sequence[Request], prefix: Prefix) -> Activations:
        """Read each answer again, for the positions that follow an ending such as "Yes"."""
        positions = [name for name in self.spec.positions if name in self.spec.endings]
        if not positions:
            return {}
        requests = [
            Request(
                [*each.prompt_ids, *(each.given_ids or ()), *self.spec.endings[name]],
                [],
                context=each.context,
            )
            for each in answered
            for name in positions
        ]
        after_endings = self._read_states(requests, ("prompt_last",), prefix, GREEDY)
        return {
            ArrayName(array.component, name): states[index :: len(positions)]
            for array, states in after_endings.items()
            for index, name in enumerate(positions)
        }

    def _shared_prefix(self, requests: Sequence[Request]) -> Prefix:
        ids = self._prefix_ids(requests) if self.backend.shares_prefix and requests else ()
        while ids != self._prefix.ids:
            try:
                self._prefix = read_prefix(self.backend, self.spec, ids) if ids else Prefix()
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self._scheduler.free_batch()):
                    smaller_budget(error, self.budget, n_requests=1)  # This raises.
        return self._prefix

    def _prefix_ids(self, requests: Sequence[Request]) -> tuple[int, ...]:
        # Compare tokens and not text, since a prefix that is tokenised alone may split differently.
        prompts = {
            tuple(ids)
            for r in requests
            for ids in (r.prompt_ids, r.unconditional_prompt_ids)
            if ids
        }
        own = next(iter(prompts))[: n_shared(*prompts)][: self.longest_prefix]
        if not self._scheduler.tickets:
            return own
        # Calls share a batch only if they have the same prefix. A lone prompt gains none from one.
        common = own[: n_shared((*own, 0), (*self._prefix.ids, 0))]
        is_cheap = len(prompts) == 1 or len(own) - len(common) <= _MAX_UNSHARED_TOKENS
        return common if is_cheap else own


def _teacher_forced(requests: Sequence[Request], answers: Sequence[Answer]) -> list[Request]:
    """Turn each captured request into one that is given its answer."""
    return [
        Request(
            request.prompt_ids,
            answer.ids,
            given_logprobs=answer.logprobs,
            watched_ids=request.watched_ids,
            context=request.context,
        )
        for request, answer in zip(requests, answers, strict=True)
        if request.captured
    ]
