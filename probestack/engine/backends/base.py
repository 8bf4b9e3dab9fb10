"""Define the one interface through which the engine runs a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from probestack.engine.backends.context import NO_ATTENTION
from probestack.engine.backends.packing import rectangle
from probestack.engine.requests import Budget
from probestack.engine.rows import Prefix, Row, Transcript
from probestack.errors import ModelError
from probestack.models.architectures import Architecture

Prompts = Sequence[Sequence[int]]

_GATHERED_TOKENS = 2048


class Step(ABC):
    """One forward pass. Its tokens are numbered as the model's input has them, row after row."""

    def __init__(self, ids: Tensor, scored_tokens: Sequence[int], prompt_tokens: Prompts) -> None:
        self.ids, device = ids, ids.device
        """The model's input, as (row, token)."""
        self.scored_tokens = torch.tensor(scored_tokens, dtype=torch.long, device=device)
        """The tokens whose states and logits are wanted. In decoding that is each row's newest,
        and in reading it is each prompt's last token and its answer's tokens."""
        self.prompt_tokens = prompt_tokens
        """The tokens of each prompt that is read in this pass."""
        self.keeps_weights = False
        """Set this to have a packed step keep the attention weights of the last layer."""
        self.weights: Tensor | None = None
        """Those weights, as (decoding row, head, key). The prefix's keys come first."""
        self.prefix_cache: dict[int, Tensor] | None = None
        """Set this to a dict to have a packed step fill it with its keys and values."""
        self.context_watchers: dict[nn.Module, Callable[[Tensor], object]] = {}
        """Add an attention module to have a reading step pass on its attention on the context, as
        states of (token, feature)."""

    def report_context(self, module: nn.Module, features: Sequence[Tensor]) -> None:
        """Hand the scored tokens' features to a module's watcher. Other tokens have the lowest."""
        scored = torch.cat(list(features))
        states = scored.new_full((self.ids.numel(), scored.shape[1]), NO_ATTENTION)
        states[self.scored_tokens.to(states.device)] = scored
        self.context_watchers[module](states)

    def scored(self, states: Tensor) -> Tensor:
        """Pick the scored tokens from states of (token, feature)."""
        if len(states) != self.ids.numel():
            raise ModelError(
                "This model cannot be captured, because its layers do not return one state for "
                "each token."
            )
        if len(states) == len(self.scored_tokens):
            return states
        return states.index_select(0, self.scored_tokens.to(states.device))

    def prompt_maxima(self, states: Tensor) -> Tensor:
        """Reduce states of (token, feature) to each prompt's element-wise maximum."""
        order, groups = self._prompt_groups
        maxima = [
            states.index_select(0, group.flatten().to(states.device))
            .unflatten(0, group.shape)
            .amax(1)
            for group in groups
        ]
        return torch.cat(maxima).index_select(0, order.to(states.device))

    @cached_property
    def _prompt_groups(self) -> tuple[Tensor, list[Tensor]]:
        """Return each prompt's place among the groups' rows, and each group's (row, token) indices.

        A group is of limited size, so one long prompt does not make all the others long.
        """
        prompts, groups = self.prompt_tokens, list[np.ndarray]()
        longest_first = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        start = 0
        while start < len(prompts):
            n_rows = max(1, _GATHERED_TOKENS // len(prompts[longest_first[start]]))
            groups.append(rectangle([prompts[n] for n in longest_first[start : start + n_rows]]))
            start += n_rows
        places, *tokens = map(torch.from_numpy, (np.argsort(longest_first), *groups))
        return places.to(self.ids.device), [group.to(self.ids.device) for group in tokens]

    @abstractmethod
    def run(self, model: PreTrainedModel) -> Any:
        """Call the model, and return its output."""


class RowCache(ABC):
    """What the model remembers of the rows that are being decoded, in the order of the batch."""

    @abstractmethod
    def step(self, running: Sequence[Row], new: Sequence[Row]) -> Step:
        """Plan the pass that feeds running rows their newest token, and new rows their prompt."""

    @abstractmethod
    def reorder(self, sources: Sequence[int]) -> None:
        """Have row i continue from the row that was at `sources[i]`, and drop the others."""


class Backend(ABC):
    """A way to run one loaded model on many sequences."""

    name: str
    shares_prefix = False
    """Whether the tokens that all prompts begin with are read only once."""
    batches = True
    """Whether several rows can be decoded at once."""
    caches = True
    """Whether a decoding step reads only the newest token, and not the whole sequence again."""
    gives_attention_weights = False

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.architecture = Architecture.of(model)

    @abstractmethod
    def open_cache(self, prefix: Prefix) -> RowCache:
        """Return an empty cache for rows that follow the prefix."""

    @abstractmethod
    def cache_bytes(self, n_tokens: int) -> int:
        """Return the memory that the cache takes for one row of this many tokens."""

    @abstractmethod
    def reading_step(self, prefix: Prefix, transcripts: Sequence[Transcript]) -> Step:
        """Plan the pass that reads whole transcripts."""

    @abstractmethod
    def sort_key(self, transcript: Transcript) -> tuple[int, list[int]]:
        """Return a key that puts those sequences side by side that are best read together.

        Long ones come first, so that a lack of memory shows at once.
        """

    @abstractmethod
    def n_to_prefill(self, waiting: Iterable[Prompts], n_running: int, budget: Budget) -> int:
        """Say how many waiting groups of prompts start in the next step."""

    @abstractmethod
    def n_to_read(self, waiting: Iterable[Transcript], budget: Budget) -> int:
        """Say how many waiting transcripts go into the next pass. That is at least one."""
