"""Hold the rows that are decoded together, and run the forward pass that advances them all."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, compress

import torch
from torch import Tensor

from probestack.engine.backends.base import Backend, Step
from probestack.engine.capture import Capture, CaptureSpec
from probestack.engine.logits import run_step
from probestack.engine.rows import Prefix, Row
from probestack.sites import TOKENS


class Batch:
    """The rows being decoded. Row i has row i of the logits and slot i of the capture."""

    def __init__(
        self,
        backend: Backend,
        spec: CaptureSpec,
        prefix: Prefix,
        hooks: Callable[[Step], AbstractContextManager[object]],
    ) -> None:
        self._hooks = hooks
        self.model = backend.model
        self.prefix = prefix
        self.rows: list[Row] = []
        self.cache = backend.open_cache(prefix)
        self.capture = Capture(self.model, spec)

    def forward(self, new_rows: Sequence[Row]) -> Tensor:
        """Feed each running row its newest token and each new row its prompt. Return the logits."""
        is_read = [not _shares_prompt(new_rows, number) for number in range(len(new_rows))]
        logits = self._run_model(list(compress(new_rows, is_read)))
        if all(is_read):
            return logits
        originals = list(accumulate(is_read, initial=len(self.rows) - sum(is_read) - 1))[1:]
        copies = [number for number, read in enumerate(is_read) if not read]
        sources = [*range(len(self.rows)), *(originals[number] for number in copies)]
        self.reorder([*self.rows, *(new_rows[number] for number in copies)], sources)
        return logits[sources]

    def _run_model(self, new_rows: Sequence[Row]) -> Tensor:
        running = list(self.rows)
        self._checkpoint_provisional_rows()
        step = self.cache.step(running, new_rows)
        with self.capture.recording(step), self._hooks(step):
            (logits,) = run_step(self.model, step, chunk_size=len(step.scored_tokens))
        self.rows += new_rows
        self._advance(running)
        self.capture.start(slice(len(running), len(self.rows)), self.prefix.max_state)
        return logits

    def _checkpoint_provisional_rows(self) -> None:
        for slot, row in enumerate(self.rows):
            if row.answer.provisional and row.captured:
                row.checkpoints[row.n_fed] = self.capture.values[slot].clone()
            else:
                row.checkpoints.clear()

    def _advance(self, running: Sequence[Row]) -> None:
        for row in running:
            row.n_fed += 1
        slots = [slot for slot, row in enumerate(running) if row.captured]
        if slots and TOKENS in self.capture.spec.positions:
            for slot, state in zip(slots, self.capture.newest[slots].cpu(), strict=True):
                running[slot].token_states.append(state)
        self.capture.advance(
            counts=[row.n_fed for row in running],
            least_likely=[row.answer.newest_is_least_likely() for row in running],
        )

    def remove_finished(self) -> tuple[list[Row], Tensor]:
        """Remove the rows that are done.

        Return them, and the values of the captured ones as (row, position, feature) on the host.
        """
        finished = {
            slot: row for slot, row in enumerate(self.rows) if row.done and not row.unconditional
        }
        final = [self._final_values(slot, row) for slot, row in finished.items() if row.captured]
        values = torch.stack(final).cpu() if final else torch.empty(0)
        running = {slot: row for slot, row in enumerate(self.rows) if not row.done}
        if len(running) < len(self.rows):
            self.reorder(list(running.values()), list(running))
        return list(finished.values()), values

    def _final_values(self, slot: int, row: Row) -> Tensor:
        length = len(row.answer.ids)
        del row.token_states[length:]
        return row.checkpoints[length] if length < row.n_fed else self.capture.values[slot]

    def reorder(self, rows: Sequence[Row], sources: Sequence[int]) -> None:
        """Continue with these rows, each from the state of its source slot.

        A row stays in its source where it can, so that few states are copied.
        """
        placed, moving = dict[int, tuple[Row, int]](), []
        for row, source in zip(rows, sources, strict=True):
            if source < len(rows) and source not in placed:
                placed[source] = row, source
            else:
                moving.append((row, source))
        free_slots = [slot for slot in range(len(rows)) if slot not in placed]
        moved = dict(zip(free_slots, moving, strict=True))
        self.capture.move({slot: source for slot, (row, source) in moved.items() if row.captured})
        order = [(placed.get(slot) or moved[slot]) for slot in range(len(rows))]
        self.cache.reorder([source for _, source in order])
        self.rows = [row for row, _ in order]


def _shares_prompt(rows: Sequence[Row], number: int) -> bool:
    """Say whether a row is a sample that can copy the prefill of the row before it."""
    row, before = rows[number], rows[number - 1]
    return number > 0 and row.seed is not None and row.own_prompt == before.own_prompt
