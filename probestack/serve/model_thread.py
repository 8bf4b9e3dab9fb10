"""Run the model on one thread, where the answers of all requests share their batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from math import isfinite
from os.path import commonprefix
from queue import Empty, SimpleQueue
from threading import Thread
from time import monotonic

import polars as pl

from probestack.detector.live import MODEL_LOCK, LiveDetector
from probestack.detector.model import Answered
from probestack.engine.open_batch import OpenBatch
from probestack.engine.scheduler import Ticket
from probestack.errors import ModelError
from probestack.models.prompts import PromptBuilder
from probestack.serve.errors import ApiError
from probestack.serve.jobs import AnswerJob, Rated
from probestack.serve.reading_queue import ReadingQueue

_WAITING_SHARE, _LONGEST_WAIT_SECONDS = 0.5, 0.2


class _Stopped(Exception):  # noqa: N818
    """The server has shut down."""


@dataclass
class _Decoding:
    """A batch with the jobs that are in it."""

    batch: OpenBatch
    jobs: dict[Ticket, AnswerJob] = field(default_factory=dict)

    def add(self, job: AnswerJob) -> None:
        try:
            self.jobs[self.batch.add(job.request, job.stop)] = job
        except Exception as error:  # If the thread ended, every request would wait for ever.
            job.report(ApiError.of(error))


class ModelThread:
    """The thread that takes turns between a step of decoding and a pass over given answers."""

    def __init__(self, live: LiveDetector) -> None:
        self._live, self._engine = live, live.model.runner.engine
        self._inbox = SimpleQueue[Sequence[AnswerJob] | None]()
        self._engine.longest_prefix = n_fixed = live.model.prompts.n_fixed_tokens
        self._engine.budget = budget = replace(self._engine.budget, rows=live.rows_at_once)
        self._to_read = ReadingQueue(budget.rows, budget.reading_tokens, n_fixed)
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
        with suppress(_Stopped):
            while True:
                while not (self._to_read or self._busy()):
                    self._take(timeout=None)
                self._take_arrived()
                started, n_before = monotonic(), self._n_jobs()
                with MODEL_LOCK:
                    for decoding in self._busy():
                        self._decode(decoding)
                    self._retried = [decoding for decoding in self._retried if decoding.jobs]
                    self._read()
                self._await_next_requests(n_before - self._n_jobs(), monotonic() - started)

    def _await_next_requests(self, n_finished: int, step_seconds: float) -> None:
        """Wait a little for the clients that have just been answered to ask again.

        Their requests would otherwise miss a step, and on a CPU much of a step's cost is the same
        for any number of rows. Sending and reading them would take the model's cores anyway.
        """
        n_running = sum(1 for each in self._busy() for _ in each.batch.growing_answers())
        if self._engine.model.device.type != "cpu" or self._n_jobs() > n_running:
            return
        deadline = monotonic() + min(_WAITING_SHARE * step_seconds, _LONGEST_WAIT_SECONDS)
        self._take_arrived()
        with suppress(Empty):
            while n_finished > 0:
                n_finished -= self._take(max(0, deadline - monotonic()))

    def _busy(self) -> list[_Decoding]:
        return [decoding for decoding in (*self._usual, *self._retried) if decoding.jobs]

    def _n_jobs(self) -> int:
        return len(self._to_read) + sum(len(decoding.jobs) for decoding in self._busy())

    def _take_arrived(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._take(timeout=None)

    def _take(self, timeout: float | None) -> int:
        """Take the jobs of the next request, and return their number."""
        if (jobs := self._inbox.get(timeout=timeout)) is None:
            raise _Stopped
        self._to_read.add([job for job in jobs if job.request.given_ids is not None])
        for job in jobs:
            if job.request.given_ids is None:
                next(each for each in self._usual if each.batch.suits(job.request)).add(job)
        return len(jobs)

    def _decode(self, decoding: _Decoding) -> None:
        batch, jobs = decoding.batch, decoding.jobs
        try:
            for ticket in [ticket for ticket, job in jobs.items() if job.cancelled]:
                batch.withdraw(ticket)
                del jobs[ticket]
            batch.step()
            for ticket, answer in batch.growing_answers():
                if (job := jobs[ticket]).streams:
                    job.report(job.settled_text(answer, self._live.model.prompts))
        except BaseException as error:  # A panic in a library of Rust is no `Exception`.
            self._decode_apart(decoding, error)
            return
        tickets = {jobs.pop(ticket): ticket for ticket in list(jobs) if not ticket.n_open}
        self._rate(list(tickets), lambda some: self._finished(batch, {j: tickets[j] for j in some}))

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

    def _finished(self, batch: OpenBatch, tickets: dict[AnswerJob, Ticket]) -> Answered:
        model = self._live.model
        generation = model.runner.with_markers(batch.generation(list(tickets.values())))
        return model.answered(_rows_of(tickets), generation)

    def _read(self) -> None:
        """Read one pass's worth of given answers, so that a long list holds up no stream."""

        def read(jobs: list[AnswerJob]) -> Answered:
            return self._live.answer(_rows_of(jobs), [job.request for job in jobs])

        self._rate(self._to_read.take_turn(), read)

    def _rate(
        self, jobs: list[AnswerJob], answers_of: Callable[[list[AnswerJob]], Answered]
    ) -> None:
        """Rate jobs together. After a failure, rate each half, so that only the culprit fails."""
        if not jobs:
            return
        try:
            results = self._rated(answers_of(jobs))
        except BaseException as error:
            if len(jobs) == 1:
                jobs[0].report(ApiError.of(error))
                return
        else:
            for job, result in zip(jobs, results, strict=True):
                job.report(result)
            return
        self._rate(jobs[::2], answers_of)
        self._rate(jobs[1::2], answers_of)

    def _rated(self, answered: Answered) -> list[Rated]:
        ratings = self._live.rate(answered).to_dicts()
        if not all(isfinite(rating["probability"]) for rating in ratings):
            raise ModelError("The model gave undefined values; use a wider dtype, such as float32.")
        return [Rated(*pair) for pair in zip(answered.answers, ratings, strict=True)]


def _rows_of(jobs: Iterable[AnswerJob]) -> pl.DataFrame:
    return pl.concat(job.row for job in jobs)


def _prefixes(prompts: PromptBuilder) -> list[tuple[int, ...]]:
    """Return the first tokens of plain questions, of those with a context, and of any prompt.

    A batch has one prefix. With a batch for each of these, a request never waits for another
    batch to end, and one with a system turn of its own does not shorten the prefix of the others.
    """
    plain, with_context = prompts.encode([prompts.text("Who?"), prompts.text("Who?", "1")])
    fixed = plain[: prompts.n_fixed_tokens]
    shared = commonprefix([fixed, with_context])  # noqa: RUF071
    return list(dict.fromkeys([tuple(fixed), tuple(shared), ()]))
