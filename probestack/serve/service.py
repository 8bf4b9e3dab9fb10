"""Check requests against the limits, hand them to the model's thread, and await the results."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from probestack.config.extract import LONG_FORM
from probestack.config.serve import ServeConfig
from probestack.detector.inference import Detector, live_detector
from probestack.detector.inputs import rows_for
from probestack.detector.unfamiliar import UNFAMILIAR
from probestack.engine.requests import StopCriteria
from probestack.errors import DataError
from probestack.models.context_limit import RowLength
from probestack.serve.bodies import RowTexts
from probestack.serve.chat import ChatRequest
from probestack.serve.errors import ApiError, invalid
from probestack.serve.jobs import AnswerJob, Rated
from probestack.serve.model_thread import ModelThread

# A second thread keeps one very long prompt from holding up the others.
_TOKENISING_THREADS = 2
_INTERNAL_COLUMNS = {"response", "skipped", "ranking"}
_TOO_LONG = "context_length_exceeded"

_Reports = asyncio.Queue[str | Rated | ApiError]


@dataclass(frozen=True)
class Reply:
    """A whole answer, as a chat completion gives it."""

    content: str
    finish_reason: str
    hallucination: dict[str, Any]
    n_tokens: tuple[int, int] | None
    """The number of tokens in the prompt and in the answer, unless a generator did not say."""
    asides: Mapping[str, str] = field(default_factory=dict)
    """What a generator wrote beside the content, such as its `refusal`. It is not rated."""


ReplyStream = AsyncGenerator[str | Reply, None]
"""The pieces of an answer's text if it is streamed, and then the whole reply."""


