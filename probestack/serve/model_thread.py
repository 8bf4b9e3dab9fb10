"""Run the model on one thread, where the answers of all requests share their batches."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import isfinite
from os.path import commonprefix
from queue import SimpleQueue
from threading import Thread
from typing import Any

import polars as pl

from probestack.detector.live import MODEL_LOCK, LiveDetector
from probestack.engine.open_batch import OpenBatch
from probestack.engine.reasoning import with_opening_marker
from probestack.engine.requests import Answer, Request, StopCriteria
from probestack.engine.results import Generation
from probestack.engine.scheduler import Ticket
from probestack.errors import ModelError
from probestack.models.prompts import PromptBuilder
from probestack.serve.errors import ApiError


@dataclass(frozen=True)
class Rated:
    """A finished answer, with its row of the detector's ratings."""

    answer: Answer
    rating: dict[str, Any]


@dataclass(eq=False)
class AnswerJob:
    """One answer to make or to read, and then to rate."""

    row: pl.DataFrame
    request: Request
    stop: StopCriteria
    report: Callable[[str | Rated | ApiError], object] = id
    """A callback for the outcome. If the job streams, it first gets the text as it grows."""
    streams: bool = False
    cancelled: bool = False
    """Whether nobody waits for it any more. Another thread sets this."""


@dataclass
class _Decoding:
    """A batch with the jobs that are in it."""

    batch: OpenBatch
    jobs: dict[Ticket, AnswerJob] = field(default_factory=dict)

    def add(self, job: AnswerJob) -> None:
        self.jobs[self.batch.add(job.request, job.stop)] = job


class ModelThread:
    """The thread that takes turns between a step of decoding and a pass over given answers."""

    def __init__(self, live: LiveDetector) -> None:
        self._live, self._engine = live, live.model.runner.engine
        self._inbox = SimpleQueue[Sequence[AnswerJob] | None]()
        self._to_read = deque[AnswerJob]()
        self._engine.longest_prefix = live.model.prompts.n_fixed_tokens
        prefixes = _prefixes(live.model.prompts) if self._engine.backend.shares_prefix else [()]
        with MODEL_LOCK:
            self._usual = [_Decoding(OpenBatch.after(self._engine, ids)) for ids in prefixes]
        self._retried: list[_Decoding] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = Thread(target=self._work, name="model", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._inbox.put(None)
            thread.join()

    def submit(self, jobs: Sequence[AnswerJob]) -> None:
        """Hand over jobs from any thread. They join the next step."""
        self._inbox.put(jobs)

    def _work(self) -> None:
        while self._take_jobs():
            with MODEL_LOCK:
                for decoding in self._busy():
                    self._decode(decoding)
                self._retried = [decoding for decoding in self._retried if decoding.jobs]
                self._read()

    def _busy(self) -> list[_Decoding]:
        return [decoding for decoding in (*self._usual, *self._retried) if decoding.jobs]

    def _take_jobs(self) -> bool:
        """Take what has arrived, waiting if there is nothing to do. Say whether to go on."""
        while not self._inbox.empty() or not (self._to_read or self._busy()):
            if (jobs := self._inbox.get()) is None:
                return False
            for job in jobs:
                if job.request.given_ids is None:
                    next(each for each in self._usual if each.batch.suits(job.request)).add(job)
                else:
                    self._to_read.append(job)
        return True

    def _decode(self, decoding: _Decoding) -> None:
        batch, jobs = decoding.batch, decoding.jobs
        try:
            for ticket in [ticket for ticket, job in jobs.items() if job.cancelled]:
                batch.withdraw(ticket)
                del jobs[ticket]
            batch.step()
            for ticket, answer in batch.growing_answers():
                if (job := jobs[ticket]).streams:
                    job.report(_settled_text(answer, job.stop, self._live.model.prompts))
        except BaseException as error:  # A panic in a library of Rust is no `Exception`.
            self._decode_apart(decoding, error)
            return
        tickets = {jobs.pop(ticket): ticket for ticket in list(jobs) if not ticket.n_open}
        self._rate(list(tickets), lambda some: self._finished(batch, [tickets[j] for j in some]))

    def _decode_apart(self, failed: _Decoding, error: BaseException) -> None:
        """Start a failed batch again in halves, until the job that is at fault fails alone."""
        jobs, prefix = list(failed.jobs.values()), failed.batch.prefix
        failed.batch, failed.jobs = OpenBatch(self._engine, prefix), {}
        if len(jobs) == 1:
            jobs[0].report(ApiError.of(error))
            return
        for half in jobs[::2], jobs[1::2]:
            self._retried.append(decoding := _Decoding(OpenBatch(self._engine, prefix)))
            for job in half:
                decoding.add(job)

    def _finished(self, batch: OpenBatch, tickets: list[Ticket]) -> Generation:
        return self._live.model.runner.with_markers(batch.generation(tickets))

    def _read(self) -> None:
        """Read one pass's worth of given answers, so that a long list holds up no stream."""
        jobs, n_tokens = [], 0
        while self._to_read and n_tokens < self._engine.budget.reading_tokens:
            if not (job := self._to_read.popleft()).cancelled:
                jobs.append(job)
                own_prompt = job.request.prompt_ids[self._engine.longest_prefix :]
                n_tokens += len(own_prompt) + len(job.request.given_ids or ())
        runner = self._live.model.runner
        self._rate(jobs, lambda some: runner.generate([job.request for job in some]))

    def _rate(
        self, jobs: list[AnswerJob], generation_of: Callable[[list[AnswerJob]], Generation]
    ) -> None:
        """Rate jobs together. After a failure, rate each half, so that only the culprit fails."""
        if not jobs:
            return
        try:
            results = self._rated(jobs, generation_of(jobs))
        except BaseException as error:
            if len(jobs) == 1:
                jobs[0].report(ApiError.of(error))
                return
        else:
            for job, result in zip(jobs, results, strict=True):
                job.report(result)
            return
        self._rate(jobs[::2], generation_of)
        self._rate(jobs[1::2], generation_of)

    def _rated(self, jobs: list[AnswerJob], generation: Generation) -> list[Rated]:
        rows, requests = pl.concat(job.row for job in jobs), [job.request for job in jobs]
        ratings = self._live.rate(self._live.model.answered(rows, requests, generation)).to_dicts()
        if not all(isfinite(rating["probability"]) for rating in ratings):
            raise ModelError("The model gave undefined values; use a wider dtype, such as float32.")
        return [Rated(*pair) for pair in zip(generation.answers, ratings, strict=True)]


def _prefixes(prompts: PromptBuilder) -> list[tuple[int, ...]]:
    """Return the first tokens of plain questions, of those with a context, and of any prompt.

    A batch has one prefix. With a batch for each of these, a request never waits for another
    batch to end, and one with a system turn of its own does not shorten the prefix of the others.
    """
    plain, with_context = prompts.encode([prompts.text("Who?"), prompts.text("Who?", "1")])
    fixed = plain[: prompts.n_fixed_tokens]
    shared = commonprefix([fixed, with_context])  # noqa: RUF071
    return list(dict.fromkeys([tuple(fixed), tuple(shared), ()]))


def _settled_text(answer: Answer, stop: StopCriteria, prompts: PromptBuilder) -> str:
    """Return the start of the response that an answer is sure to give."""
    text = answer.text if answer.finish_reason else stop.settled(stop.to_text(answer.ids))
    # Thinking gets a marker in front if it is never closed, so it is held back until it is.
    return text.strip() if with_opening_marker(prompts, text) == text else ""
