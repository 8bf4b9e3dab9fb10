"""Run a model on one unpadded sequence that holds the tokens of many rows.

The model is stock transformers, given explicit positions. For the length of a pass it hands its
queries, keys and values to `PackedStep.attend`, which keeps the rows apart. A query attends to one
copy of the prefix that all rows share and to its own row, and the two results are merged.
"""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from probestack.engine.backends.attention import BlockAttention, ScoreOptions, attention_scores
from probestack.engine.backends.base import Backend, Prompts, RowCache, Step
from probestack.engine.backends.cache import PooledCache, pool_for
from probestack.engine.backends.context import attend_with_weights
from probestack.engine.backends.inspection import AttentionLayer, inspect_attention
from probestack.engine.backends.layout import MASKED, Layout
from probestack.engine.backends.packing import Packed, n_shared, pack
from probestack.engine.requests import Budget
from probestack.engine.rows import Prefix, Row, Transcript
from probestack.models.attention_calls import attention_named, configs_of

_NAME = "probestack"

_SHARED_TOKEN_WEIGHT = 1 / 8
"""The relative cost of a shared prompt token, which needs only attention and capture."""

_SOURCE_TOKENS = 128
"""Rows that share this many tokens are answers to one source, however long they are."""

_running_step: ContextVar["PackedStep"] = ContextVar("running_step")


class PackedBackend(Backend):
    """Decode with continuous batching: a new row starts as soon as there is room for it."""

    name = "packed"
    shares_prefix = True
    gives_attention_weights = True

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.layers = inspect_attention(model, self.architecture)
        self.configs = configs_of(model)
        sizes = (
            each.n_kv_heads * each.width * each.dtype.itemsize for each in self.layers.values()
        )
        self._token_bytes = sum(sizes)
        AttentionInterface.register(_NAME, _attend_in_running_step)

    def open_cache(self, prefix: Prefix) -> RowCache:
        return _PackedCache(self, prefix)

    def cache_bytes(self, n_tokens: int) -> int:
        return pool_for(n_tokens) * self._token_bytes

    def reading_step(self, prefix: Prefix, transcripts: Sequence[Transcript]) -> Step:
        return PackedStep(self, prefix, pack([], transcripts), transcripts)

    def sort_key(self, transcript: Transcript) -> tuple[int, list[int]]:
        # Prompts within a factor of two in length are sorted by their tokens, to share the most.
        return -len(transcript.own_prompt).bit_length(), list(transcript.own_prompt)

    def n_to_prefill(self, waiting: Iterable[Prompts], n_running: int, budget: Budget) -> int:
        n_groups, cost = 0, 0.0
        previous: Sequence[int] = ()
        for prompts in waiting:
            for prompt in prompts:
                if n_groups:
                    cost += len(prompt) - (1 - _SHARED_TOKEN_WEIGHT) * n_shared(previous, prompt)
                previous = prompt
            if cost > budget.prompt_tokens:
                break
            n_groups += 1
        return n_groups

    def n_to_read(self, waiting: Iterable[Transcript], budget: Budget) -> int:
        n_rows = n_tokens = 0
        previous: Sequence[int] = ()
        for transcript in waiting:
            n_saved = n_shared(previous, transcript.own_prompt)
            n_added = transcript.n_tokens - n_saved
            # Answers to one source stay together in a longer pass, to read that source only once.
            has_source = n_saved > min(n_added, _SOURCE_TOKENS)
            limit = n_saved + 4 * budget.reading_tokens if has_source else budget.reading_tokens
            if n_rows and n_tokens + n_added > limit:
                break
            n_rows, n_tokens, previous = n_rows + 1, n_tokens + n_added, transcript.own_prompt
        return n_rows


class _PackedCache(RowCache):
    def __init__(self, backend: PackedBackend, prefix: Prefix) -> None:
        self._backend, self._prefix = backend, prefix
        self.pools = PooledCache(backend.layers.values())

    def step(self, running: Sequence[Row], new: Sequence[Row]) -> Step:
        prompts = [Transcript(row.own_prompt) for row in new]
        self.pools.arrange([row.n_cached + 1 for row in running], [row.n_cached for row in new])
        return PackedStep(self._backend, self._prefix, pack(running, prompts), prompts, self.pools)

    def reorder(self, sources: Sequence[int]) -> None:
        self.pools.places = [self.pools.places[source] for source in sources]


