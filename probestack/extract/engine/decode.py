"""The decoding loop: under any strategy or teacher-forced, with capture, refilling its rows."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, compress, groupby, pairwise

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from probestack.errors import ModelError, first_line
from probestack.extract.engine.answers import Answer, Request, StopRule
from probestack.extract.engine.batch import Batch, Prefix, Row
from probestack.extract.engine.budget import Budget
from probestack.extract.engine.capture import Sites
from probestack.extract.engine.memory import halved, is_out_of_memory
from probestack.extract.engine.packing import n_shared
from probestack.extract.engine.positions import EVERY_TOKEN
from probestack.extract.engine.strategies.base import GREEDY, Strategy

Activations = dict[tuple[str, str], np.ndarray]
"""By (component, position): float32 (row or token, layer, *features)."""

Gate = Callable[[Activations], np.ndarray]
"""From some prompts' `prompt_last` states to whether each is to be left unanswered."""

_Team = list[Row]
"""The rows that one request starts with."""

_SHARED_TOKEN_WEIGHT = 1 / 8
"""It skips the linear layers, but takes time and memory in attention and capture."""


@dataclass(frozen=True)
class Decoded:
    """Answers and activations, in the order of the requests. Only captured ones have the latter."""

    answers: list[Answer]
    activations: Activations


class Decoder:
    """Decodes with one model, and remembers the last shared prefix between calls."""

    def __init__(
        self,
        model: PreTrainedModel,
        sites: Sites,
        rule: StopRule,
        budget: Budget,
        strategy: Strategy = GREEDY,
    ) -> None:
        self.strategy = strategy
        self.model = model
        self.sites = sites
        self.rule = rule
        self.budget = budget
        self.longest_prefix: int | None = None
        """Keeps the prefix to what later calls share too, where each has only a few requests."""
        self._prefix = Prefix()

    def capturing(self, sites: Sites, strategy: Strategy = GREEDY) -> "Decoder":
        """Another decoder with the same model."""
        return Decoder(self.model, sites, self.rule, self.budget, strategy)

    @torch.inference_mode()
    def decode(
        self,
        requests: Sequence[Request],
        on_rows_done: Callable[[int], object] = int,
        gate: Gate | None = None,
    ) -> Decoded:
        """On running out of memory, the rows that are not done start again in smaller batches."""
        n_captured = sum(request.captured for request in requests)
        values = torch.empty(n_captured, len(self.sites.reductions), self.sites.width)
        done: dict[int, Row] = {}
        while len(done) < len(requests):
            at_once = 1
            try:
                prefix = self._shared_prefix(requests)
                teams = [
                    team for team in self._teams(requests, prefix) if team[0].index not in done
                ]
                at_once, n_tokens = self._batch_shape(teams)
                for retired in self._decode_rows(prefix, teams, at_once, n_tokens, values, gate):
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
                self.budget = halved(self.budget, at_once * self.strategy.slots_per_request)
        rows = [done[index] for index in range(len(requests))]
        return Decoded([row.answer for row in rows], self._by_site(values, rows))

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
        gate: Gate | None,
    ) -> Iterator[list[Row]]:
        """Yields the rows as they are done, with their positions in `values`."""
        strategy = self.strategy
        n_slots = at_once * strategy.slots_per_request
        around_pass = partial(strategy.around_pass, self.model, self.sites.architecture)
        batch = Batch(self.model, self.sites, prefix, n_slots, n_tokens, around_pass)
        waiting = deque(sorted(_parties(teams, at_once), key=_order_of_entry))
        while waiting or batch.rows:
            admitted = self._admit(waiting, at_once - len({row.index for row in batch.rows}))
            logits = batch.forward(admitted)
            if gate and admitted:
                self._skip_some(batch, len(admitted), gate)
            strategy.advance(batch, logits.float(), self.rule)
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
        batch = Batch(self.model, self.sites, Prefix(), n_slots=1, n_tokens=len(ids))
        batch.forward([Row(0, ids)])
        return Prefix(ids, batch.cache.data[:, :, 0], batch.capture.prompt_peak[0].clone())

    def _batch_shape(self, teams: Sequence[_Team]) -> tuple[int, int]:
        """How many requests the budget allows at once, and the tokens that each slot must hold."""
        n_tokens = max(
            len(row.own_prompt)
            + (self.rule.max_new_tokens if row.given_ids is None else len(row.given_ids))
            for team in teams
            for row in team
        )
        token_bytes = self.sites.architecture.cache_values_per_token() * self.model.dtype.itemsize
        affordable = self.budget.slot_bytes // (n_tokens * token_bytes + self.sites.slot_bytes)
        at_once = min(self.budget.rows, affordable) // self.strategy.slots_per_request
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

    def _skip_some(self, batch: Batch, n_new: int, gate: Gate) -> None:
        new = slice(len(batch.rows) - n_new, len(batch.rows))
        states = self.sites.split(batch.capture.newest[new].cpu())
        verdicts = gate({(name, "prompt_last"): part.numpy() for name, part in states.items()})
        for row in compress(batch.rows[new], verdicts):
            row.answer.finish_reason = "skipped"

    def _by_site(self, values: Tensor, rows: Sequence[Row]) -> Activations:
        states = dict(zip(self.sites.reductions, values.unbind(1), strict=True))
        if EVERY_TOKEN in self.sites.positions:
            tokens = [state[None] for row in rows for state in row.token_states]
            states[EVERY_TOKEN] = torch.cat([torch.empty(0, self.sites.width), *tokens])
        return {
            (component, position): part.numpy()
            for position, position_states in states.items()
            for component, part in self.sites.split(position_states).items()
        }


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
