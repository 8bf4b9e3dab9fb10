"""Run the decoding loop, with continuous batching and capture, under any strategy."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby, pairwise

import torch
from torch import Tensor
from transformers import PreTrainedModel

from probestack.engine.batch import Batch, Prefix, Row
from probestack.engine.capture import CaptureChoice, CaptureSpec
from probestack.engine.packing import n_shared
from probestack.engine.requests import Answer, Budget, Request, StopCriteria
from probestack.engine.strategy import GREEDY, Strategy
from probestack.errors import ModelError, first_line
from probestack.models.checkpoint import is_out_of_memory
from probestack.sites import TOKENS, Activations, ArrayName

OnRowsDone = Callable[[int], object]
"""A callback that takes the number of requests that have just been answered."""

_SequenceGroup = list[Row]
"""The rows that one request starts with: its own, and perhaps an unconditional one."""

_SHARED_TOKEN_WEIGHT = 1 / 8
"""The relative cost of a shared prompt token, which needs only attention and capture."""

_GPU_PROMPT_TOKENS = 4096


@dataclass(frozen=True)
class Generation:
    """The answers to all requests, and the activations of the captured ones, in request order."""

    answers: list[Answer]
    activations: Activations


class Engine:
    """A decoding loop for one model. It caches the last shared prefix between calls."""

    def __init__(
        self, model: PreTrainedModel, spec: CaptureSpec, stop: StopCriteria, budget: Budget
    ) -> None:
        self.model = model
        self.spec = spec
        self.stop = stop
        self.budget = budget
        self.longest_prefix: int | None = None
        """A cap on the cached prefix, so that it can serve later calls with other questions."""
        self._prefix = Prefix()

    def capturing(self, choice: CaptureChoice) -> "Engine":
        """Return an engine for the same model that captures other activations."""
        return Engine(self.model, self.spec.selecting(choice), self.stop, self.budget)

    def generate(
        self,
        requests: Sequence[Request],
        strategy: Strategy = GREEDY,
        on_rows_done: OnRowsDone = int,
    ) -> Generation:
        """Answer each request, or feed it its given answer, and capture as the answers grow."""
        generation = self._decode(requests, strategy, on_rows_done)
        after_endings = self._read_endings(_teacher_forced(requests, generation.answers))
        return Generation(generation.answers, generation.activations | after_endings)

    def replay(self, requests: Sequence[Request], answers: list[Answer]) -> Generation:
        """Capture the activations of answers that were found by other means."""
        return Generation(answers, self.generate(_teacher_forced(requests, answers)).activations)

    def _read_endings(self, answered: Sequence[Request]) -> Activations:
        """Read each answer again for each position that follows an ending, such as "Yes"."""
        spec = replace(self.spec, positions=("prompt_last",))
        reader, activations = Engine(self.model, spec, self.stop, self.budget), {}
        for position in (name for name in self.spec.positions if name in self.spec.endings):
            ending = self.spec.endings[position]
            texts = [[*each.prompt_ids, *(each.given_ids or ()), *ending] for each in answered]
            read = reader.generate([Request(ids, given_ids=[]) for ids in texts])
            for array, states in read.activations.items():
                activations[ArrayName(array.component, position)] = states
        return activations

    @torch.inference_mode()
    def _decode(
        self, requests: Sequence[Request], strategy: Strategy, on_rows_done: OnRowsDone
    ) -> Generation:
        """Decode all requests. When memory runs out, restart the unfinished in smaller batches.

        The next call starts with the full budget again, since the cause, such as one long row or
        another process, may have passed.
        """
        n_captured = sum(request.captured for request in requests)
        values = torch.empty(n_captured, len(self.spec.reductions), self.spec.width)
        done: dict[int, Row] = {}
        budget = self.budget
        while len(done) < len(requests):
            max_running = 1
            try:
                prefix = self._shared_prefix(requests)
                all_groups = _sequence_groups(requests, len(prefix.ids))
                groups = [group for group in all_groups if group[0].index not in done]
                max_running, n_tokens = self._batch_shape(groups, strategy, budget)
                for finished in self._decode_rows(
                    prefix, groups, max_running, n_tokens, values, strategy, budget
                ):
                    done |= {row.index: row for row in finished}
                    on_rows_done(len(finished))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if max_running == 1:
                    raise ModelError(
                        f"Even one row at a time does not fit in memory ({first_line(error)}); "
                        "raise gpus_per_worker, use fewer workers, or shorten prompts and answers."
                    ) from None
                budget = halved(budget, max_running * strategy.slots_per_request)
        rows = [done[index] for index in range(len(requests))]
        return Generation([row.answer for row in rows], self._split_into_arrays(values, rows))

    def _decode_rows(
        self,
        prefix: Prefix,
        groups: Sequence[_SequenceGroup],
        max_running: int,
        n_tokens: int,
        values: Tensor,
        strategy: Strategy,
        budget: Budget,
    ) -> Iterator[list[Row]]:
        """Yield the rows as they finish, after writing their positions into `values`."""
        n_slots = max_running * strategy.slots_per_request
        forward_hooks = partial(strategy.forward_hooks, self.model, self.spec.architecture)
        batch = Batch(self.model, self.spec, prefix, n_slots, n_tokens, forward_hooks)
        waiting = deque(sorted(_prefill_units(groups, max_running), key=_admission_order))
        while waiting or batch.rows:
            n_free = max_running - len({row.index for row in batch.rows})
            logits = batch.forward(_admit(waiting, n_free, budget))
            strategy.advance(batch, logits.float(), self.stop)
            if finished := batch.remove_finished(values):
                yield finished

    def _shared_prefix(self, requests: Sequence[Request]) -> Prefix:
        # Compare tokens and not text, since a prefix that is tokenised alone may split differently.
        prompts = [
            ids for r in requests for ids in (r.prompt_ids, r.unconditional_prompt_ids) if ids
        ]
        ids = tuple(prompts[0][: n_shared(*prompts)])
        ids = ids[: self.longest_prefix]
        if ids != self._prefix.ids:
            self._prefix = self._prefill_prefix(ids) if ids else Prefix()
        return self._prefix

    def _prefill_prefix(self, ids: tuple[int, ...]) -> Prefix:
        batch = Batch(self.model, self.spec, Prefix(), n_slots=1, n_tokens=len(ids))
        batch.forward([Row(0, ids)])
        return Prefix(ids, batch.cache.data[:, :, 0], batch.capture.prompt_max[0].clone())

    def _batch_shape(
        self, groups: Sequence[_SequenceGroup], strategy: Strategy, budget: Budget
    ) -> tuple[int, int]:
        """Return how many requests the budget allows at once, and how many tokens a slot needs."""
        n_tokens = max(
            len(row.own_prompt)
            + (self.stop.max_new_tokens if row.given_ids is None else len(row.given_ids))
            for group in groups
            for row in group
        )
        token_bytes = self.spec.architecture.cache_values_per_token() * self.model.dtype.itemsize
        affordable = budget.slot_bytes // (n_tokens * token_bytes + self.spec.slot_bytes)
        max_running = min(budget.rows, affordable) // strategy.slots_per_request
        return min(len(groups), max(1, max_running)), n_tokens

    def _split_into_arrays(self, values: Tensor, rows: Sequence[Row]) -> Activations:
        states = dict(zip(self.spec.reductions, values.unbind(1), strict=True))
        if TOKENS in self.spec.positions:
            tokens = [state[None] for row in rows for state in row.token_states]
            states[TOKENS] = torch.cat([torch.empty(0, self.spec.width), *tokens])
        return {
            ArrayName(component, position): part.numpy()
            for position, position_states in states.items()
            for component, part in self.spec.split(position_states).items()
        }


def _teacher_forced(requests: Sequence[Request], answers: Sequence[Answer]) -> list[Request]:
    """Turn each captured request into one that is given its answer."""
    pairs = zip(requests, answers, strict=True)
    return [Request(each.prompt_ids, answer.ids) for each, answer in pairs if each.captured]


def _sequence_groups(requests: Sequence[Request], n_prefix: int) -> Iterator[_SequenceGroup]:
    """Make each request's rows, leaving the shared prefix out of their prompts."""
    capture_indices = count()
    for index, request in enumerate(requests):
        row = Row(index, request.prompt_ids[n_prefix:], request.given_ids, request.seed)
        if request.captured:
            row.capture_index = next(capture_indices)
        if (ids := request.unconditional_prompt_ids) is None:
            yield [row]
        else:
            yield [row, Row(index, ids[n_prefix:], unconditional=True, answer=row.answer)]


