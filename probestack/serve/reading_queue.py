"""Choose the given answers that the model reads next."""

from collections import deque
from collections.abc import Sequence

from probestack.serve.jobs import AnswerJob


class ReadingQueue:
    """The given answers that wait. Requests take turns, so that a long list holds up no other."""

    def __init__(self, max_rows: int, max_tokens: int, n_prefix_tokens: int) -> None:
        self._max_rows, self._max_tokens, self._n_prefix = max_rows, max_tokens, n_prefix_tokens
        self._requests = deque[deque[AnswerJob]]()

    def __len__(self) -> int:
        return sum(map(len, self._requests))

    def add(self, jobs: Sequence[AnswerJob]) -> None:
        """Add the jobs of one request."""
        if jobs:
            self._requests.append(deque(jobs))

    def take_turn(self) -> list[AnswerJob]:
        """Remove and return about one pass's worth of the jobs that somebody still waits for."""
        taken: list[AnswerJob] = []
        while self._requests and self._may_join(self._requests[0][0], taken):
            waiting = self._requests.popleft()
            while waiting and self._may_join(waiting[0], taken):
                if not (job := waiting.popleft()).cancelled:
                    taken.append(job)
            if waiting:
                self._requests.append(waiting)
        return taken

    def _may_join(self, job: AnswerJob, taken: Sequence[AnswerJob]) -> bool:
        if len(taken) >= self._max_rows:
            return False
        if sum(map(self._n_own_tokens, taken)) < self._max_tokens:
            return True
        # Answers to one source stay together, so that it is read only once.
        return job.context is not None and job.context == taken[-1].context

    def _n_own_tokens(self, job: AnswerJob) -> int:
        n_prompt = max(1, len(job.request.prompt_ids) - self._n_prefix)
        return n_prompt + len(job.request.given_ids or ())
