"""From decoding settings to their part of a recipe, and from rows to the requests it calls for."""

from dataclasses import replace
from typing import Any

import polars as pl

from probestack.config.decoding import DecodingConfig
from probestack.errors import ConfigError, DataError, listed
from probestack.extract.engine.answers import Request
from probestack.extract.mitigation import DECODERS, REQUIRED, SAMPLING
from probestack.extract.prompts import Prompter
from probestack.store.manifest import Recipe
from probestack.store.records import digest_of


def decoder_settings(config: DecodingConfig) -> dict[str, Any]:
    """With the decoder's defaults. A setting that would have no effect is refused."""
    name = config.decoder or "greedy"
    takes = DECODERS[name].defaults
    given = config.model_dump(include=set(DecodingConfig.model_fields), exclude_none=True)
    given.pop("decoder", None)
    if given.get("samples") == 0:
        # So that a data set can turn off what the experiment turns on.
        given = {key: value for key, value in given.items() if key not in SAMPLING}
    for key in sorted(given.keys() - takes.keys()):
        others = [other for other, kind in DECODERS.items() if key in kind.defaults]
        raise ConfigError(f"The decoder '{name}' takes no '{key}'; that is for {listed(others)}.")
    settings = {"decoder": name, **takes, **given}
    for key in (key for key, value in settings.items() if value is REQUIRED):
        raise ConfigError(f"The decoder '{name}' needs '{key}'; `extract --help` says what it is.")
    if not settings.get("samples") and (idle := sorted(given.keys() & SAMPLING.keys())):
        raise ConfigError(f"'{idle[0]}' is for sampled answers; give 'samples' too.")
    return settings


def early_layers(settings: dict[str, Any], n_layers: int) -> tuple[int, ...]:
    asked = settings.get("early_layers", ())
    layers = tuple(sorted(set(asked(n_layers) if callable(asked) else asked)))
    if layers and layers[-1] >= n_layers:
        raise ConfigError(f"Expected early layers from 0 to {n_layers - 1}, not {layers[-1]}.")
    return layers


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
