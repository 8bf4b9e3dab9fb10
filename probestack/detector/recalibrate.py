"""Fit a detector's probabilities and thresholds to a user's labelled rows, as a new detector."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from probestack import metrics
from probestack.config.experiment import DatasetConfig
from probestack.detector.inputs import LoadOptions
from probestack.detector.labelled_rows import RowLabels, read_rows, require_both_classes
from probestack.detector.live import MODEL_LOCK, LiveDetector
from probestack.detector.model import Answered, DetectorModel, find_model
from probestack.detector.rating import EarlyMethod, LiveMethod, live_method
from probestack.detector.recalibration_effect import RecalibrationEffect
from probestack.detector.unfamiliar import context_share
from probestack.errors import DataError
from probestack.methods.detector_folder import FORMAT_VERSION, SavedDetector, refuse_occupied
from probestack.methods.familiarity.profile import RowProfile, thinned
from probestack.methods.familiarity.states import DistanceSite
from probestack.methods.recalibration import Recalibration
from probestack.methods.rules import DecisionRule, sigmoid
from probestack.methods.scoring import Scorer
from probestack.models.source import ModelSource
from probestack.progress import note, progress_bar
from probestack.store.files import files_at, path_from
from probestack.store.recipe import CaptureRecipe

_RECORDED = "response", "probability", "ranking", "early_logit", "states"


def recalibrate_detector(
    path: str, data: DatasetConfig, out: str, model: str | None, options: LoadOptions
) -> RecalibrationEffect:
    """Save a copy of a detector whose calibration, thresholds and profile are those of `data`."""
    saved, location, files = SavedDetector.read(path), files_at(path).location, files_at(out)
    refuse_occupied(files)
    manifest = saved.manifest
    source = find_model(manifest, location, model, options)
    rows = read_rows(data, manifest)
    labelling = RowLabels.of(rows, data, manifest)
    rows = labelling.add_to(rows)
    if not rows["response"].has_nulls():
        require_both_classes(rows)
    rule = manifest.rule
    site = DistanceSite.of(rule, saved.probes) if isinstance(rule, DecisionRule) else None
    recorded = _record(saved, source, options, rows, site)
    rows = labelling.add_to(rows.with_columns(recorded))
    require_both_classes(rows)
    if n_unjudged := rows["hallucinated"].null_count():
        note(f"Left out {n_unjudged:,} answers that got no verdict, such as abstentions.")
    rows = rows.drop_nulls("hallucinated")

    effect = RecalibrationEffect.of(rows, manifest)
    if (auroc := effect.figures["auroc"]) <= 0.5:
        raise DataError(
            f"The detector does not rank these answers (AUROC {auroc:.3f}), and no calibration "
            "can mend that; check --label-means, or train on rows like these."
        )
    changes = {
        "labels": labelling.name,
        "test_metrics": effect.figures,
        "model_folder": path_from(files.location, Path(source.path).resolve())
        if source.is_folder
        else None,
    }
    saved = replace(saved, manifest=manifest.model_copy(update=changes))
    _refitted(saved, rows, site).write(files)
    note(f"Saved the recalibrated detector to {out}.")
    return effect


@dataclass(frozen=True)
class _Recording:
    """A method whose ratings also hold the logit of `fused-early`, and the states at a site."""

    method: LiveMethod
    early: Scorer | None
    site: DistanceSite | None

    @property
    def capture(self) -> CaptureRecipe:
        return EarlyMethod(self.method, self.early).capture if self.early else self.method.capture

    def rate(self, answered: Answered, model: DetectorModel) -> pl.DataFrame:
        ratings = self.method.rate(answered, model)
        captured = answered.activations, answered.layers
        logits = self.early.rule.logits(self.early.values(*captured)) if self.early else None
        states = pl.Series(self.site.captured(*captured)) if self.site else None
        return ratings.with_columns(early_logit=logits, states=states)


def _record(
    saved: SavedDetector,
    source: ModelSource,
    options: LoadOptions,
    rows: pl.DataFrame,
    site: DistanceSite | None,
) -> pl.DataFrame:
    """Answer or read the rows, and rate them as the method did before any recalibration."""
    manifest = saved.manifest.model_copy(update={"recalibration": None})
    saved = replace(saved, manifest=manifest, profile=None)
    early = Scorer.of(manifest.early_rule, saved.probes) if manifest.early_rule else None
    method = _Recording(live_method(saved), early, site)
    with MODEL_LOCK, progress_bar("Rating", len(rows), "answers") as advance:
        model = DetectorModel.load(source, manifest.recipe, method.capture, options)
        return LiveDetector(saved, model, method).run(rows, advance).select(_RECORDED)


def _refitted(saved: SavedDetector, rows: pl.DataFrame, site: DistanceSite | None) -> SavedDetector:
    """Put the rated rows in the place of the validation rows, and fit all that those decided."""
    labels = rows["hallucinated"].to_numpy()
    validation = {"labels": labels, "scores": rows["ranking"].to_numpy()}
    if early := saved.manifest.early_rule:
        logits = rows["early_logit"].to_numpy()
        if metrics.auroc(logits, labels) > 0.5:
            early, validation["early_scores"] = _rescaled(early, logits, labels)
        else:
            early = None
            note(
                "'fused-early' does not rank these answers, so the new detector cannot skip early."
            )
    changes = {
        "format_version": FORMAT_VERSION,
        "recalibration": Recalibration.fit(rows["probability"].to_numpy(), labels),
        "early_rule": early,
        "context_share": context_share(rows),
    }
    some = thinned(rows)
    profile = RowProfile.of(some, site, some["states"].to_numpy() if site else None)
    manifest = saved.manifest.model_copy(update=changes)
    return replace(saved, manifest=manifest, validation=validation, profile=profile)


def _rescaled(
    stack: DecisionRule, logits: np.ndarray, labels: np.ndarray
) -> tuple[DecisionRule, np.ndarray]:
    """Recalibrate a stack through its weights, and return it with its new scores."""
    fitted = Recalibration.fit(sigmoid(logits), labels)
    changes = {
        "weights": tuple(fitted.slope * weight for weight in stack.weights),
        "bias": fitted.slope * stack.bias + fitted.bias,
        "threshold": fitted.threshold,
    }
    return stack.model_copy(update=changes), sigmoid(fitted.slope * logits + fitted.bias)
