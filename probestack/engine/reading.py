"""Read known tokens: one causal pass over each prompt with its answer, and no decoding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise, takewhile

import numpy as np
import torch
from torch import Tensor

from probestack.engine.backends.base import Backend
from probestack.engine.capture import CaptureSpec
from probestack.engine.logits import run_step, token_statistics
from probestack.engine.memory import smaller_budget
from probestack.engine.positions import REDUCTIONS, AnswerStates, PromptStates
from probestack.engine.requests import Answer, Budget, Request
from probestack.engine.results import Results
from probestack.engine.rows import Prefix, Transcript
from probestack.engine.strategy import Strategy
from probestack.sites import TOKENS


def read_prefix(backend: Backend, spec: CaptureSpec, ids: tuple[int, ...]) -> Prefix:
    """Read the tokens that all prompts begin with, and keep what the rows need of them."""
    step = backend.reading_step(Prefix(), [Transcript(ids)])
    step.prefix_cache = {}
    last, maximum = torch.empty(2, 1, spec.width, device=backend.model.device)
    with spec.recording(backend.model, step, last, maximum):
        run_step(backend.model, step, chunk_size=1)
    return Prefix(ids, step.prefix_cache, maximum[0] if spec.needs_prompt_maximum else None)


@dataclass(frozen=True)
class Reading:
    """The reading of those requests of one call that have a given answer."""

    backend: Backend
    spec: CaptureSpec
    prefix: Prefix
    strategy: Strategy
    results: Results

    def passes(self, budget: Budget) -> Iterator[int]:
        """Run one pass after another, and yield the number of requests that each has read."""
        transcripts = {n: self._transcript(n) for n in self.results.unanswered(given=True)}
        numbers = sorted(transcripts, key=lambda n: self.backend.sort_key(transcripts[n]))
        while numbers:
            waiting = [transcripts[number] for number in numbers[: max(1, budget.rows)]]
            n_rows = self.backend.n_to_read(self._affordable(waiting, budget), budget)
            try:
                self._read(numbers[:n_rows], waiting[:n_rows], budget)
            except (RuntimeError, MemoryError) as error:
                budget = smaller_budget(error, budget, n_rows)
                continue
            del numbers[:n_rows]
            yield n_rows

    def _transcript(self, number: int) -> Transcript:
        request = self.results.requests[number]
        return Transcript(request.prompt_ids[len(self.prefix.ids) :], request.given_ids or ())

    def _affordable(self, waiting: Sequence[Transcript], budget: Budget) -> Iterator[Transcript]:
        """Yield the first transcripts whose states fit the budget together, and at least one."""
        sizes = (4 * self.spec.width * len(each.answer) + self.spec.slot_bytes for each in waiting)
        fitting = takewhile(lambda total: total <= budget.slot_bytes, accumulate(sizes))
        return islice(waiting, max(1, len(list(fitting))))

    def _read(self, numbers: list[int], transcripts: list[Transcript], budget: Budget) -> None:
        model, step = self.backend.model, self.backend.reading_step(self.prefix, transcripts)
        states = torch.empty(len(step.scored_tokens), self.spec.width, device=model.device)
        maxima = states.new_empty(len(numbers), self.spec.width)
        chunk_size = max(1, budget.prompt_tokens // 2)
        with (
            self.spec.recording(model, step, states, maxima),
            self.strategy.steering_hooks(self.backend, step),
        ):
            logits = run_step(model, step, chunk_size)
        if self.prefix.max_state is not None:
            torch.maximum(maxima, self.prefix.max_state, out=maxima)
        # A row's scored tokens are its prompt's last and its answer's. The very last predicts none.
        targets = [token for each in transcripts for token in (*each.answer, 0)]
        chunks = zip(
            logits, torch.tensor(targets, device=model.device).split(chunk_size), strict=True
        )
        statistics = torch.cat([token_statistics(*chunk) for chunk in chunks]).cpu().numpy()
        bounds = pairwise(accumulate((len(each.answer) + 1 for each in transcripts), initial=0))
        spans = {number: slice(*bound) for number, bound in zip(numbers, bounds, strict=True)}
        answers = {number: _given_answer(statistics[span][:-1]) for number, span in spans.items()}
        self._keep_states(spans, answers, states, maxima)
        self.results.answers |= answers

    def _keep_states(
        self, spans: dict[int, slice], answers: dict[int, Answer], states: Tensor, maxima: Tensor
    ) -> None:
        values = states.new_empty(len(spans), len(self.spec.reductions), self.spec.width)
        requests = self.results.requests
        captured = [(row, number) for row, number in enumerate(spans) if requests[number].captured]
        for row, number in captured:
            own = states[spans[number]]
            prompt = PromptStates(own[0], maxima[row])
            whole = AnswerStates(prompt, own[1:], _least_likely(requests[number], answers[number]))
            for value, name in zip(values[row], self.spec.reductions, strict=True):
                reduction = REDUCTIONS[name]
                value.copy_(reduction.whole(whole) if len(own) > 1 else reduction.start(prompt))
        values = values.cpu()
        token_states = states.cpu() if TOKENS in self.spec.positions else torch.empty(0)
        for row, number in captured:
            self.results.keep_states(number, values[row], list(token_states[spans[number]][1:]))


def _given_answer(statistics: np.ndarray) -> Answer:
    tokens, logprobs, entropies = statistics.T
    ids = tokens.astype(int).tolist()
    return Answer(ids, logprobs.tolist(), entropies.tolist(), finish_reason="given")


def _least_likely(request: Request, answer: Answer) -> int:
    logprobs = answer.logprobs if request.given_logprobs is None else request.given_logprobs
    return int(np.argmin(logprobs)) if answer.ids else 0