class DetectorService:
    """A detector for the requests of one event loop. Cancelling a call gives up its work."""

    def __init__(self, detector: Detector, config: ServeConfig) -> None:
        live = live_detector(detector)
        self._model, self._manifest, self._config = live.model, live.saved.manifest, config
        self.model_name, self.threshold = self._manifest.recipe.model.name, detector.threshold
        self.n_queued = 0
        """The number of answers that are waiting or being made."""
        self._context = live.context_tokens
        self._stop = live.model.runner.engine.stop
        # Without a profile, a null as `unfamiliar` would vouch for a row that was hardly checked.
        self._hidden = _INTERNAL_COLUMNS | (set() if live.saved.profile else {UNFAMILIAR})
        self._thread = ModelThread(live)
        self._tokenising = ThreadPoolExecutor(_TOKENISING_THREADS, "tokenising")

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._tokenising, self._thread.running():
            yield

    @contextmanager
    def queued(self, n_answers: int) -> Iterator[None]:
        """Hold places in the queue, or refuse at once if it lacks them."""
        if self.n_queued + n_answers > self._config.max_queue:
            message = f"The queue of {self._config.max_queue:,} answers is full; try again soon."
            raise ApiError(429, "queue_full", message, headers={"Retry-After": "1"})
        self.n_queued += n_answers
        try:
            yield
        finally:
            self.n_queued -= n_answers

    def require_questions(self) -> None:
        if self._takes_statements:
            raise invalid(None, "This detector was trained on statements; send some to /score.")

    async def answer(self, chat: ChatRequest) -> ReplyStream:
        """Have the detector's own model answer."""
        limit = chat.max_tokens or self._stop.max_new_tokens
        stop = replace(self._stop, max_new_tokens=limit, strings=self._stop.strings + chat.stop)
        (job,) = await self.prepare([chat.texts], stop)
        job.streams, sent = chat.stream, ""
        with self._submitted([job]) as (reports,):
            while isinstance(report := await reports.get(), str):
                # An answer that starts again, as after a lack of memory, is shorter for a while.
                if len(report) > len(sent) and report.startswith(sent):
                    yield report[len(sent) :]
                    sent = report
        rated = _outcome(report)
        if not (content := rated.rating["response"]).startswith(sent):
            raise ApiError(500, "answer_changed", "The answer changed as it was sent; ask again.")
        if chat.stream and content != sent:
            yield content[len(sent) :]
        reason = "length" if rated.answer.finish_reason == "length" else "stop"
        n_tokens = len(job.request.prompt_ids), len(rated.answer.ids)
        yield Reply(content, reason, self._shown(rated), n_tokens)

    async def rate(self, items: Sequence[RowTexts]) -> list[dict[str, Any]]:
        """Rate given answers, as `Detector.score` does."""
        with self._submitted(await self.prepare(items)) as reports:
            return [self._shown(_outcome(await each.get())) for each in reports]

    async def rate_or_flag(self, item: RowTexts) -> dict[str, Any]:
        """Rate a generator's answer. One that is too long is flagged, so that none trusts it."""
        try:
            return (await self.rate([item]))[0]
        except ApiError as error:
            if error.code != _TOO_LONG:
                raise
            unrated = {"probability": None, "flagged": True, "unrated": str(error)}
            return unrated | {"threshold": self.threshold}

    async def prepare(
        self, items: Sequence[RowTexts], stop: StopCriteria | None = None
    ) -> list[AnswerJob]:
        """Check and tokenise the items one by one, so that a long list is refused early."""
        loop, jobs = asyncio.get_running_loop(), []
        for number, item in enumerate(items, 1):
            work = partial(self._job, item, stop or self._stop)
            try:
                jobs.append(await loop.run_in_executor(self._tokenising, work))
            except ApiError as error:
                message = f"Answer {number}: {error}" if len(items) > 1 else str(error)
                raise ApiError(error.status, error.code, message, error.param) from None
        return jobs

    @property
    def _takes_statements(self) -> bool:
        return self._manifest.recipe.prompt.task == "statement"

    def _job(self, item: RowTexts, stop: StopCriteria) -> AnswerJob:
        prompt = self._manifest.recipe.prompt
        if not (item.question or prompt.task in ("statement", LONG_FORM)):
            raise invalid("question", "Expected a `question`, or `messages`.")
        responses = None if item.response is None else [item.response]
        try:
            row = rows_for(prompt, [item.question], [item.context], responses, item.choices)
            (request,) = self._model.requests(row)
        except DataError as error:
            raise invalid(None, str(error)) from None
        ids = request.prompt_ids, request.given_ids
        self._require_fit(RowLength.of(row.row(0, named=True), *ids, stop.max_new_tokens))
        return AnswerJob(row, request, stop)

    def _require_fit(self, length: RowLength) -> None:
        n_prompt, limit = length.n_prompt, self._config.max_prompt_tokens
        if limit and n_prompt > limit:
            message = f"The prompt has {n_prompt:,} tokens, and the limit is {limit:,}; shorten it."
        elif not length.fits(self._context):
            answer = f" and an answer of {length.n_answer:,}" if length.n_answer else ""
            otherwise = ", or lower `max_tokens`" if length.row["response"] is None else ""
            message = (
                f"The context of the detector's model holds {self._context:,} tokens, too few for "
                f"a prompt of {n_prompt:,}{answer}; shorten the {length.longest_part}{otherwise}."
            )
        else:
            return
        raise ApiError(400, _TOO_LONG, message)

    @contextmanager
    def _submitted(self, jobs: list[AnswerJob]) -> Iterator[list[_Reports]]:
        """Yield a queue of each job's reports. The jobs that are left at the end are given up."""
        loop, queues = asyncio.get_running_loop(), [_Reports() for _ in jobs]
        in_loop: Callable[..., object] = loop.call_soon_threadsafe
        for job, queue in zip(jobs, queues, strict=True):
            job.report = partial(in_loop, queue.put_nowait)
        self._thread.submit(jobs)
        try:
            yield queues
        finally:
            for job in jobs:
                job.cancelled = True

    def _shown(self, rated: Rated) -> dict[str, Any]:
        shown = {key: value for key, value in rated.rating.items() if key not in self._hidden}
        return shown | {"threshold": self.threshold}


def _outcome(report: str | Rated | ApiError) -> Rated:
    if isinstance(report, ApiError):
        raise report
    assert isinstance(report, Rated)
    return report
