"""Hold the rows that are decoded together, and run the forward pass that advances them all."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, compress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from probestack.engine.attention import Cache, Step
from probestack.engine.capture import Capture, CaptureSpec
from probestack.engine.packing import pack
from probestack.engine.requests import Answer
from probestack.sites import TOKENS


@dataclass(frozen=True)
class Prefix:
    """The tokens that all prompts begin with, already read by the model."""

    ids: tuple[int, ...] = ()
    cache: Tensor | None = None
    """Its keys and values, as (layer, key or value, kv_head, token, feature)."""
    max_state: Tensor | None = None
    """The element-wise maximum of its captured states."""


@dataclass
class Row:
    """One sequence that is being decoded. A request has one row, or several under some decoders."""

    index: int
    """The index of its request."""
    own_prompt: Sequence[int]
    """The part of the prompt after the shared prefix, which is never empty."""
    given_ids: Sequence[int] | None = None
    seed: int | None = None
    capture_index: int | None = None
    """Its index among the captured rows, or None if its states are not kept."""
    unconditional: bool = False
    """Whether it is fed another row's answer after that row's prompt without the context."""
    state: Any = None
    """Whatever the decoding strategy keeps for this row."""
    answer: Answer = field(default_factory=Answer)
    n_fed: int = 0
    """The number of answer tokens that the model has read."""
    token_states: list[Tensor] = field(default_factory=list)
    checkpoints: dict[int, Tensor] = field(default_factory=dict)
    """The positions' values by answer length, kept in case a stop string cuts the answer back."""

    @property
    def n_cached(self) -> int:
        return len(self.own_prompt) + self.n_fed

    @property
    def done(self) -> bool:
        """Whether the answer has ended and the model has also read its last token."""
        return self.answer.finish_reason is not None and self.n_fed >= len(self.answer.ids)


class Batch:
    """The rows being decoded. Row i uses slot i of the KV cache and of the capture."""

    def __init__(
        self,
        model: PreTrainedModel,
        spec: CaptureSpec,
        prefix: Prefix,
        n_slots: int,
        n_tokens: int,
        forward_hooks: Callable[[Step], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._forward_hooks = forward_hooks
        self.model = model
        self.prefix = prefix
        self.n_slots = n_slots
        self.rows: list[Row] = []
        embeddings = torch.empty(0, dtype=model.dtype, device=model.device)
        self.cache = Cache(spec.architecture, n_slots, n_tokens, like=embeddings)
        self.capture = Capture(model, spec, n_slots)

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
        decoding = list(self.rows)
        self._checkpoint_provisional_rows()
        packed = pack(
            newest=[row.answer.ids[-1] for row in decoding],
            cached=[row.n_cached for row in decoding],
            prompts=(row.own_prompt for row in new_rows),
        )
        step = Step(self.cache, self.prefix.cache, packed, len(decoding))
        with self.capture.recording(step), self._forward_hooks(step):
            logits = self.model(
                input_ids=torch.tensor([packed.ids], device=self.model.device),
                position_ids=step.positions[None],
                # accelerate would move a tensor to the first GPU, and the last one indexes by it.
                logits_to_keep=step.last_token_list,
                use_cache=False,
                step=step,
            ).logits
        self.rows += new_rows
        self._advance(decoding)
        self.capture.start(slice(len(decoding), len(self.rows)), self.prefix.max_state)
        return logits[0].to(self.model.device)

    def _checkpoint_provisional_rows(self) -> None:
        for slot, row in enumerate(self.rows):
            if row.answer.provisional and row.capture_index is not None:
                row.checkpoints[row.n_fed] = self.capture.values[slot].clone()
            else:
                row.checkpoints.clear()

    def _advance(self, decoding: Sequence[Row]) -> None:
        for slot, row in enumerate(decoding):
            row.n_fed += 1
            if TOKENS in self.capture.spec.positions and row.capture_index is not None:
                row.token_states.append(self.capture.newest[slot].to("cpu", copy=True))
        self.capture.advance(
            counts=[row.n_fed for row in decoding],
            least_likely=[row.answer.newest_is_least_likely() for row in decoding],
        )

    def remove_finished(self, values: Tensor) -> list[Row]:
        """Remove the rows that are done, and copy their positions' values into `values`."""
        finished, running = [], {}
        for slot, row in enumerate(self.rows):
            if not row.done:
                running[slot] = row
            elif not row.unconditional:
                self._save_values(slot, values)
                finished.append(row)
        if len(running) < len(self.rows):
            self.reorder(list(running.values()), list(running))
        return finished

    def _save_values(self, slot: int, values: Tensor) -> None:
        if (row := self.rows[slot]).capture_index is None:
            return
        length = len(row.answer.ids)
        cut_back = length < row.n_fed
        values[row.capture_index] = (
            row.checkpoints[length] if cut_back else self.capture.values[slot]
        )
        row.checkpoints.clear()
        del row.token_states[length:]

    def reorder(self, rows: Sequence[Row], sources: Sequence[int]) -> None:
        """Continue with these rows, each from the state of its source slot.

        A row stays in its source where it can, so no slot is overwritten before it is copied.
        """
        placed, moving = dict[int, Row](), []
        for row, source in zip(rows, sources, strict=True):
            if source < len(rows) and source not in placed:
                placed[source] = row
            else:
                moving.append((row, source))
        free_slots = [slot for slot in range(len(rows)) if slot not in placed]
        for free_slot, (row, source) in zip(free_slots, moving, strict=True):
            self.cache.move(source, free_slot, row.n_cached)
            if row.capture_index is not None:
                self.capture.move(source, free_slot)
            placed[free_slot] = row
        self.rows = [placed[slot] for slot in range(len(rows))]


def _shares_prompt(rows: Sequence[Row], number: int) -> bool:
    """Say whether a row is a sample that can copy the prefill of the row before it."""
    row, before = rows[number], rows[number - 1]
    return number > 0 and row.seed is not None and row.own_prompt == before.own_prompt
