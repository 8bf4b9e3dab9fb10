"""Load the trained probes that guide a decoder: head shifts for ITI, or a detector to rerank by."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from probestack.config.decoding import ItiSettings, RerankSettings
from probestack.config.experiment import StoreConfig
from probestack.errors import ConfigError
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.features import reads_prompt_only
from probestack.methods.rules import DecisionRule
from probestack.methods.scoring import Scorer
from probestack.methods.steering import head_shifts
from probestack.store.files import files_at
from probestack.store.manifest import find_manifest
from probestack.store.neighbours import guide_digest
from probestack.store.reader import current_run
from probestack.store.recipe import Recipe
from probestack.store.records import digest_of
from probestack.store.run_choice import main_runs, require_detection_run
from probestack.store.snapshot import Snapshot


@dataclass(frozen=True)
class DecoderProbes:
    """What a decoder takes from trained probes, and where those came from."""

    origin: str
    """The probe run or the detector, as messages name it."""
    recipe: Recipe
    """The recipe of the store that the probes were trained on."""
    digest: str
    """A hash that changes when the probes do. It stands for them in the new store's recipe."""
    decoder_fields: Mapping[str, Any]
    """The values that the decoder is built with, beside its settings."""
    seen_groups: frozenset[str] = frozenset()
    """The questions that the probes were fitted or chosen on, as far as they are known."""

    def notes_for(self, recipe: Recipe, rows: pl.DataFrame) -> tuple[str, ...]:
        """Return what a plan should say about these probes. Those of another model are refused."""
        self.recipe.model.require_same(self.origin, recipe.model.name, recipe.model.revision)
        notes = [f"The decoder has the probes of {self.origin}."]
        if self.recipe.prompt.wording != recipe.prompt.wording:
            notes.append("Caution: they were trained under another prompt.")
        if n_seen := len(self.seen_groups.intersection(rows.filter(split="test")["group"])):
            notes.append(
                f"Caution: they were fitted or chosen on {n_seen:,} of these test questions."
            )
        return tuple(notes)


def load_decoder_probes(config: StoreConfig) -> DecoderProbes | None:
    """Load the probes that the store's decoder names. Return None if it needs none."""
    match config.extract.decoder_settings():
        case ItiSettings() as settings:
            return load_head_shifts(settings, config.out)
        case RerankSettings() as settings:
            return _load_detector(settings.detector)
    return None


def load_head_shifts(settings: ItiSettings, out: str) -> DecoderProbes:
    source = Snapshot.open(settings.probe_store)
    run = current_run(source, settings.probe_run or run_in_use(source, out))
    require_detection_run(run, "iti")
    return DecoderProbes(
        origin=f"the run '{run.name}' in {source.files.location} (labels '{run.spec.labels}')",
        recipe=source.manifest.recipe,
        digest=guide_digest(source, run),
        decoder_fields={"shifts": head_shifts(source, run, settings.heads)},
        seen_groups=frozenset(run.rows.filter(pl.col("split") != "test")["group"]),
    )


def run_in_use(source: Snapshot, out: str) -> str | None:
    """Name the run that the store at `out` began with, whatever has been trained since."""
    stored = find_manifest(files_at(out))
    used = stored.recipe.decoding.guide if stored else None
    runs = main_runs(source.files)
    return next((run.name for run in runs if guide_digest(source, run) == used), None)


def _load_detector(location: str) -> DecoderProbes:
    detector = SavedDetector.read(location)
    manifest = detector.manifest
    if not isinstance(manifest.rule, DecisionRule):
        raise ConfigError(
            f"The detector {location} finds spans, and reranking needs one that was trained on "
            "labels of whole answers; export one of those."
        )
    if reads_prompt_only(manifest.rule.inputs):
        raise ConfigError(
            f"The detector {location} reads only the prompt, so it cannot tell answers apart; "
            "export another method."
        )
    return DecoderProbes(
        origin=location,
        recipe=manifest.recipe,
        digest=digest_of([manifest.weights_sha256, manifest.rule.model_dump(mode="json")]),
        decoder_fields={"scorer": Scorer.of(manifest.rule, detector.probes)},
    )
