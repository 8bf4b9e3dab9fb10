"""Refuse, before a store is made, a run that needs the packed engine and cannot have it."""

from probestack.config.decoding import DECODERS
from probestack.errors import ConfigError, ModelError
from probestack.models.source import ModelSource, empty_model
from probestack.store.recipe import Recipe


def require_suitable_engine(source: ModelSource, recipe: Recipe, engine: str | None) -> None:
    """Check what can be known without weights. The workers check the rest when they load them."""
    decoder = recipe.decoding.for_engine.decoder
    if DECODERS[decoder].needs_packed:
        need, remedy = f"The decoder '{decoder}' needs the packed engine", "another decoder"
        if engine == "stock":
            raise ConfigError(f"{need}; leave out --engine stock.")
    elif engine == "packed":
        need, remedy = "You chose the packed engine", "--engine auto"
    else:
        return
    from probestack.models.architectures import Architecture

    if reason := Architecture.of(empty_model(source)).reason_against_packing:
        raise ModelError(f"{need}, which cannot run {source.name}, because {reason}; use {remedy}.")
