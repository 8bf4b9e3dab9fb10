"""Run a model as transformers does, with its own attention and its own cache.

One unpadded row at a time is the reference. Padding and the cache are optimisations, and each is
used only where `engine/check.py` has seen it give the reference's results.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel
from transformers.generation.utils import ALL_CACHE_NAMES

from probestack.engine.backends.attention import ScoreOptions
from probestack.engine.backends.base import Backend, Prompts, RowCache, Step
from probestack.engine.backends.context import context_features, weight_blocks
from probestack.engine.backends.packing import rectangle
from probestack.engine.requests import Budget
from probestack.engine.rows import Prefix, Row, Transcript
from probestack.models.attention_calls import AttentionCall, watching_attention

_MAX_PADDING_SHARE = 1 / 4


class StockBackend(Backend):
    """Decode batches of prompts of similar length. A batch ends before the next one starts."""

    name = "stock"

    def __init__(
        self,
        model: PreTrainedModel,
        pads_left: bool = True,
        caches: bool = True,
        pads_right: bool = True,
    ) -> None:
        """`pads_left` allows batches in decoding, and `pads_right` in reading."""
        super().__init__(model)
        self.batches, self.caches, self._pads_right = pads_left, caches, pads_right

    def open_cache(self, prefix: Prefix) -> RowCache:
        if not self.caches:
            return _NoCache(self.model.device)
        takes_positions = "position_ids" in signature(self.model.forward).parameters
        return _ModelCache(self.model.device, self.batches and takes_positions)

    def cache_bytes(self, n_tokens: int) -> int:
        per_token = self.architecture.cache_values_per_token * self.model.dtype.itemsize
        # transformers copies its cache to add a token or to drop a row, so two exist at once.
        return 2 * (n_tokens * per_token + self._recurrent_bytes)

    @cached_property
    def _recurrent_bytes(self) -> int:
        """The size of one row's recurrent states, which is its whole cache after one token."""
        if not (self.batches and self.architecture.mixes_without_attention):
            return 0
        ids = torch.ones(1, 1, dtype=torch.long, device=self.model.device)
        output = self.model(input_ids=ids, use_cache=True)
        caches = (output[name] for name in ALL_CACHE_NAMES if name in output)
        layers = [vars(layer) for cache in caches for layer in getattr(cache, "layers", [cache])]
        return sum(leaf.nbytes for leaf in tree_leaves(layers) if isinstance(leaf, Tensor))

    def reading_step(self, prefix: Prefix, transcripts: Sequence[Transcript]) -> Step:
        # Padding on the right needs no mask, since no token of a causal model sees a later one.
        ids = rectangle([[*each.own_prompt, *each.answer] for each in transcripts])
        scored, prompts = list[int](), []
        for row, transcript in enumerate(transcripts):
            start = row * ids.shape[1]
            prompts.append(range(start, start + len(transcript.own_prompt)))
            scored += range(prompts[-1][-1], start + transcript.n_tokens)
        return _ReadingStep(
            torch.from_numpy(ids).to(self.model.device), scored, prompts, transcripts
        )

    def sort_key(self, transcript: Transcript) -> tuple[int, list[int]]:
        return -transcript.n_tokens, list(transcript.own_prompt)

    def n_to_prefill(self, waiting: Iterable[Prompts], n_running: int, budget: Budget) -> int:
        lengths = ([len(prompt) for prompt in prompts] for prompts in waiting)
        return 0 if n_running else _n_in_rectangle(lengths, budget.padded_tokens, budget)

    def n_to_read(self, waiting: Iterable[Transcript], budget: Budget) -> int:
        lengths = ([transcript.n_tokens] for transcript in waiting)
        return _n_in_rectangle(lengths, budget.reading_tokens if self._pads_right else 0, budget)


def _n_in_rectangle(groups: Iterable[list[int]], max_tokens: int, budget: Budget) -> int:
    """Count the first groups of lengths that fit one padded batch which is not mostly padding."""
    n_groups = n_rows = n_tokens = longest = 0
    for lengths in groups:
        n_rows, n_tokens = n_rows + len(lengths), n_tokens + sum(lengths)
        longest = max(longest, *lengths)
        size = n_rows * longest
        wasteful = size - n_tokens > _MAX_PADDING_SHARE * size + budget.prompt_tokens
        if n_groups and (size > max_tokens or wasteful):
            break
        n_groups += 1
    return n_groups


