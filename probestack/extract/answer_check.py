"""Warn early in an extraction if the answers are all empty, all cut off, or not the model's."""

import warnings

import polars as pl

from probestack.errors import ProbestackWarning
from probestack.models.thinking import open_markers
from probestack.store import schema
from probestack.store.recipe import Recipe
from probestack.store.snapshot import Snapshot

_MARGIN_NATS = 0.1
_MAX_UNLIKELY_SHARE = 0.05
_MIN_UNLIKELY_TOKENS = 3


def warn_of_unusable_answers(snapshot: Snapshot) -> None:
    """Warn of faults that the generated answers share. Given and sampled answers do not count."""
    generated = snapshot.main_samples.filter(pl.col("finish_reason") != "given")
    _warn_if_incomplete(snapshot, generated)
    if snapshot.manifest.recipe.decoding.generator:
        _warn_if_of_another_model(snapshot, generated)


def _warn_if_of_another_model(snapshot: Snapshot, generated: pl.LazyFrame) -> None:
    """Warn if many of a server's greedy tokens cannot be the local model's likeliest.

    The likeliest token's surprisal is at most the entropy, which is the mean surprisal.
    """
    tokens = generated.filter(pl.col("response_ids").list.len() > 0).select(schema.TOKEN_SCORES)
    logprobs, entropies = tokens.explode(schema.TOKEN_SCORES).collect()
    n_unlikely = int((-logprobs > entropies + _MARGIN_NATS).sum())
    if n_unlikely < max(_MIN_UNLIKELY_TOKENS, _MAX_UNLIKELY_SHARE * len(logprobs)):
        return
    recipe = snapshot.manifest.recipe
    warnings.warn(
        f"In {snapshot.files.location}, the generator's answers are unlike those of "
        f"{recipe.model.name}, which would not have chosen at least {n_unlikely:,} of their "
        f"{len(logprobs):,} tokens. Check that the server runs this model, without quantisation or "
        "penalties of its own; this run carries on.",
        ProbestackWarning,
        stacklevel=3,
    )


def _warn_if_incomplete(snapshot: Snapshot, generated: pl.LazyFrame) -> None:
    """Warn unless some answer is both complete and not empty."""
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
        stacklevel=3,
    )


def _remedy_for_empty(answers: pl.DataFrame, recipe: Recipe) -> str:
    if "stop" in answers["finish_reason"]:
        stops = " or ".join(map(repr, recipe.decoding.stop))
        return f"The model writes {stops} first, so change --stop, or the end of the --template."
    return "The model finds nothing to add to the prompt, so check the --template and --shots."


def _remedy_for_cut_off(answers: pl.DataFrame, recipe: Recipe) -> str:
    if recipe.prompt.thinking:
        return (
            "The model needs longer to think, so raise --max-new-tokens, or set --thinking-budget."
        )
    if any(map(open_markers, answers["response"])):
        return "The model thinks before it answers, so pass --thinking, or raise --max-new-tokens."
    return "Raise --max-new-tokens, or give a --stop string at which an answer ends."
