"""Check that prompts and their answers fit the model's context."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import polars as pl

from probestack.errors import DataError, listed
from probestack.models.prompts import PromptBuilder
from probestack.sites import CONTRAST_PAIR
from probestack.store.recipe import Recipe
from probestack.store.schema import with_optional_inputs

# A row needs at most one token a byte, plus these for its context's label, a space and the seams.
_SPARE_TOKENS = 16
_ROWS_TOKENISED_AT_ONCE = 256


@dataclass(frozen=True)
class RowLength:
    """The tokens that a row needs of the model's context."""

    row: dict[str, Any]
    n_prompt: int
    n_answer: int

    @classmethod
    def of(
        cls,
        row: dict[str, Any],
        prompt_ids: Sized,
        given_ids: Sized | None,
        max_new_tokens: int,
        min_answer: int = 0,
    ) -> "RowLength":
        n_answer = max_new_tokens if given_ids is None else len(given_ids)
        return cls(row, len(prompt_ids), max(n_answer, min_answer))

    def fits(self, n_tokens: int) -> bool:
        return self.n_prompt + self.n_answer <= n_tokens

    @property
    def longest_part(self) -> str:
        """The name of the row's longest text, which is the one to shorten."""
        row = self.row
        texts = {name: row.get(name) or "" for name in ("question", "context", "response")}
        texts["conversation"] = "".join(turn["content"] for turn in row.get("messages") or ())
        texts["choices"] = "".join(row.get("choices") or ())
        return max(texts, key=lambda name: len(texts[name]))

    def __str__(self) -> str:
        row = self.row
        opening = (row["question"] or row["response"] or row["context"] or "")[:40]
        return f"{row['id']} ({opening!r}: {self.n_prompt:,} + {self.n_answer:,} tokens)"


def usable_context(prompts: PromptBuilder, recipe: Recipe, context_tokens: int) -> int:
    """Return the tokens that are left for a prompt and its answer, beside any ending."""
    if CONTRAST_PAIR[0] in recipe.capture.positions:
        return context_tokens - max(map(len, prompts.contrast_endings()))
    return context_tokens


def require_fit(
    rows: pl.DataFrame, prompts: PromptBuilder, recipe: Recipe, context_tokens: int
) -> None:
    """Refuse to extract, by name, the rows whose prompt and answer do not fit."""
    if too_long := next(overlong_rows(rows, prompts, recipe, context_tokens), None):
        raise DataError(
            f"The model's context holds {usable_context(prompts, recipe, context_tokens):,} "
            "tokens, too few for the prompt and answer of these rows: "
            f"{listed(too_long, most=3)}; shorten or remove them, or extract with lower --shots "
            "or --max-new-tokens."
        )


def overlong_rows(
    rows: pl.DataFrame, prompts: PromptBuilder, recipe: Recipe, context_tokens: int
) -> Iterator[list[RowLength]]:
    """Yield the rows that do not fit, some at a time, so that a refusal need not wait for all."""
    max_new_tokens = recipe.decoding.max_new_tokens
    context_tokens = usable_context(prompts, recipe, context_tokens)
    # No token is shorter than a byte, so only the long rows need to be tokenised here.
    (shared,) = prompts.encode([prompts.text("", context="?")])
    choices = pl.col("choices").list.eval("A. " + pl.element()).list.join("\n")
    texts = {"question": pl.col("question"), "context": pl.col("context"), "choices": choices}
    own = sum(
        text.str.len_bytes().fill_null(0) * max(1, prompts.recipe.template.count(f"{{{name}}}"))
        for name, text in texts.items()
    )
    # A given answer may have sampled ones beside it.
    min_answer = max_new_tokens if recipe.decoding.samples else 0
    answer = pl.col("response").str.len_bytes().fill_null(max_new_tokens).clip(min_answer)
    is_long = answer + own + len(shared) + _SPARE_TOKENS > context_tokens
    # Only the chat template can tell what a conversation's turns add, and whether it takes them.
    long_rows = with_optional_inputs(rows).filter(is_long | pl.col("messages").is_not_null())
    for chunk in long_rows.iter_slices(_ROWS_TOKENISED_AT_ONCE):
        pairs = zip(chunk.iter_rows(named=True), prompts.tokenize(chunk), strict=True)
        lengths = (RowLength.of(row, *ids, max_new_tokens, min_answer) for row, ids in pairs)
        if too_long := [length for length in lengths if not length.fits(context_tokens)]:
            yield too_long
