"""Decode the requests of several calls in one batch, a step at a time.

A call's last long answer therefore does not empty the batch: the next call's rows fill it.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby

from probestack.engine.backends.base import Backend, Step
from probestack.engine.batch import Batch
from probestack.engine.capture import CaptureSpec
from probestack.engine.memory import smaller_budget
from probestack.engine.requests import Answer, Budget, StopCriteria
from probestack.engine.results import Results
from probestack.engine.rows import Prefix, Row, Transcript
from probestack.engine.strategy import Strategy


@dataclass(eq=False)
class Ticket:
    """The requests of one call that the model is to answer."""

    results: Results
    strategy: Strategy
    prefix: Prefix
    n_open: int
    """The number of requests that have no answer yet."""
    stop: StopCriteria | None = None
    """The conditions that end its answers, if they are not the engine's."""
    in_batch: bool = False


@dataclass(frozen=True)
class _Entry:
    """One request that waits for the batch or is in it."""

    ticket: Ticket
    number: int
    rows: list[Row]
    """The rows that it starts with: its own, and perhaps an unconditional one."""
    n_bytes: int
    """The memory that it takes if its answer grows to the limit."""


class Scheduler:
    """The open tickets of one engine, and the batch that serves them. It is not thread-safe."""

    def __init__(
        self, backend: Backend, spec: CaptureSpec, stop: StopCriteria, budget: Budget
    ) -> None:
        self._backend, self._spec, self._stop = backend, spec, stop
        self._full_budget = self._budget = budget
        self.tickets: list[Ticket] = []
        self._indices = count()
        self._batch: Batch | None = None
        self._strategy = Strategy()
        self._waiting: deque[list[_Entry]] = deque()
        """Each item is a request with the samples that share its prefill."""
        self._running: dict[int, _Entry] = {}

    def withdraw(self, ticket: Ticket) -> None:
        """Give up a ticket that is still open. The rows of the others go on where they are."""
        if ticket not in self.tickets:
            return
        self.tickets.remove(ticket)
        self._budget = self._full_budget
        self._waiting = deque(unit for unit in self._waiting if unit[0].ticket is not ticket)
        self._running = {n: each for n, each in self._running.items() if each.ticket is not ticket}
        if self._batch is None or not self._running:
            self._drop_batch()
            return
        rows = {
            slot: row for slot, row in enumerate(self._batch.rows) if row.index in self._running
        }
        self._batch.reorder(list(rows.values()), list(rows))

    def growing_answers(self) -> Iterator[tuple[Ticket, Answer]]:
        """Yield the answer so far of each request that is in the batch, with its ticket."""
        return ((entry.ticket, entry.rows[0].answer) for entry in self._running.values())

    def free_batch(self) -> bool:
        """Make room for other work, and say whether there was a batch to free."""
        had_batch = self._batch is not None
        self._drop_batch()
        return had_batch

    def step(self) -> None:
        """Advance every running row by a token, and start waiting rows where there is room."""
        try:
            if self.tickets:
                self._step()
        except BaseException as error:
            n_requests = len(self._running)
            self._drop_batch()
            if not isinstance(error, RuntimeError | MemoryError):
                raise
            n_slots = self._strategy.slots_per_request
            self._budget = smaller_budget(error, self._budget, n_requests, n_slots)

    def _drop_batch(self) -> None:
        """Free the batch. Requests that were not finished will start again."""
        self._batch = None
        self._waiting.clear()
        self._running.clear()
        for ticket in self.tickets:
            ticket.in_batch = False

    def _step(self) -> None:
        if self._batch is None:
            self._strategy, prefix = self.tickets[0].strategy, self.tickets[0].prefix
            hooks = partial(_all_hooks, self._strategy, self._backend)
            self._batch = Batch(self._backend, self._spec, prefix, hooks)
        batch = self._batch
        for ticket in self.tickets:
            suits = ticket.strategy is self._strategy and ticket.prefix.ids == batch.prefix.ids
            if suits and not ticket.in_batch:
                self._waiting += sorted(self._prefill_units(ticket), key=self._admission_order)
                ticket.in_batch = True
        logits = batch.forward(self._admit())
        for slot, row in enumerate(batch.rows):
            if row.n_fed == 0 and not row.unconditional:
                entry = self._running[row.index]
                entry.ticket.results.keep_watched(entry.number, logits[slot])
        self._strategy.advance(batch, logits, self._stop)
        self._collect_finished(batch)
        if not self._running and not self._waiting:
            self._drop_batch()

    def _collect_finished(self, batch: Batch) -> None:
        rows, values = batch.remove_finished()
        captured_values = iter(values)
        for row in rows:
            entry = self._running.pop(row.index)
            ticket = entry.ticket
            if row.captured:
                ticket.results.keep_states(entry.number, next(captured_values), row.token_states)
            ticket.results.answers[entry.number] = row.answer
            ticket.n_open -= 1
            if not ticket.n_open:
                self.tickets.remove(ticket)
                # What made memory run out, such as one long row or another process, may be over.
                self._budget = self._full_budget

    @property
    def _max_running(self) -> int:
        n_rows = self._budget.rows if self._backend.batches else 1
        return max(1, n_rows // self._strategy.slots_per_request)

    def _entry(self, ticket: Ticket, number: int) -> _Entry:
        request, index = ticket.results.requests[number], next(self._indices)
        n_prefix = len(ticket.prefix.ids)
        rows = [Row(index, request.prompt_ids[n_prefix:], request.seed, request.captured)]
        rows[0].stop, stop = ticket.stop, ticket.stop or self._stop
        if (ids := request.unconditional_prompt_ids) is not None:
            rows.append(Row(index, ids[n_prefix:], unconditional=True, answer=rows[0].answer))
        n_tokens = max(len(row.own_prompt) for row in rows) + stop.max_new_tokens
        row_bytes = self._backend.cache_bytes(n_tokens) + self._spec.slot_bytes
        return _Entry(ticket, number, rows, row_bytes * self._strategy.slots_per_request)

    def _prefill_units(self, ticket: Ticket) -> Iterator[list[_Entry]]:
        """Group each request with the samples that follow it, so that their prompt is read once."""
        entries = (self._entry(ticket, n) for n in ticket.results.unanswered(given=False))
        for _, same_prompt in groupby(entries, lambda entry: entry.rows[0].own_prompt):
            unit: list[_Entry] = []
            for entry in same_prompt:
                fits = self._fits(len(unit) + 1, (len(unit) + 1) * entry.n_bytes)
                if unit and (entry.rows[0].seed is None or not fits):
                    yield unit
                    unit = []
                unit.append(entry)
            yield unit

    def _admission_order(self, unit: list[_Entry]) -> tuple[int, list[int]]:
        return self._backend.sort_key(Transcript(unit[0].rows[0].own_prompt))

    def _fits(self, n_requests: int, n_bytes: int) -> bool:
        return n_requests <= self._max_running and n_bytes <= self._budget.slot_bytes

    def _admit(self) -> list[Row]:
        """Take as many waiting requests as the budget and the back end allow."""
        prompts = ([row.own_prompt for row in unit[0].rows] for unit in self._affordable())
        n_units = self._backend.n_to_prefill(prompts, len(self._running), self._budget)
        entries = [entry for _ in range(n_units) for entry in self._waiting.popleft()]
        self._running |= {entry.rows[0].index: entry for entry in entries}
        return [row for entry in entries for row in entry.rows]

    def _affordable(self) -> Iterator[list[_Entry]]:
        """Yield the first waiting units that fit beside the running ones. One alone always does."""
        n_requests = len(self._running)
        n_bytes = sum(entry.n_bytes for entry in self._running.values())
        for unit in self._waiting:
            is_alone = not n_requests
            n_requests += len(unit)
            n_bytes += sum(entry.n_bytes for entry in unit)
            if not is_alone and not self._fits(n_requests, n_bytes):
                return
            yield unit


@contextmanager
def _all_hooks(strategy: Strategy, backend: Backend, step: Step) -> Iterator[None]:
    with strategy.steering_hooks(backend, step), strategy.forward_hooks(backend, step):
        yield
