"""Define answers that were made elsewhere, by a server or for another store, and are only read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from threading import Lock

import polars as pl

from probestack.engine.requests import Request
from probestack.models.prompts import PromptBuilder
from probestack.models.source import ModelSource, shared_tokenizer
from probestack.store.recipe import PromptRecipe, Recipe

_loading = Lock()


@dataclass(frozen=True)
class KnownAnswer:
    """One draw's tokens, with what the samples say of it besides the reading model's scores."""

    prompt_ids: Sequence[int]
    response_ids: Sequence[int]
    response: str
    finish_reason: str
    retokenized: bool
    """Whether the tokens were made from the text, so that they may not be those generated."""


class AnswerSource(ABC):
    """Where a worker gets the answers that its model reads. It is sent along with each task."""

    @abstractmethod
    def fetch(self, rows: pl.DataFrame, model: ModelSource, recipe: Recipe) -> list[KnownAnswer]:
        """Return every draw of the first row, then every draw of the second, and so on.

        This needs no weights, so a worker can do it while it reads another shard.
        """

    def check(self, rows: pl.DataFrame, model: ModelSource, recipe: Recipe) -> None:  # noqa: B027
        """Raise now what `fetch` would raise for any rows, before a worker loads the model."""


def reading_requests(known: Sequence[KnownAnswer], recipe: Recipe) -> list[Request]:
    """Make the request that has the model read each answer."""
    n_draws, every_draw = 1 + recipe.decoding.samples, recipe.capture.sample_activations
    return [
        Request(each.prompt_ids, each.response_ids, captured=every_draw or index % n_draws == 0)
        for index, each in enumerate(known)
    ]


def with_known_answers(samples: pl.DataFrame, known: Sequence[KnownAnswer]) -> pl.DataFrame:
    """Put in each answer's own text and ending, which reading its tokens cannot tell."""
    return samples.with_columns(
        response=pl.Series([each.response for each in known]),
        finish_reason=pl.Series([each.finish_reason for each in known]),
        retokenized=pl.Series([each.retokenized for each in known]),
    )


def cached_prompts(model: ModelSource, recipe: PromptRecipe) -> PromptBuilder:
    """Return a model's prompts, without loading its tokenizer again for each shard."""
    # A worker starts two shards at once, and importing transformers is not safe on two threads.
    with _loading:
        return _load_prompts(model, recipe)


def forget_prompts() -> None:
    """Drop the cached prompts, which would keep a caller's loaded model in memory."""
    _load_prompts.cache_clear()


@lru_cache(maxsize=1)
def _load_prompts(model: ModelSource, recipe: PromptRecipe) -> PromptBuilder:
    return PromptBuilder(recipe, shared_tokenizer(model))
