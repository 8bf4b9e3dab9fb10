"""Read known tokens: one causal pass over each prompt with its answer, and no decoding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, islice, takewhile

import numpy as np
import torch
from torch import Tensor

from probestack.engine.backends.base import Backend, Step
from probestack.engine.capture import CaptureSpec
from probestack.engine.logits import run_step, run_up_to, token_statistics
from probestack.engine.memory import smaller_budget
from probestack.engine.positions import REDUCTIONS, AnswerParts, AnswerStates, PromptStates
from probestack.engine.requests import Answer, Budget, Request
from probestack.engine.results import Results
from probestack.engine.rows import Prefix, Transcript
from probestack.engine.strategy import Strategy
from probestack.models.checkpoint import is_out_of_memory
from probestack.sites import TOKENS

_Landmarks = tuple[int, AnswerParts]
"""The index of an answer's least likely token, and the ends of its parts."""


def read_prefix(backend: Backend, spec: CaptureSpec, ids: tuple[int, ...]) -> Prefix:
    """Read the tokens that all prompts begin with, and keep what the rows need of them."""
    step = backend.reading_step(Prefix(), [Transcript(ids)])
    step.prefix_cache = {}
    last, maximum = torch.empty(2, 1, spec.width, device=backend.model.device)
    with spec.recording(backend.model, step, last, maximum):
        _run_without_logits(backend, step, backend.architecture.n_layers - 1)
    return Prefix(ids, step.prefix_cache, maximum[0] if spec.needs_prompt_maximum else None)


def _run_without_logits(backend: Backend, step: Step, last_layer: int) -> None:
    run_up_to(backend.model, step, backend.architecture.block_inputs[last_layer].module)


