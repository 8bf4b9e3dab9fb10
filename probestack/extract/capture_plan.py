"""Plan what `capture` adds to a store, and find the model that made it. No weights are loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from probestack.config.capture import CaptureConfig
from probestack.config.decoding import DECODERS, ItiSettings
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.errors import ConfigError, DataError, ModelError, StoreError, listed
from probestack.extract.components import choose_capture
from probestack.extract.decoder_probes import load_head_shifts, run_in_use
from probestack.extract.known_answers import cached_prompts
from probestack.extract.plan import ExtractionPlan
from probestack.extract.replay import is_steered, replay_recipe, values_in_rows
from probestack.extract.sizing import Sizing, estimate_sizes
from probestack.extract.worker import ExtractionJob
from probestack.models.context_limit import require_fit
from probestack.models.source import ModelSource
from probestack.models.stored import find_stored_model, where_it_went
from probestack.sites import CONTRAST_PAIR
from probestack.store.arrays import STORED_BYTES
from probestack.store.captures import AddedCapture, Sites, StoredCapture
from probestack.store.catalogue import describe_sites, spanning, united, without
from probestack.store.neighbours import stores_beside
from probestack.store.shards import read_commits
from probestack.store.snapshot import Snapshot


def wanted_sites(snapshot: Snapshot, config: CaptureConfig) -> Sites | None:
    """Return the sites that the settings ask for, or None if they name nothing."""
    if not (config.components or config.positions or config.layers):
        return None
    asked = choose_capture(config, snapshot.catalogue.span, snapshot.manifest.model)
    return united(snapshot.manifest.arrays_of(asked))


def open_captures(snapshot: Snapshot, wanted: Sites | None = None) -> list[StoredCapture]:
    """Return the captures to work on, so that every shard has the wanted sites.

    Those are the unfinished captures that hold only wanted sites, and a new one for the rest.
    Without `wanted`, they are all the unfinished ones.
    """
    catalogue = snapshot.catalogue
    unfinished = [each for each in catalogue.captures if each.missing and each.spec.sites]
    if wanted is None:
        return unfinished
    resumed = [each for each in unfinished if not without(each.spec.sites, wanted)]
    rest = without(wanted, united(catalogue.arrays, *(each.spec.sites for each in resumed)))
    if not rest:
        return resumed
    spec = AddedCapture.of_sites(snapshot.manifest, rest)
    return [*resumed, StoredCapture(spec, {}, list(catalogue.shards))]


def require_replayable(snapshot: Snapshot) -> None:
    """Refuse a store that has no rows, or whose settings this release cannot follow."""
    manifest, location = snapshot.manifest, snapshot.files.location
    manifest.require_recipe(manifest.recipe, location)
    if (decoder := manifest.recipe.decoding.decoder) not in DECODERS:
        raise StoreError(
            f"The store {location} was made with the decoder '{decoder}', which this probestack "
            "does not know; upgrade probestack to add to it."
        )
    if not snapshot.shards:
        raise StoreError(f"The store {location} has no rows yet; finish its extraction first.")


def lacking_lengths(snapshot: Snapshot, capture: StoredCapture) -> np.ndarray:
    """Return the number of answer tokens in each row that a capture has yet to read."""
    is_missing = np.isin(list(snapshot.catalogue.shards), capture.missing)
    return snapshot.answer_lengths[is_missing.repeat(snapshot.array_lengths("last"))]


def disk_bytes(snapshot: Snapshot, captures: Sequence[StoredCapture]) -> int:
    """Return the space that the missing parts of these captures will take."""
    model = snapshot.manifest.model
    return STORED_BYTES * sum(
        int(values_in_rows(model, each.spec.sites, lacking_lengths(snapshot, each)).sum())
        for each in captures
    )


def replay_sizes(snapshot: Snapshot, capture: AddedCapture, batch_size: int | None) -> Sizing:
    """Estimate a capture's sizes, as those of an extraction of its sites."""
    recipe = replay_recipe(snapshot.manifest.recipe, capture.sites)
    like = snapshot.manifest.model_copy(update={"recipe": recipe})
    return estimate_sizes(like, ExtractConfig(batch_size=batch_size), [_mean_length(snapshot)])


def _mean_length(snapshot: Snapshot) -> int:
    """Return the mean number of tokens in the stored answers, rounded up."""
    lengths = snapshot.answer_lengths
    return ceil(lengths.sum() / max(1, len(lengths)))


def sites_after(plan: ExtractionPlan) -> Sites:
    """Return the sites that a store will have once its extraction has finished every capture."""
    captures = Snapshot(plan.files, plan.manifest, read_commits(plan.files)).catalogue.captures
    return united(plan.manifest.arrays, *(each.spec.sites for each in captures))