class PackedStep(Step):
    """A pass over one packed sequence."""

    def __init__(
        self,
        backend: PackedBackend,
        prefix: Prefix,
        packed: Packed,
        new: Sequence[Transcript],
        pools: PooledCache | None = None,
    ) -> None:
        scored, prompts = list(range(packed.n_running)), []
        for indices, transcript in zip(packed.indices, new, strict=True):
            prompts.append(indices[: len(transcript.own_prompt)])
            scored += indices[len(transcript.own_prompt) - 1 :]
        super().__init__(torch.tensor([packed.ids], device=backend.model.device), scored, prompts)
        self._backend, self._prefix, self._packed, self._pools = backend, prefix, packed, pools
        self._transcripts, self._layouts = new, dict[torch.device, Layout]()

    @property
    def _measures_context(self) -> bool:
        """Whether the scored tokens attend apart from the others, in a way that shows weights."""
        return bool(self.context_watchers) and self._pools is None

    def _layout_on(self, device: torch.device) -> Layout:
        # The layers may be spread over several GPUs, and each needs the indices on its own.
        if device not in self._layouts:
            packed, places = self._packed, self._pools.places if self._pools else []
            if self._measures_context:
                packed = replace(packed, indices=[list(each[:-1]) for each in self.prompt_tokens])
            self._layouts[device] = Layout(packed, places, len(self._prefix.ids), device)
        return self._layouts[device]

    def run(self, model: PreTrainedModel) -> Any:
        positions = self._layout_on(self.ids.device).positions[None]
        token = _running_step.set(self)
        try:
            with attention_named(_NAME, self._backend.configs):
                return model(input_ids=self.ids, position_ids=positions, use_cache=False)
        finally:
            _running_step.reset(token)

    def attend(
        self,
        module: nn.Module,
        queries: Tensor,
        cached: Tensor,
        options: ScoreOptions,
        sinks: Tensor | None,
    ) -> Tensor:
        """Attend with the queries of (token, head, feature), and return that shape.

        `cached` has the tokens' keys and values side by side, as (token, kv_head, feature).
        """
        layer, layout = self._backend.layers[module], self._layout_on(queries.device)
        self._remember(layer, layout, cached)
        output = self._attend_in_blocks(layer, layout, queries, cached, options, sinks)
        if not self._measures_context:
            return output
        output = output.to(cached.dtype)
        features = []
        for indices, transcript in zip(self._packed.indices, self._transcripts, strict=True):
            # A row's scored tokens are its own, so they stand side by side.
            scored = slice(indices[len(transcript.own_prompt) - 1], indices[-1] + 1)
            row, context = self._whole_row(layer, cached, indices), transcript.context
            output[scored], measured = attend_with_weights(
                queries[scored], row, context, layer.window, options, sinks
            )
            features.append(measured)
        if module in self.context_watchers:
            self.report_context(module, features)
        return output

    def _whole_row(self, layer: AttentionLayer, cached: Tensor, indices: list[int]) -> Tensor:
        """Return a row's keys and values after the prefix's, as (kv_head, token, feature)."""
        prefix = self._prefix.cache[layer.number] if self._prefix.ids else ()
        own = cached.index_select(0, torch.tensor(indices, device=cached.device))
        return torch.cat([*prefix, own.transpose(0, 1)], 1)

    def _attend_in_blocks(
        self,
        layer: AttentionLayer,
        layout: Layout,
        queries: Tensor,
        cached: Tensor,
        options: ScoreOptions,
        sinks: Tensor | None,
    ) -> Tensor:
        """Return the float32 attention of the layout's tokens. That of any others is undefined."""
        attended = BlockAttention(queries, layer.width - queries.shape[2], layer.window, options)
        for pool, block in layout.cached_blocks.items():
            attended.add(block, self._pool(pool, layer))
        for block in layout.new_blocks:
            attended.add(block, cached.transpose(0, 1)[None])
        for block in layout.prefix_blocks:
            attended.add(block, self._prefix.cache[layer.number])
        if self.keeps_weights and layer.number == len(self._backend.layers) - 1:
            self.weights = self._attention_weights(layer, layout, queries, options)
        if sinks is None:
            return attended.output
        # A sink is a key with a learnt score and a value of zero.
        return attended.output * torch.sigmoid(attended.logsumexp - sinks.flatten())[..., None]

    def _remember(self, layer: AttentionLayer, layout: Layout, cached: Tensor) -> None:
        if self.prefix_cache is not None:
            self.prefix_cache[layer.number] = cached.transpose(0, 1)[None].contiguous()
        for pool, write in layout.writes.items():
            entries = cached.index_select(0, write.tokens)
            self._pool(pool, layer)[write.slots, :, write.offsets] = entries

    def _pool(self, pool: int, layer: AttentionLayer) -> Tensor:
        assert self._pools
        return self._pools.of_layer(pool, layer)

    def _attention_weights(
        self, layer: AttentionLayer, layout: Layout, queries: Tensor, options: ScoreOptions
    ) -> Tensor | None:
        """Compute the running rows' whole softmax, which `attend` never puts together."""
        if not (n_rows := self._packed.n_running):
            return None
        n_prefix, (_, n_heads, size) = len(self._prefix.ids), queries.shape
        n_keys = n_prefix + max(block.n_keys for block in layout.cached_blocks.values())
        scores = torch.full((n_rows, n_heads, n_keys), MASKED, device=queries.device)
        for pool, block in layout.cached_blocks.items():
            keys = self._pool(pool, layer)[: len(block.queries), :, : block.n_keys, :size]
            own = attention_scores(queries[block.queries], keys, block.bias(layer.window), options)
            scores[block.queries[:, 0], :, n_prefix : n_prefix + block.n_keys] = own[:, :, 0]
        if n_prefix:
            keys = self._prefix.cache[layer.number][..., :size]
            bias = layout.prefix_block(np.arange(n_rows)).bias(layer.window)
            shared = attention_scores(queries[None, :n_rows], keys, bias, options)
            scores[..., :n_prefix] = shared[0].transpose(0, 1)
        return scores.softmax(-1)


def _attend_in_running_step(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface. The inputs are (1, head, token, feature)."""
    options = ScoreOptions.of(query, arguments)
    queries = query[0].transpose(0, 1).to(value.dtype).contiguous()
    cached = torch.cat([key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)], -1)
    output = _running_step.get().attend(module, queries, cached, options, arguments.get("s_aux"))
    return output.to(value.dtype)[None], None
