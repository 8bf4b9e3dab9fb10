"""Check the choices of multiple-choice rows, and find the probability of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from probestack.engine.requests import Request
from probestack.errors import DataError, listed
from probestack.models.prompts import PromptBuilder
from probestack.store import schema
from probestack.store.recipe import PromptRecipe

if TYPE_CHECKING:
    from probestack.engine.results import Generation
    from probestack.engine.runner import ModelRunner


def require_choices(rows: pl.DataFrame, prompt: PromptRecipe) -> None:
    """Refuse rows that lack the choices which the prompt shows."""
    if not prompt.shows_choices:
        return
    counts = schema.with_optional_inputs(rows)["choices"].list.len().fill_null(0)
    if len(without := rows["id"].filter(counts == 0)):
        raise DataError(
            f"The prompt shows each question's choices, and {len(without):,} of the {len(rows):,} "
            f"rows have none (ids: {listed(without, 5)}); name their column with --choices-column, "
            "leave those rows out, or choose a --task and --template without choices."
        )


@dataclass(frozen=True)
class LetterScoring:
    """The scoring of each choice's letter as the start of the answer, for the rows of one shard.

    Letters of one token are watched in the pass that reads the prompt, and so cost nothing.
    """

    requests: list[Request]
    """Every draw's request. The main ones watch their letters' first tokens."""
    letters: list[list[list[int]]]
    """The tokens of each row's letters. It is empty if no letters are scored."""

    @classmethod
    def of(
        cls, rows: pl.DataFrame, requests: Sequence[Request], prompts: PromptBuilder
    ) -> "LetterScoring":
        # A model that thinks does not begin with a letter, so a letter there would say nothing.
        if not prompts.recipe.shows_choices or prompts.recipe.thinking or prompts.opened_thinking:
            return cls(list(requests), [])
        n_draws, watching = len(requests) // len(rows), list(requests)
        mains = zip(requests[::n_draws], rows["choices"].list.len(), strict=True)
        letters = [prompts.letter_ids(main.prompt_ids, n_choices) for main, n_choices in mains]
        watching[::n_draws] = [
            replace(main, watched_ids=[ids[0] for ids in own])
            for main, own in zip(requests[::n_draws], letters, strict=True)
        ]
        return cls(watching, letters)

    def probabilities(self, runner: "ModelRunner", generation: "Generation") -> pl.Series:
        """Return each row's probabilities, which add up to one. Longer letters are read now."""
        mains = [request for request in self.requests if request.watched_ids]
        longer = [
            Request(main.prompt_ids, ids, captured=False)
            for main, own in zip(mains, self.letters, strict=True)
            for ids in own
            if len(ids) > 1
        ]
        read = iter(runner.engine.generate(longer, runner.decoder).answers if longer else ())
        by_row = []
        for own, firsts in zip(self.letters, generation.watched_logprobs, strict=True):
            logprobs = [
                sum(next(read).logprobs) if len(ids) > 1 else first
                for ids, first in zip(own, firsts, strict=True)
            ]
            by_row.append(np.exp(logprobs - np.logaddexp.reduce(logprobs)).tolist())
        return pl.Series(by_row, dtype=schema.OPTIONAL_SAMPLES["choice_probabilities"])