@dataclass(frozen=True)
class Reading:
    """The reading of those requests of one call that have a given answer."""

    backend: Backend
    spec: CaptureSpec
    prefix: Prefix
    strategy: Strategy
    results: Results
    free_batch: Callable[[], bool] = bool
    """A function that frees any batch that is being decoded, and says whether there was one."""
    with_logits: bool = True
    """Whether the answers get log-probabilities and entropies. Without, a pass stops early."""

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
                if not (is_out_of_memory(error) and self.free_batch()):
                    budget = smaller_budget(error, budget, n_rows)
                continue
            del numbers[:n_rows]
            yield n_rows

    def _transcript(self, number: int) -> Transcript:
        request = self.results.requests[number]
        own_prompt = request.prompt_ids[len(self.prefix.ids) :]
        return Transcript(own_prompt, request.given_ids or (), request.context)

    def _state_bytes(self, transcript: Transcript) -> int:
        return 4 * self.spec.width * len(transcript.answer) + self.spec.slot_bytes

    def _affordable(self, waiting: Sequence[Transcript], budget: Budget) -> Iterator[Transcript]:
        """Yield the first transcripts whose states fit the budget together, and at least one."""
        totals = accumulate(map(self._state_bytes, waiting))
        n_fitting = len(list(takewhile(lambda total: total <= budget.slot_bytes, totals)))
        return islice(waiting, max(1, n_fitting))

    def _read(self, numbers: list[int], transcripts: list[Transcript], budget: Budget) -> None:
        step = self.backend.reading_step(self.prefix, transcripts)
        is_too_long = self._state_bytes(transcripts[0]) > budget.slot_bytes
        if is_too_long and TOKENS not in self.spec.positions:
            answers = self._score(step, numbers, transcripts, budget)
            self._reduce_in_hooks(step, numbers[0], answers[0])
        else:
            # The least likely token is known only after the pass, so every state is kept till then.
            states = torch.empty(len(step.scored_tokens), self.spec.width, device=step.ids.device)
            maxima = states.new_empty(len(numbers), self.spec.width)
            recording = self.spec.recording(self.backend.model, step, states, maxima)
            answers = self._score(step, numbers, transcripts, budget, recording)
            self._reduce_kept(numbers, answers, states, maxima)
        self.results.answers |= dict(zip(numbers, answers, strict=True))

    def _score(
        self,
        step: Step,
        numbers: list[int],
        transcripts: list[Transcript],
        budget: Budget,
        recording: AbstractContextManager[object] | None = None,
    ) -> list[Answer]:
        """Run the pass, and return the answers with their log-probabilities and entropies."""
        chunk_size = max(1, budget.prompt_tokens // 2)
        with recording or nullcontext(), self.strategy.steering_hooks(self.backend, step):
            if not self.with_logits:
                _run_without_logits(self.backend, step, self.spec.last_layer)
                return [Answer(list(each.answer), finish_reason="given") for each in transcripts]
            logits = run_step(self.backend.model, step, chunk_size)
        # A row's scored tokens are its prompt's last and its answer's. The very last predicts none.
        targets = step.ids.new_tensor(
            [token for each in transcripts for token in (*each.answer, 0)]
        )
        sizes, statistics = [len(each.answer) + 1 for each in transcripts], []
        starts = dict(zip(accumulate(sizes, initial=0), numbers, strict=False))
        for index, (chunk, tokens) in enumerate(
            zip(logits, targets.split(chunk_size), strict=True)
        ):
            statistics.append(token_statistics(chunk, tokens))
            offset = index * chunk_size
            for start in starts.keys() & range(offset, offset + len(chunk)):
                self.results.keep_watched(starts[start], chunk[start - offset])
        rows = torch.cat(statistics).cpu().split(sizes)
        return [_given_answer(row[:-1].numpy()) for row in rows]

    def _reduce_kept(
        self, numbers: list[int], answers: list[Answer], states: Tensor, maxima: Tensor
    ) -> None:
        sizes, requests = [len(answer.ids) + 1 for answer in answers], self.results.requests
        captured = [row for row, number in enumerate(numbers) if requests[number].captured]
        values = states.new_empty(len(numbers), len(self.spec.reductions), self.spec.width)
        rows = states.split(sizes)
        for row in captured:
            landmarks = self._landmarks(requests[numbers[row]], answers[row])
            self._reduce(rows[row], maxima[row], landmarks, values[row], slice(None))
        values = values.cpu()
        kept = states.cpu().split(sizes) if TOKENS in self.spec.positions else None
        for row in captured:
            self.results.keep_states(numbers[row], values[row], list(kept[row][1:]) if kept else [])

    def _reduce_in_hooks(self, step: Step, number: int, answer: Answer) -> None:
        """Read a row again whose states would not fit together, reducing one layer at a time."""
        if not (request := self.results.requests[number]).captured:
            return
        model, landmarks = self.backend.model, self._landmarks(request, answer)
        values = torch.empty(len(self.spec.reductions), self.spec.width, device=model.device)

        def reduce_layer(place: slice, states: Tensor) -> None:
            scored = step.scored(states).to(values)
            maximum = step.prompt_maxima(states).to(values)[0]
            self._reduce(scored, maximum, landmarks, values, place)

        watching = self.spec.watching(model, step, reduce_layer)
        with watching, self.strategy.steering_hooks(self.backend, step):
            _run_without_logits(self.backend, step, self.spec.last_layer)
        self.results.keep_states(number, values.cpu(), [])

    def _landmarks(self, request: Request, answer: Answer) -> _Landmarks:
        return _least_likely(request, answer), self.spec.parts_of(answer.ids)

    def _reduce(
        self, scored: Tensor, maximum: Tensor, landmarks: _Landmarks, values: Tensor, place: slice
    ) -> None:
        """Write a row's (position, feature) values, for the features at one place in its state."""
        if self.prefix.max_state is not None:
            maximum = maximum.maximum(self.prefix.max_state[place])
        prompt = PromptStates(scored[0], maximum)
        whole = AnswerStates(prompt, scored[1:], *landmarks)
        for value, name in zip(values[:, place], self.spec.reductions, strict=True):
            reduction = REDUCTIONS[name]
            value.copy_(reduction.whole(whole) if len(scored) > 1 else reduction.start(prompt))


def _given_answer(statistics: np.ndarray) -> Answer:
    tokens, logprobs, entropies = statistics.T
    ids = tokens.astype(int).tolist()
    return Answer(ids, logprobs.tolist(), entropies.tolist(), finish_reason="given")


def _least_likely(request: Request, answer: Answer) -> int:
    logprobs = answer.logprobs if request.given_logprobs is None else request.given_logprobs
    return int(np.argmin(logprobs)) if logprobs else 0