class _StockStep(Step):
    def __init__(
        self,
        ids: Tensor,
        scored_tokens: Sequence[int],
        prompt_tokens: Prompts,
        arguments: dict[str, Any] | None = None,
        on_output: Callable[[Any], object] = id,
    ) -> None:
        super().__init__(ids, scored_tokens, prompt_tokens)
        self._arguments = {"input_ids": ids, "use_cache": False, **(arguments or {})}
        self._on_output = on_output

    def run(self, model: PreTrainedModel) -> Any:
        output = model(**self._arguments)
        self._on_output(output)
        return output


class _ReadingStep(_StockStep):
    """A pass over whole rows, which can also measure their attention on the context."""

    def __init__(
        self,
        ids: Tensor,
        scored_tokens: Sequence[int],
        prompt_tokens: Prompts,
        transcripts: Sequence[Transcript],
    ) -> None:
        super().__init__(ids, scored_tokens, prompt_tokens)
        self._transcripts = transcripts

    def run(self, model: PreTrainedModel) -> Any:
        with watching_attention(model, self._measure) if self.context_watchers else nullcontext():
            return super().run(model)

    def _measure(self, call: AttentionCall) -> None:
        if call.module not in self.context_watchers:
            return
        options, sinks = ScoreOptions.of(call.queries, call.arguments), call.arguments.get("s_aux")
        masks = None if call.mask is None else call.mask.expand(len(self.ids), -1, -1, -1)
        features = []
        for row, transcript in enumerate(self._transcripts):
            scored = slice(len(transcript.own_prompt) - 1, transcript.n_tokens)
            queries = call.queries[row, :, scored].transpose(0, 1)
            keys = call.keys[row, :, : scored.stop].to(queries)
            mask = None if masks is None else masks[row, :, scored]
            for weights in weight_blocks(queries, keys, mask, options, sinks):
                features.append(context_features(weights, transcript.context))
        self.report_context(call.module, features)


class _ModelCache(RowCache):
    """The model's own cache, of rows that are padded on the left."""

    def __init__(self, device: torch.device, gives_positions: bool) -> None:
        self._device, self._gives_positions = device, gives_positions
        self._caches: dict[str, Any] = {}
        """The cache that the model returned, under the name that the model gave it."""
        self._mask = torch.empty(0, 0)
        """Zero for padding and one for a token, as (row, token)."""
        self._is_padded = False

    def step(self, running: Sequence[Row], new: Sequence[Row]) -> Step:
        sequences = [*(row.answer.ids[-1:] for row in running), *(row.own_prompt for row in new)]
        width = max(map(len, sequences))
        if running:
            self._mask = pad(self._mask, (0, 1), value=1)
        else:
            self._mask = self._tensor([[0] * (width - len(s)) + [1] * len(s) for s in sequences])
            self._caches, self._is_padded = {}, min(map(len, sequences)) < width
        arguments = {"use_cache": True, **self._caches}
        if self._is_padded:
            arguments["attention_mask"] = self._mask
        if self._gives_positions:
            arguments["position_ids"] = (self._mask.cumsum(1)[:, -width:] - 1).clamp_(min=0)
        ids = [[sequence[0]] * (width - len(sequence)) + list(sequence) for sequence in sequences]
        ends = [(row + 1) * width for row in range(len(sequences))]
        prompts = [
            range(end - len(row.own_prompt), end) for row, end in zip(new, ends, strict=False)
        ]
        newest = [end - 1 for end in ends]
        return _StockStep(self._tensor(ids), newest, prompts, arguments, self._keep_cache)

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _keep_cache(self, output: Any) -> None:
        self._caches = {name: output[name] for name in ALL_CACHE_NAMES if name in output}

    def reorder(self, sources: Sequence[int]) -> None:
        if not sources:
            self._caches = {}
        elif list(sources) != list(range(len(self._mask))):
            rows = self._tensor(sources)
            for cache in self._caches.values():
                cache.reorder_cache(rows)
            self._mask = self._mask[rows]


class _NoCache(RowCache):
    """No cache at all: the only row is read again from its start at every step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def step(self, running: Sequence[Row], new: Sequence[Row]) -> Step:
        (row,) = *running, *new
        ids = torch.tensor([[*row.own_prompt, *row.answer.ids]], device=self._device)
        return _StockStep(ids, [ids.shape[1] - 1], [range(len(row.own_prompt))] if new else [])

    def reorder(self, sources: Sequence[int]) -> None:
        """Do nothing, since nothing is remembered."""
