"""Say in a plan where the model reads the rows otherwise than a user may expect."""

import polars as pl

from probestack.errors import listed
from probestack.models.prompts import PromptBuilder
from probestack.models.turns import SYSTEM, USER
from probestack.store.recipe import Recipe, depends_on_leading_space
from probestack.store.schema import (
    OPTIONAL_INPUTS,
    OPTIONAL_SAMPLES,
    SAMPLES,
    optional_inputs,
    with_optional_inputs,
)

_TEXT_COLUMNS = "question", "context", "response"


def rows_that_spell(rows: pl.DataFrame, spellings: list[str]) -> pl.DataFrame:
    """Return the `id` and the joined `text` of each row that holds one of the spellings."""
    turns = pl.col("messages").list.eval(pl.element().struct.field("content"))
    lists = (each.list.join("\n") for each in (pl.col("choices"), turns))
    text = pl.concat_str(*_TEXT_COLUMNS, *lists, separator="\n", ignore_nulls=True)
    texts = with_optional_inputs(rows).select("id", text=text)
    return texts.filter(pl.col("text").str.contains_any(spellings))


def control_token_notes(rows: pl.DataFrame, prompts: PromptBuilder) -> list[str]:
    """Name the rows and examples in which a control token's spelling becomes that token."""
    recipe, spellings = prompts.recipe, list(prompts.control_tokens.ids)
    if recipe.escape_control_tokens or not spellings:
        return []
    examples = [
        each.model_dump(mode="json") | {"id": f"example {number}", "response": each.answer}
        for number, each in enumerate(recipe.examples, 1)
    ]
    types = {**SAMPLES, **OPTIONAL_SAMPLES}
    columns = {name: types[name] for name in ("id", *_TEXT_COLUMNS, *OPTIONAL_INPUTS)}
    tables = pl.DataFrame(examples, columns), rows
    found = pl.concat(rows_that_spell(table, spellings) for table in tables)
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


def system_notes(rows: pl.DataFrame, prompts: PromptBuilder) -> list[str]:
    """Say where a system turn does not reach the model as the user may expect."""
    roles = with_optional_inputs(rows)["messages"].list.eval(pl.element().struct.field("role"))
    own = roles.filter(roles.list.contains(SYSTEM))
    recipe, notes = prompts.recipe, []
    if recipe.system and len(own):
        notes.append(f"{len(own):,} of the rows have their own system turn in place of --system.")
    orders = own.unique().to_list() + [[SYSTEM, USER]] * bool(recipe.system)
    if recipe.chat and not all(map(prompts.keeps_system_turns, orders)):
        notes.append("Where the chat template takes no system turn, its text joins the user's.")
    return notes


def hidden_choice_notes(rows: pl.DataFrame, recipe: Recipe) -> list[str]:
    """Say if the rows have choices that their prompts leave out."""
    if recipe.prompt.shows_choices or "choices" not in optional_inputs(rows):
        return []
    return [
        f"Caution: the model does not see the rows' choices under the task {recipe.prompt.task}; "
        "to show them, put {choices} in --template, or use --task multiple_choice."
    ]


def leading_space_notes(rows: pl.DataFrame, recipe: Recipe) -> list[str]:
    """Say if the store still lets white space at the start of an answer end it."""
    decoding = recipe.decoding
    generates = decoding.samples or rows["response"].has_nulls()
    if not generates or decoding.keep_leading_space or not depends_on_leading_space(decoding.stop):
        return []
    return [
        "This store was begun by release 1, so an answer that starts with a stop string such as a "
        "new line is still stored as empty; a new store reads past leading white space."
    ]
