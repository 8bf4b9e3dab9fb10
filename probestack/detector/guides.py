"""Trained probes, as the decoders that need them are handed them."""

import polars as pl

from probestack.config.experiment import Cell
from probestack.detector.folder import Contents
from probestack.detector.scorers import Scorer, needed_capture
from probestack.errors import ConfigError
from probestack.extract.decoder_settings import decoder_settings
from probestack.extract.guide import Guide, Rater
from probestack.store.files import files_at
from probestack.store.manifest import find_manifest
from probestack.store.reader import current_run
from probestack.store.records import digest_of
from probestack.store.runs import ProbeRun, main_runs
from probestack.store.snapshot import Snapshot
from probestack.train.sites import reads_prompt_only
from probestack.train.steering import head_shifts


def guide_for(cell: Cell) -> Guide | None:
    settings = decoder_settings(cell.extract)
    if "probe_store" in settings:
        snapshot = Snapshot.open(settings["probe_store"])
        name = settings["probe_run"] or _run_in_use(snapshot, cell.out)
        return _steering(snapshot, current_run(snapshot, name), settings["heads"])
    return _rating(settings["detector"]) if "detector" in settings else None


def _run_in_use(source: Snapshot, out: str) -> str | None:
    """A store keeps to the run that it began with, whatever has been trained since."""
    stored = find_manifest(files_at(out))
    used = stored.recipe.decoding.guide if stored else None
    return next((run.name for run in main_runs(source.files) if _digest(source, run) == used), None)


def _digest(snapshot: Snapshot, run: ProbeRun) -> str:
    return digest_of([snapshot.manifest.fingerprint, run.spec.digest])


def _steering(snapshot: Snapshot, run: ProbeRun, n_heads: int) -> Guide:
    return Guide(
        f"the run '{run.name}' in {snapshot.files.location}",
        snapshot.manifest.recipe,
        _digest(snapshot, run),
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
    return Guide(location, description.recipe, digest, rater=rater)
