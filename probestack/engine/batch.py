"""The rows being decoded together, and the forward pass that advances them all."""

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
    """(layer, key or value, kv_head, token, feature)"""
    peak: Tensor | None = None


@dataclass
class Row:
    index: int
    """Of its request."""
    own_prompt: Sequence[int]
    """The prompt after the shared prefix; never empty."""
    given_ids: Sequence[int] | None = None
    seed: int | None = None
    place: int | None = None
    """Among the captured rows; None if its states are not kept."""
    shadow: bool = False
    """It is fed another row's answer, after a prompt of its own."""
    state: Any = None
    """Whatever its strategy wants to remember."""
    answer: Answer = field(default_factory=Answer)
    n_fed: int = 0
    """Answer tokens that the model has read."""
    token_states: list[Tensor] = field(default_factory=list)
    values_before: dict[int, Tensor] = field(default_factory=dict)
    """By answer length: the positions' values, in case a stop string cuts the answer back."""

    @property
    def n_cached(self) -> int:
        return len(self.own_prompt) + self.n_fed

    @property
    def done(self) -> bool:
        """An answer that has ended is not done until its last token has been read."""
        return self.answer.finish_reason is not None and self.n_fed >= len(self.answer.ids)


class Batch:
    """Row i lives in slot i of the cache and of the capture."""

    def __init__(
        self,
        model: PreTrainedModel,
        spec: CaptureSpec,
        prefix: Prefix,
        n_slots: int,
        n_tokens: int,
        around_pass: Callable[[Step], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._around_pass = around_pass
        self.model = model
        self.prefix = prefix
        self.n_slots = n_slots
        self.rows: list[Row] = []
        embeddings = torch.empty(0, dtype=model.dtype, device=model.device)
        self.cache = Cache(spec.architecture, n_slots, n_tokens, like=embeddings)
        self.capture = Capture(model, spec, n_slots)

    def forward(self, new_rows: Sequence[Row]) -> Tensor:
        """Feed each row its newest token and each new row its prompt; return their logits."""
        is_read = [not _shares_prompt(new_rows, number) for number in range(len(new_rows))]
        logits = self._pass(list(compress(new_rows, is_read)))
        if all(is_read):
            return logits
        originals = list(accumulate(is_read, initial=len(self.rows) - sum(is_read) - 1))[1:]
        copies = [number for number, read in enumerate(is_read) if not read]
        sources = [*range(len(self.rows)), *(originals[number] for number in copies)]
        self.regroup([*self.rows, *(new_rows[number] for number in copies)], sources)
        return logits[sources]

    def _pass(self, new_rows: Sequence[Row]) -> Tensor:
        continued = list(self.rows)
        self._remember_provisional_values()
        packed = pack(
            newest=[row.answer.ids[-1] for row in continued],
            cached=[row.n_cached for row in continued],
            prompts=(row.own_prompt for row in new_rows),
        )
        step = Step(self.cache, self.prefix.cache, packed, len(continued))
        with self.capture.listening(step), self._around_pass(step):
            logits = self.model(
                input_ids=torch.tensor([packed.ids], device=self.model.device),
                position_ids=step.positions[None],
                # On the host, since the last layer may be on another GPU.
                logits_to_keep=step.last_tokens_on_host,
                use_cache=False,
                step=step,
            ).logits
        self.rows += new_rows
        self._advance(continued)
        self.capture.start(slice(len(continued), len(self.rows)), self.prefix.peak)
        return logits[0].to(self.model.device)

    def _remember_provisional_values(self) -> None:
        for slot, row in enumerate(self.rows):
            if row.answer.provisional and row.place is not None:
                row.values_before[row.n_fed] = self.capture.values[slot].clone()
            else:
                row.values_before.clear()

    def _advance(self, continued: Sequence[Row]) -> None:
        for slot, row in enumerate(continued):
            row.n_fed += 1
            if TOKENS in self.capture.spec.positions and row.place is not None:
                row.token_states.append(self.capture.newest[slot].to("cpu", copy=True))
        self.capture.advance(
            counts=[row.n_fed for row in continued],
            least_likely=[row.answer.newest_is_least_likely() for row in continued],
        )

    def retire(self, values: Tensor) -> list[Row]:
        """Take out the rows that are done, copying their positions into `values[row.place]`."""
        retired, staying = [], {}
        for slot, row in enumerate(self.rows):
            if not row.done:
                staying[slot] = row
            elif not row.shadow:
                self._keep_values(slot, values)
                retired.append(row)
        if len(staying) < len(self.rows):
            self.regroup(list(staying.values()), list(staying))
        return retired

    def _keep_values(self, slot: int, values: Tensor) -> None:
        if (row := self.rows[slot]).place is None:
            return
        length = len(row.answer.ids)
        cut_back = length < row.n_fed
        values[row.place] = row.values_before[length] if cut_back else self.capture.values[slot]
        row.values_before.clear()
        del row.token_states[length:]

    def regroup(self, rows: Sequence[Row], sources: Sequence[int]) -> None:
        """Go on with these rows, each from what its source slot has read.

        A row stays in its source where it can, so no slot is overwritten before it is copied.
        """
        placed, moving = dict[int, Row](), []
        for row, source in zip(rows, sources, strict=True):
            if source < len(rows) and source not in placed:
                placed[source] = row
            else:
                moving.append((row, source))
        gaps = [slot for slot in range(len(rows)) if slot not in placed]
        for gap, (row, source) in zip(gaps, moving, strict=True):
            self.cache.move(source, gap, row.n_cached)
            if row.place is not None:
                self.capture.move(source, gap)
            placed[gap] = row
        self.rows = [placed[slot] for slot in range(len(rows))]


def _shares_prompt(rows: Sequence[Row], number: int) -> bool:
    row, before = rows[number], rows[number - 1]
    return number > 0 and row.seed is not None and row.own_prompt == before.own_prompt
