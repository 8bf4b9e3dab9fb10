"""Trained probes, as the decoders that need them are handed them."""

import polars as pl

from probestack.config.decoding import DecodingConfig
from probestack.detector.folder import Contents
from probestack.detector.scorers import Scorer, needed_capture
from probestack.errors import ConfigError
from probestack.extract.decoding import decoder_settings
from probestack.extract.guide import Guide, Rater
from probestack.store.reader import current_run
from probestack.store.records import digest_of
from probestack.store.snapshot import Snapshot
from probestack.train.sites import reads_prompt_only
from probestack.train.steering import head_shifts


def guide_for(config: DecodingConfig) -> Guide | None:
    settings = decoder_settings(config)
    if "probes" in settings:
        return _steering(settings["probes"], settings["probe_run"], settings["heads"])
    return _rating(settings["detector"]) if "detector" in settings else None


def _steering(location: str, name: str | None, n_heads: int) -> Guide:
    snapshot = Snapshot.open(location)
    run = current_run(snapshot, name)
    return Guide(
        location,
        snapshot.manifest.recipe.model,
        digest_of([snapshot.manifest.fingerprint, run.spec.digest]),
        shifts=head_shifts(snapshot, run, n_heads),
        seen_groups=frozenset(run.rows.filter(pl.col("split") != "test")["group"]),
    )


def _rating(location: str) -> Guide:
    contents = Contents.read(location)
    description = contents.description
    if reads_prompt_only(description.rule.inputs):
        raise ConfigError(
            f"The detector {location} reads only the prompt, so it cannot tell answers apart; "
            "export another method."
        )
    scorer = Scorer.of(description.rule, contents.probes)
    digest = digest_of([description.weights_sha256, description.rule.model_dump(mode="json")])
    rater = Rater(needed_capture([scorer]), scorer.scores)
    return Guide(location, description.recipe.model, digest, rater=rater)
