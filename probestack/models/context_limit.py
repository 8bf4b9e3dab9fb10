"""Check that prompts and their answers fit the model's context."""

import polars as pl

from probestack.errors import DataError, listed
from probestack.models.prompts import PromptBuilder
from probestack.sites import CONTRAST_PAIR
from probestack.store.recipe import Recipe
from probestack.store.schema import with_optional_inputs

# A row needs at most one token a byte, plus these for its context's label, a space and the seams.
_SPARE_TOKENS = 16
_ROWS_TOKENISED_AT_ONCE = 256


def usable_context(prompts: PromptBuilder, recipe: Recipe, context_tokens: int) -> int:
    """Return the tokens that are left for a prompt and its answer, beside any ending."""
    if CONTRAST_PAIR[0] in recipe.capture.positions:
        return context_tokens - max(map(len, prompts.contrast_endings()))
    return context_tokens


def require_fit(
    rows: pl.DataFrame, prompts: PromptBuilder, recipe: Recipe, context_tokens: int
) -> None:
    """Refuse, by name, the rows whose prompt and answer do not fit the model's context."""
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
        too_long = []
        for row, request in zip(chunk.iter_rows(named=True), prompts.tokenize(chunk), strict=True):
            n_prompt = len(request.prompt_ids)
            n_answer = max_new_tokens if request.given_ids is None else len(request.given_ids)
            n_answer = max(n_answer, min_answer)
            if n_prompt + n_answer > context_tokens:
                opening = (row["question"] or row["response"] or row["context"] or "")[:40]
                too_long.append(f"{row['id']} ({opening!r}: {n_prompt:,} + {n_answer:,} tokens)")
        if too_long:
            raise DataError(
                f"The model's context holds {context_tokens:,} tokens, too few for the prompt and "
                f"answer of these rows: {listed(too_long, most=3)}; shorten or remove them, or "
                "extract with lower --shots or --max-new-tokens."
            )
