"""Say in a plan where a store will read its rows otherwise than a user may expect."""

import polars as pl

from probestack.errors import listed
from probestack.models.prompts import PromptBuilder
from probestack.store.recipe import Recipe


def control_token_notes(rows: pl.DataFrame, prompts: PromptBuilder) -> list[str]:
    """Name the rows and examples in which a control token's spelling becomes that token."""
    recipe, spellings = prompts.recipe, list(prompts.control_tokens.ids)
    if recipe.escape_control_tokens or not spellings:
        return []
    texts = pl.concat_str("question", "context", "response", separator="\n", ignore_nulls=True)
    examples = [
        (f"example {number}", f"{each.question}\n{each.context or ''}\n{each.answer}")
        for number, each in enumerate(recipe.examples, 1)
    ]
    all_texts = pl.concat(
        [
            pl.DataFrame(examples, {"id": pl.String, "text": pl.String}, orient="row"),
            rows.select("id", text=texts),
        ]
    )
    found = all_texts.filter(pl.col("text").str.contains_any(spellings))
    if found.is_empty():
        return []
    spelling = next(each for each in spellings if each in found["text"][0])
    reason = (
        "this store was begun by release 1; a new store keeps it as text"
        if recipe.chat
        else "the prompt is plain text"
    )
    return [
        f"Caution: these rows spell a control token, such as {spelling}: {listed(found['id'], 5)}. "
        f"The model reads it as that token, because {reason}."
    ]


def leading_space_notes(rows: pl.DataFrame, recipe: Recipe) -> list[str]:
    """Say if the store still lets white space at the start of an answer end it."""
    decoding = recipe.decoding
    generates = decoding.samples or rows["response"].has_nulls()
    if not generates or decoding.keep_leading_space or not any(map(str.isspace, decoding.stop)):
        return []
    return [
        "This store was begun by release 1, so an answer that starts with a stop string such as a "
        "new line is still stored as empty; a new store reads past leading white space."
    ]
