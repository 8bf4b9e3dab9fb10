"""Warn early in an extraction if the model's answers are all empty or all cut off."""

import warnings

import polars as pl

from probestack.errors import ProbestackWarning
from probestack.store.recipe import Recipe
from probestack.store.snapshot import Snapshot


def warn_of_unusable_answers(snapshot: Snapshot) -> None:
    """Warn unless some generated answer in the store is both complete and not empty.

    Given answers and sampled answers do not count.
    """
    generated = snapshot.main_samples.filter(pl.col("finish_reason") != "given")
    answers = generated.select("response", "finish_reason").collect()
    empty = answers.filter(response="")
    cut_off = answers.filter(pl.col("response") != "", finish_reason="length")
    if answers.is_empty() or len(empty) + len(cut_off) < len(answers):
        return
    recipe, remedies = snapshot.manifest.recipe, dict[str, str]()
    if len(empty):
        remedies["empty"] = _remedy_for_empty(empty, recipe)
    if len(cut_off):
        limit = recipe.decoding.max_new_tokens
        fault = f"cut off at {limit:,} token{'s' * (limit > 1)}"
        remedies[fault] = _remedy_for_cut_off(cut_off, recipe)
    warnings.warn(
        f"In {snapshot.files.location}, every generated answer so far ({len(answers):,}) is "
        f"{' or '.join(remedies)}. {' '.join(remedies.values())} Other settings need a new store; "
        "this run carries on.",
        ProbestackWarning,
        stacklevel=2,
    )


def _remedy_for_empty(answers: pl.DataFrame, recipe: Recipe) -> str:
    if "stop" in answers["finish_reason"]:
        stops = " or ".join(map(repr, recipe.decoding.stop))
        return f"The model writes {stops} first, so change --stop, or the end of the --template."
    return "The model finds nothing to add to the prompt, so check the --template and --shots."


def _remedy_for_cut_off(answers: pl.DataFrame, recipe: Recipe) -> str:
    if recipe.prompt.thinking:
        return "The model needs longer to think, so raise --max-new-tokens, or drop --thinking."
    if answers["response"].str.contains("<think>", literal=True).any():
        return "The model thinks before it answers, so pass --thinking, or raise --max-new-tokens."
    return "Raise --max-new-tokens, or give a --stop string at which an answer ends."
