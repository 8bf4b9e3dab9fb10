"""From rows to the requests for their main and sampled answers."""

from dataclasses import replace

import polars as pl

from probestack.errors import DataError
from probestack.extract.decoders import DECODERS
from probestack.extract.engine.answers import Request
from probestack.extract.prompts import Prompter
from probestack.store.manifest import Recipe
from probestack.store.records import digest_of


def require_suitable(rows: pl.DataFrame, recipe: Recipe) -> None:
    name = recipe.decoding.decoder
    if recipe.prompt.task == "statement" and recipe.decoding.samples:
        raise DataError("Statements have no question to sample answers to; leave out 'samples'.")
    if name != "greedy" and (n_given := rows["response"].count()):
        raise DataError(
            f"{n_given:,} rows come with an answer, which leaves the decoder '{name}' nothing to "
            "do; use questions alone."
        )
    if DECODERS[name].compares_contexts and not rows["context"].fill_null("").ne("").any():
        raise DataError(
            f"The decoder '{name}' compares a prompt with and without its context, and no row has "
            "one; name its column with --context-column."
        )


def requests_for(rows: pl.DataFrame, prompter: Prompter, recipe: Recipe) -> list[Request]:
    """For each row its main request, and then one for each sampled answer."""
    decoding, mains = recipe.decoding, prompter.requests(rows)
    if DECODERS[decoding.decoder].compares_contexts:
        bare = prompter.requests(rows.with_columns(context=None))
        mains = [
            replace(main, bare_prompt_ids=other.prompt_ids) if main != other else main
            for main, other in zip(mains, bare, strict=True)
        ]
    requests = []
    for row_id, main in zip(rows["id"], mains, strict=True):
        draws = range(1, decoding.samples + 1)
        seeds = (int(digest_of([decoding.sample_seed, row_id, draw]), 16) for draw in draws)
        captured = recipe.capture.sample_activations
        requests += [main, *(Request(main.prompt_ids, seed=s, captured=captured) for s in seeds)]
    return requests
