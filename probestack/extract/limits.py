"""Refusing, before any decoding, the rows that would not fit the model's context."""

import polars as pl

from probestack.config.extract import CONTRAST_PAIR
from probestack.errors import DataError, listed
from probestack.extract.prompts import Prompter
from probestack.store.manifest import Recipe

# Tokens that a row may add beyond one a byte: its context's label, a space, a shifted boundary.
_SPARE_TOKENS = 16
_ROWS_TOKENISED_AT_ONCE = 256


def require_fit(
    rows: pl.DataFrame, prompter: Prompter, recipe: Recipe, context_tokens: int
) -> None:
    max_new_tokens = recipe.decoding.max_new_tokens
    if CONTRAST_PAIR[0] in recipe.capture.positions:
        context_tokens -= max(map(len, prompter.contrast_endings()))
    # No token is shorter than a byte, so only the long rows need to be tokenised here.
    (shared,) = prompter.encode([prompter.text("")])
    own = sum(
        pl.col(name).str.len_bytes().fill_null(0)
        * max(1, prompter.recipe.template.count(f"{{{name}}}"))
        for name in ("question", "context")
    )
    # A given answer may have sampled ones beside it.
    least = max_new_tokens if recipe.decoding.samples else 0
    answer = pl.col("response").str.len_bytes().fill_null(max_new_tokens).clip(least)
    suspects = rows.filter(answer + own + len(shared) + _SPARE_TOKENS > context_tokens)
    for some in suspects.iter_slices(_ROWS_TOKENISED_AT_ONCE):
        too_long = []
        for row, request in zip(some.iter_rows(named=True), prompter.requests(some), strict=True):
            n_prompt = len(request.prompt_ids)
            n_answer = max_new_tokens if request.given_ids is None else len(request.given_ids)
            n_answer = max(n_answer, least)
            if n_prompt + n_answer > context_tokens:
                opening = (row["question"] or row["response"])[:40]
                too_long.append(f"{row['id']} ({opening!r}: {n_prompt:,} + {n_answer:,} tokens)")
        if too_long:
            raise DataError(
                f"The model's context holds {context_tokens:,} tokens, too few for the prompt and "
                f"answer of these rows: {listed(too_long, most=3)}; shorten or remove them, or "
                "extract with lower --shots or --max-new-tokens."
            )
