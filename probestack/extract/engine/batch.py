"""The rows being decoded together, and the forward pass that advances them all."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from probestack.extract.engine.answers import Answer
from probestack.extract.engine.attention import Cache, Step
from probestack.extract.engine.capture import Capture, Sites
from probestack.extract.engine.positions import EVERY_TOKEN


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
    own_prompt: Sequence[int]
    """The prompt after the shared prefix; never empty."""
    given_ids: Sequence[int] | None = None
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
        self, model: PreTrainedModel, sites: Sites, prefix: Prefix, n_slots: int, n_tokens: int
    ) -> None:
        self.model = model
        self.prefix = prefix
        self.n_slots = n_slots
        self.rows: list[Row] = []
        embeddings = torch.empty(0, dtype=model.dtype, device=model.device)
        self.cache = Cache(sites.architecture, n_slots, n_tokens, like=embeddings)
        self.capture = Capture(model, sites, n_slots)

    def forward(self, new_rows: Sequence[Row]) -> Tensor:
        """Feed each row its newest token and each new row its prompt; return their logits."""
        continued = list(self.rows)
        self._remember_provisional_values()
        step = Step(
            self.cache,
            self.prefix.cache,
            cached=[row.n_cached for row in continued],
            prompt_lengths=[len(row.own_prompt) for row in new_rows],
        )
        ids = [row.answer.ids[-1] for row in continued]
        ids += [token for row in new_rows for token in row.own_prompt]
        with self.capture.listening(step):
            logits = self.model(
                input_ids=torch.tensor([ids], device=self.model.device),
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
            if row.answer.provisional:
                row.values_before[row.n_fed] = self.capture.values[slot].clone()
            else:
                row.values_before.clear()

    def _advance(self, continued: Sequence[Row]) -> None:
        for slot, row in enumerate(continued):
            row.n_fed += 1
            if EVERY_TOKEN in self.capture.sites.positions:
                row.token_states.append(self.capture.newest[slot].to("cpu", copy=True))
        self.capture.advance(
            counts=[row.n_fed for row in continued],
            least_likely=[row.answer.newest_is_least_likely() for row in continued],
        )

    def retire(self, values: Tensor) -> list[Row]:
        """Take out the rows that are done, copying their positions into `values[row.index]`."""
        retired = []
        # From the end, so that the row which fills a gap is one that stays.
        for slot in reversed(range(len(self.rows))):
            row = self.rows[slot]
            if not row.done:
                continue
            length = len(row.answer.ids)
            cut_back = length < row.n_fed
            values[row.index] = row.values_before[length] if cut_back else self.capture.values[slot]
            row.values_before.clear()
            del row.token_states[length:]
            retired.append(row)
            self._fill(slot)
        return retired

    def _fill(self, slot: int) -> None:
        last = self.rows.pop()
        if slot < len(self.rows):
            self.rows[slot] = last
            self.cache.move(len(self.rows), slot, last.n_cached)
            self.capture.move(len(self.rows), slot)