def _prefill_units(
    groups: Sequence[_SequenceGroup], max_size: int
) -> Iterator[list[_SequenceGroup]]:
    """Group each request with the samples that follow it, so that their prompt is read once."""
    for _, same_prompt in groupby(groups, lambda group: group[0].own_prompt):
        unit: list[_SequenceGroup] = []
        for group in same_prompt:
            if unit and (group[0].seed is None or len(unit) == max_size):
                yield unit
                unit = []
            unit.append(group)
        yield unit


def _admit(waiting: deque[list[_SequenceGroup]], n_free: int, budget: Budget) -> list[Row]:
    """Take as many waiting requests as the free slots and the prefill budget allow."""
    admitted: list[_SequenceGroup] = []
    n_tokens = 0.0
    while waiting and len(admitted) + len(waiting[0]) <= n_free:
        if admitted:
            n_tokens += _prefill_cost([admitted[-1][-1], *waiting[0][0]])
        if n_tokens > budget.prompt_tokens:
            break
        admitted += waiting.popleft()
    return [row for group in admitted for row in group]


def _admission_order(unit: Sequence[_SequenceGroup]) -> tuple[int, list[int]]:
    """Return a sort key that puts long prompts first, so that a lack of memory shows at once.

    Prompts that are admitted together are within a factor of two in length, which bounds
    attention's padding, and tend to share a prefix.
    """
    prompt = unit[0][0].own_prompt
    return -len(prompt).bit_length(), list(prompt)


def _prefill_cost(rows: Sequence[Row]) -> float:
    """Estimate the cost in tokens of prefilling each row but the first after the one before it."""
    return sum(
        len(prompt) - (1 - _SHARED_TOKEN_WEIGHT) * n_shared(before, prompt)
        for before, prompt in pairwise(row.own_prompt for row in rows)
    )


def default_budget(device: torch.device, free_host_bytes: int) -> Budget:
    """Return a budget of half the memory that the weights leave free.

    It is rounded down to a power of two, so that a shard is batched alike on every try.
    """
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_host_bytes
    slot_bytes = 2 ** (max(2, free).bit_length() - 2)
    if on_gpu:
        return Budget(prompt_tokens=_GPU_PROMPT_TOKENS, slot_bytes=slot_bytes)
    return Budget(slot_bytes=min(slot_bytes, Budget.slot_bytes))


def halved(budget: Budget, n_slots: int) -> Budget:
    """Return the budget to retry with after a batch of `n_slots` rows ran out of memory."""
    return replace(budget, rows=n_slots // 2, prompt_tokens=max(1, budget.prompt_tokens // 2))