def with_added_sites(plan: ExtractionPlan) -> ExtractionPlan:
    """Make an extraction's plan allow for the sites that were added to its store."""
    manifest, recipe = plan.manifest, plan.manifest.recipe
    snapshot = Snapshot(plan.files, manifest, read_commits(plan.files))
    if not (added := united(*(each.spec.sites for each in snapshot.catalogue.captures))):
        return plan
    if plan.n_missing and _has_contrast(added):
        prompts = cached_prompts(plan.source, recipe.prompt)
        widened = recipe.model_copy(update={"capture": spanning(added)})
        missing = plan.missing_rows(snapshot.commits)
        require_fit(missing, prompts, widened, manifest.model.context_tokens)
    lengths = np.full(snapshot.n_draws // snapshot.array_stride, _mean_length(snapshot))
    row_bytes = STORED_BYTES * int(values_in_rows(manifest.model, added, lengths).sum())
    notes = [f"The new rows also get {describe_sites(added)}."] if plan.n_missing else []
    notes += (
        f"The model is run to finish {describe_sites(each.spec.sites)}; to give that up instead, "
        f"run `probestack remove --capture {each.spec.name}` on the store."
        for each in open_captures(snapshot)
    )
    sizing = replace(plan.sizing, row_bytes=plan.sizing.row_bytes + row_bytes)
    return replace(plan, sizing=sizing, notes=(*plan.notes, *notes))


def _has_contrast(sites: Sites) -> bool:
    return any(array.position in CONTRAST_PAIR for array in sites)


def replay_job(snapshot: Snapshot, config: CaptureConfig) -> ExtractionJob:
    """Return what a worker needs to run the store's model as it ran at extraction."""
    return ExtractionJob(
        snapshot.files.location,
        _find_model(snapshot, config),
        snapshot.manifest.recipe,
        config.batch_size,
        _steering(snapshot, config.probe_store),
        engine=config.engine or "auto",
    )


def _find_model(snapshot: Snapshot, config: CaptureConfig) -> ModelSource:
    manifest, location = snapshot.manifest, snapshot.files.location
    stored, name = manifest.recipe.model, config.model
    if name is None and ModelSource(stored.name, stored.revision).is_folder:
        name = manifest.model_folder and str(Path(location, manifest.model_folder))
        if not name or not Path(name).is_dir():
            raise ModelError(f"The model of {location} {where_it_went(stored)} with --model.")
    settings = {"name": name or stored.name, "trust_remote_code": config.trust_remote_code}
    source = find_stored_model(ModelConfig.parse(settings), stored)
    if source.revision != stored.revision:
        raise ModelError(
            f"The store {location} was made by {stored.name} at {stored.revision[:19]}, and "
            f"{source.path} is at {source.revision[:19]}; only the same model can add to it, so "
            "give that model's path with --model."
        )
    return source


def _steering(snapshot: Snapshot, probe_store: str | None) -> Mapping[str, Any]:
    """Return what the store's decoder took from trained probes, if it changed the states by it."""
    recipe, location = snapshot.manifest.recipe, snapshot.files.location
    if not (is_steered(recipe) and recipe.decoding.guide):
        if probe_store:
            raise ConfigError(
                f"No probes steered the model of {location}; leave out --probe-store."
            )
        return {}
    for source in [Snapshot.open(probe_store)] if probe_store else stores_beside(location):
        if run := run_in_use(source, location):
            heads = dict(recipe.decoding)["heads"]
            settings = ItiSettings(probe_store=source.files.location, probe_run=run, heads=heads)
            return load_head_shifts(settings, location).decoder_fields
    raise ConfigError(
        f"The answers of {location} were steered by a probe run that is not in "
        f"{probe_store or 'any store beside it'}; name the store that has it with --probe-store."
    )


def require_room_for_contrast(
    snapshot: Snapshot, captures: Sequence[StoredCapture], source: ModelSource
) -> None:
    """Refuse the position `contrast` if its ending would not fit in the context after some row."""
    if not any(_has_contrast(each.spec.sites) for each in captures):
        return
    manifest = snapshot.manifest
    endings = cached_prompts(source, manifest.recipe.prompt).contrast_endings()
    n_tokens = pl.col("prompt_ids").list.len() + pl.col("response_ids").list.len()
    too_long = snapshot.samples.gather_every(snapshot.array_stride).filter(
        n_tokens + max(map(len, endings)) > manifest.model.context_tokens
    )
    if ids := too_long.select("id").unique(maintain_order=True).collect()["id"].to_list():
        raise DataError(
            f"The model's context holds {manifest.model.context_tokens:,} tokens, too few for the "
            f"question that 'contrast' adds after these rows: {listed(ids, most=3)}; capture other "
            "positions."
        )
