"""The decoding loop: greedy or teacher-forced, with capture, refilling rows as they finish."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, takewhile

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
from probestack.extract.engine.positions import EVERY_TOKEN

Activations = dict[tuple[str, str], np.ndarray]
"""By (component, position): float32 (row or token, layer, *features)."""

Gate = Callable[[Activations], np.ndarray]
"""From some prompts' `prompt_last` states to whether each is to be left unanswered."""


@dataclass(frozen=True)
class Decoded:
    """Answers and activations, in the order of the requests."""

    answers: list[Answer]
    activations: Activations


class Decoder:
    """Decodes with one model, and remembers the last shared prefix between calls."""

    def __init__(self, model: PreTrainedModel, sites: Sites, rule: StopRule, budget: Budget):
        self.model = model
        self.sites = sites
        self.rule = rule
        self.budget = budget
        self.longest_prefix: int | None = None
        """Keeps the prefix to what later calls share too, where each has only a few requests."""
        self._prefix = Prefix()

    def capturing(self, sites: Sites) -> "Decoder":
        """Another decoder with the same model."""
        return Decoder(self.model, sites, self.rule, self.budget)

    @torch.inference_mode()
    def decode(
        self,
        requests: Sequence[Request],
        on_rows_done: Callable[[int], object] = int,
        gate: Gate | None = None,
    ) -> Decoded:
        """On running out of memory, the rows that are not done start again in smaller batches."""
        values = torch.empty(len(requests), len(self.sites.reductions), self.sites.width)
        done: dict[int, Row] = {}
        while len(done) < len(requests):
            n_slots = 1
            try:
                prefix = self._shared_prefix(requests)
                rows = [
                    Row(index, request.prompt_ids[len(prefix.ids) :], request.given_ids)
                    for index, request in enumerate(requests)
                    if index not in done
                ]
                n_slots, n_tokens = self._batch_shape(rows)
                for retired in self._decode_rows(prefix, rows, n_slots, n_tokens, values, gate):
                    done |= {row.index: row for row in retired}
                    on_rows_done(len(retired))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if n_slots == 1:
                    raise ModelError(
                        f"Even one row at a time does not fit in memory ({first_line(error)}); "
                        "raise gpus_per_worker, use fewer workers, or shorten prompts and answers."
                    ) from None
                self.budget = halved(self.budget, n_slots)
        rows = [done[index] for index in range(len(requests))]
        return Decoded([row.answer for row in rows], self._by_site(values, rows))

    def _decode_rows(
        self,
        prefix: Prefix,
        rows: Sequence[Row],
        n_slots: int,
        n_tokens: int,
        values: Tensor,
        gate: Gate | None,
    ) -> Iterator[list[Row]]:
        """Yields the rows as they are done, with their positions in `values`."""
        batch = Batch(self.model, self.sites, prefix, n_slots, n_tokens)
        # Prompts that enter together are then alike in length, and lack of memory shows at once.
        waiting = deque(sorted(rows, key=lambda row: -len(row.own_prompt)))
        while waiting or batch.rows:
            admitted = self._admit(waiting, batch.n_slots - len(batch.rows))
            logits = batch.forward(admitted)
            if gate and admitted:
                self._skip_some(batch, len(admitted), gate)
            self._extend_answers(batch.rows, logits)
            if retired := batch.retire(values):
                yield retired

    def _shared_prefix(self, requests: Sequence[Request]) -> Prefix:
        # Found among tokens, not text, since a prefix tokenised alone may split differently.
        # Each row keeps its last prompt token, whose logits start the answer.
        columns = zip(*(request.prompt_ids[:-1] for request in requests), strict=False)
        ids = tuple(same[0] for same in takewhile(lambda tokens: len(set(tokens)) == 1, columns))
        ids = ids[: self.longest_prefix]
        if ids != self._prefix.ids:
            self._prefix = self._read_prefix(ids) if ids else Prefix()
        return self._prefix

    def _read_prefix(self, ids: tuple[int, ...]) -> Prefix:
        batch = Batch(self.model, self.sites, Prefix(), n_slots=1, n_tokens=len(ids))
        batch.forward([Row(0, ids)])
        return Prefix(ids, batch.cache.data[:, :, 0], batch.capture.prompt_peak[0].clone())

    def _batch_shape(self, rows: Sequence[Row]) -> tuple[int, int]:
        """How many slots the budget allows, and the tokens that each must hold."""
        n_tokens = max(
            len(row.own_prompt)
            + (self.rule.max_new_tokens if row.given_ids is None else len(row.given_ids))
            for row in rows
        )
        token_bytes = self.sites.architecture.cache_values_per_token() * self.model.dtype.itemsize
        affordable = max(
            1, self.budget.slot_bytes // (n_tokens * token_bytes + self.sites.slot_bytes)
        )
        return min(len(rows), self.budget.rows, affordable), n_tokens

    def _admit(self, waiting: deque[Row], free_slots: int) -> list[Row]:
        admitted: list[Row] = []
        n_tokens = 0
        while waiting and len(admitted) < free_slots:
            n_tokens += len(waiting[0].own_prompt)
            if admitted and n_tokens > self.budget.prompt_tokens:
                break
            admitted.append(waiting.popleft())
        return admitted

    def _skip_some(self, batch: Batch, n_new: int, gate: Gate) -> None:
        new = slice(len(batch.rows) - n_new, len(batch.rows))
        states = self.sites.split(batch.capture.newest[new].cpu())
        verdicts = gate({(name, "prompt_last"): part.numpy() for name, part in states.items()})
        for row in compress(batch.rows[new], verdicts):
            row.answer.finish_reason = "skipped"

    def _extend_answers(self, rows: Sequence[Row], logits: Tensor) -> None:
        given = torch.tensor([_next_given(row) for row in rows], device=logits.device)
        logits = logits.float()
        tokens = torch.where(given >= 0, given, logits.argmax(-1))
        logprobs = logits.log_softmax(-1)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        # Clamped, since a token that is ruled out would give 0 times infinity.
        entropies = -torch.linalg.vecdot(logits.softmax(-1), logprobs.clamp_(min=-1e30))
        # One transfer a step. Float32 holds every token id below 2**24 exactly.
        news = torch.stack([tokens.float(), chosen, entropies], dim=1).tolist()
        for row, (token, logprob, entropy) in zip(rows, news, strict=True):
            if row.answer.finish_reason is not None:
                continue
            if row.given_ids is None:
                row.answer.extend(int(token), logprob, entropy, self.rule)
            elif row.n_fed < len(row.given_ids):
                row.answer.append(int(token), logprob, entropy)
            else:
                row.answer.finish_reason = "given"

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


def _next_given(row: Row) -> int:
    """The next token of a given answer, or a negative number where the model chooses."""
    if row.given_ids is None or row.n_fed >= len(row.given_ids):
        return -1
    return row.given_ids[row.n_fed]
