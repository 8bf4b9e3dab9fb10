"""The decoding loop: under any strategy or teacher-forced, with capture, refilling its rows."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor
from transformers import PreTrainedModel

from probestack.engine.batch import Batch, Prefix, Row
from probestack.engine.capture import CaptureChoice, CaptureSpec
from probestack.engine.packing import n_shared
from probestack.engine.requests import Answer, Budget, Request, StopCriteria
from probestack.engine.strategy import GREEDY, Strategy
from probestack.errors import ModelError, first_line
from probestack.models.loading import is_out_of_memory
from probestack.sites import TOKENS, Activations, ArrayName

OnRowsDone = Callable[[int], object]
"""Takes the number of requests that have just been answered."""

_Team = list[Row]
"""The rows that one request starts with."""

_SHARED_TOKEN_WEIGHT = 1 / 8
"""It skips the linear layers, but takes time and memory in attention and capture."""

_GPU_PROMPT_TOKENS = 4096


@dataclass(frozen=True)
class Generation:
    """Answers and activations, in the order of the requests. Only captured ones have the latter."""

    answers: list[Answer]
    activations: Activations


class Engine:
    """Decodes with one model, and remembers the last shared prefix between calls."""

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
        return Engine(self.model, self.spec.choosing(choice), self.stop, self.budget)

    def generate(
        self,
        requests: Sequence[Request],
        strategy: Strategy = GREEDY,
        on_rows_done: OnRowsDone = int,
    ) -> Generation:
        """Answer each request, or feed it its given answer, and capture as the answers grow."""
        generation = self._decode(requests, strategy, on_rows_done)
        after_endings = self._read_endings(_captured(requests, generation.answers))
        return Generation(generation.answers, generation.activations | after_endings)

    def replay(self, requests: Sequence[Request], answers: list[Answer]) -> Generation:
        """Capture the activations of answers that were found by other means."""
        return Generation(answers, self.generate(_captured(requests, answers)).activations)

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
        """On running out of memory, the rows that are not done start again in smaller batches."""
        n_captured = sum(request.captured for request in requests)
        values = torch.empty(n_captured, len(self.spec.reductions), self.spec.width)
        done: dict[int, Row] = {}
        while len(done) < len(requests):
            at_once = 1
            try:
                prefix = self._shared_prefix(requests)
                teams = [
                    team for team in self._teams(requests, prefix) if team[0].index not in done
                ]
                at_once, n_tokens = self._batch_shape(teams, strategy)
                for retired in self._decode_rows(
                    prefix, teams, at_once, n_tokens, values, strategy
                ):
                    done |= {row.index: row for row in retired}
                    on_rows_done(len(retired))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if at_once == 1:
                    raise ModelError(
                        f"Even one row at a time does not fit in memory ({first_line(error)}); "
                        "raise gpus_per_worker, use fewer workers, or shorten prompts and answers."
                    ) from None
                self.budget = halved(self.budget, at_once * strategy.slots_per_request)
        rows = [done[index] for index in range(len(requests))]
        return Generation([row.answer for row in rows], self._by_site(values, rows))

    def _teams(self, requests: Sequence[Request], prefix: Prefix) -> Iterator[_Team]:
        places = accumulate((request.captured for request in requests), initial=0)
        for (index, request), place in zip(enumerate(requests), places, strict=False):
            own, bare = request.prompt_ids[len(prefix.ids) :], request.bare_prompt_ids
            row = Row(
                index, own, request.given_ids, request.seed, place if request.captured else None
            )
            if bare is None:
                yield [row]
            else:
                yield [row, Row(index, bare[len(prefix.ids) :], shadow=True, answer=row.answer)]

    def _decode_rows(
        self,
        prefix: Prefix,
        teams: Sequence[_Team],
        at_once: int,
        n_tokens: int,
        values: Tensor,
        strategy: Strategy,
    ) -> Iterator[list[Row]]:
        """Yields the rows as they are done, with their positions in `values`."""
        n_slots = at_once * strategy.slots_per_request
        around_pass = partial(strategy.around_pass, self.model, self.spec.architecture)
        batch = Batch(self.model, self.spec, prefix, n_slots, n_tokens, around_pass)
        waiting = deque(sorted(_parties(teams, at_once), key=_order_of_entry))
        while waiting or batch.rows:
            admitted = self._admit(waiting, at_once - len({row.index for row in batch.rows}))
            logits = batch.forward(admitted)
            strategy.advance(batch, logits.float(), self.stop)
            if retired := batch.retire(values):
                yield retired

    def _shared_prefix(self, requests: Sequence[Request]) -> Prefix:
        # Found among tokens, not text, since a prefix tokenised alone may split differently.
        prompts = [ids for r in requests for ids in (r.prompt_ids, r.bare_prompt_ids) if ids]
        ids = tuple(prompts[0][: n_shared(*prompts)])
        ids = ids[: self.longest_prefix]
        if ids != self._prefix.ids:
            self._prefix = self._read_prefix(ids) if ids else Prefix()
        return self._prefix

    def _read_prefix(self, ids: tuple[int, ...]) -> Prefix:
        batch = Batch(self.model, self.spec, Prefix(), n_slots=1, n_tokens=len(ids))
        batch.forward([Row(0, ids)])
        return Prefix(ids, batch.cache.data[:, :, 0], batch.capture.prompt_peak[0].clone())

    def _batch_shape(self, teams: Sequence[_Team], strategy: Strategy) -> tuple[int, int]:
        """How many requests the budget allows at once, and the tokens that each slot must hold."""
        n_tokens = max(
            len(row.own_prompt)
            + (self.stop.max_new_tokens if row.given_ids is None else len(row.given_ids))
            for team in teams
            for row in team
        )
        token_bytes = self.spec.architecture.cache_values_per_token() * self.model.dtype.itemsize
        affordable = self.budget.slot_bytes // (n_tokens * token_bytes + self.spec.slot_bytes)
        at_once = min(self.budget.rows, affordable) // strategy.slots_per_request
        return min(len(teams), max(1, at_once)), n_tokens

    def _admit(self, waiting: deque[list[_Team]], n_free: int) -> list[Row]:
        admitted: list[_Team] = []
        n_tokens = 0.0
        while waiting and len(admitted) + len(waiting[0]) <= n_free:
            if admitted:
                n_tokens += _tokens_to_read([admitted[-1][-1], *waiting[0][0]])
            if n_tokens > self.budget.prompt_tokens:
                break
            admitted += waiting.popleft()
        return [row for team in admitted for row in team]

    def _by_site(self, values: Tensor, rows: Sequence[Row]) -> Activations:
        states = dict(zip(self.spec.reductions, values.unbind(1), strict=True))
        if TOKENS in self.spec.positions:
            tokens = [state[None] for row in rows for state in row.token_states]
            states[TOKENS] = torch.cat([torch.empty(0, self.spec.width), *tokens])
        return {
            ArrayName(component, position): part.numpy()
            for position, position_states in states.items()
            for component, part in self.spec.split(position_states).items()
        }


def _captured(requests: Sequence[Request], answers: Sequence[Answer]) -> list[Request]:
    """Turn each captured request into one that is given its answer."""
    pairs = zip(requests, answers, strict=True)
    return [Request(each.prompt_ids, answer.ids) for each, answer in pairs if each.captured]


def _parties(teams: Sequence[_Team], most: int) -> Iterator[list[_Team]]:
    """Sampled answers enter with the request before them, so that their prompt is read once."""
    for _, alike in groupby(teams, lambda team: team[0].own_prompt):
        party: list[_Team] = []
        for team in alike:
            if party and (team[0].seed is None or len(party) == most):
                yield party
                party = []
            party.append(team)
        yield party


def _order_of_entry(party: Sequence[_Team]) -> tuple[int, list[int]]:
    """Long prompts first, so that lack of memory shows at once. Those that enter together are
    within a factor of two in length, which bounds attention's padding, and begin alike."""
    prompt = party[0][0].own_prompt
    return -len(prompt).bit_length(), list(prompt)


def _tokens_to_read(rows: Sequence[Row]) -> float:
    """Of all but the first, each after the row before it."""
    return sum(
        len(prompt) - (1 - _SHARED_TOKEN_WEIGHT) * n_shared(before, prompt)
        for before, prompt in pairwise(row.own_prompt for row in rows)
    )


def default_budget(device: torch.device, free_host_bytes: int) -> Budget:
    """Half of what is free beside the weights.

    It is rounded down to a power of two, so that a shard is batched alike on every try.
    """
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_host_bytes
    slot_bytes = 2 ** (max(2, free).bit_length() - 2)
    if on_gpu:
        return Budget(prompt_tokens=_GPU_PROMPT_TOKENS, slot_bytes=slot_bytes)
    return Budget(slot_bytes=min(slot_bytes, Budget.slot_bytes))


def halved(budget: Budget, n_slots: int) -> Budget:
    return replace(budget, rows=n_slots // 2, prompt_tokens=max(1, budget.prompt_tokens // 2))
