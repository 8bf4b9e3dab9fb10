"""Train one block on a worker: read its layers from the stores, fit its probes, and commit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np
import polars as pl
import torch

from probestack import metrics
from probestack.methods.features import (
    ActivationReader,
    batches,
    block_features,
    layer_shape,
    site_shape,
    store_reader,
)
from probestack.methods.rules import sigmoid
from probestack.methods.target_metrics import ProbePredictions
from probestack.sites import ArrayName
from probestack.store import schema
from probestack.store.run_specs import FusionBlock, ProbeBlock
from probestack.store.runs import (
    RULE_FILE,
    WEIGHTS_FILE,
    ProbeRun,
    by_store,
    find_run,
    weights_file,
)
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import is_span_run
from probestack.train.forerunners import copy_block
from probestack.train.fusion import fuse, needs_folds
from probestack.train.kinds import diverged, solver_for
from probestack.train.rows import training_folds
from probestack.train.solvers.base import FitOptions, FittedProbes, LabelledFeatures
from probestack.train.solvers.losses import LOGISTIC, Loss, MultinomialLoss, SquaredLoss
from probestack.train.spans.fusion import fuse_token_probes
from probestack.train.spans.probes import train_token_probe
from probestack.train.spans.rows import SpanRows

# The solver holds several arrays of this many values for each C, so many classes limit its sites.
_CLASS_LOGITS_AT_ONCE = 2**21

_BySite = dict[str, torch.Tensor]
"""Named tensors whose first axis is the sites."""


@dataclass(frozen=True)
class _OpenRun:
    snapshots: list[Snapshot]
    run: ProbeRun

    @property
    def snapshot(self) -> Snapshot:
        return self.snapshots[0]

    @cached_property
    def readers(self) -> list[ActivationReader]:
        """A reader for each store. The run's rows are in the order of the stores."""
        stores = zip(self.snapshots, by_store(self.run.rows, len(self.snapshots)), strict=True)
        # torch widens float16 several times as fast as numpy, and half as much goes to a GPU.
        return [store_reader(each, each.places_of(rows), keep_half=True) for each, rows in stores]

    @cached_property
    def span_rows(self) -> SpanRows:
        return SpanRows.of(self.snapshots, self.run)

    def read(self, array: ArrayName, layers: list[int]) -> np.ndarray:
        parts = [read(array, layers) for read in self.readers]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


@lru_cache(maxsize=2)
def _open(locations: tuple[str, ...], name: str, call_id: str) -> _OpenRun:
    """Open the stores once for a run's blocks on this worker. The next sweep reopens them."""
    snapshots = [Snapshot.open(location) for location in locations]
    run = find_run(snapshots[0].files, name)
    assert run is not None
    return _OpenRun(snapshots, run)


def train_block(
    locations: tuple[str, ...],
    name: str,
    call_id: str,
    number: int,
    estimator: Any,
    original: tuple[str, int] | None = None,
) -> None:
    """Commit the block with this number in the named run, by training it or copying `original`."""
    opened = _open(locations, name, call_id)
    run = opened.run
    source = find_run(run.files, original[0]) if original else None
    if original and source and copy_block(source, original[1], run, number):
        return
    block = run.spec.blocks[number]
    if is_span_run(run):
        rows, is_fusion = opened.span_rows, isinstance(block, FusionBlock)
        result = fuse_token_probes(rows) if is_fusion else train_token_probe(rows, number)
        run.write_block(number, *result)
        return
    if isinstance(block, FusionBlock):
        rule, logits = fuse(opened.snapshot, run, block.kind)
        table = _table(run, sigmoid(logits)[None], logits[None], {"kind": block.kind})
        run.write_block(number, table, {RULE_FILE: rule.model_dump_json().encode()})
        return
    run.write_block(number, *_train_layers(opened, block, estimator))


@dataclass(frozen=True)
class _FitRows:
    """The places and labels of the training and the validation rows. A number is standardised."""

    splits: list[tuple[torch.Tensor, torch.Tensor]]
    centre: float
    scale: float

    @classmethod
    def of(cls, run: ProbeRun, device: torch.device) -> "_FitRows":
        places = [run.places_in(split) for split in ("train", "validation")]
        trained = run.labels[places[0]]
        centre, scale = (trained.mean(), trained.std()) if run.target_type == "number" else (0, 1)
        labels = torch.tensor((run.labels - centre) / scale, dtype=torch.float32, device=device)
        indices = (torch.tensor(each, device=device) for each in places)
        return cls([(rows, labels[rows]) for rows in indices], centre, scale)


def _train_layers(
    opened: _OpenRun, block: ProbeBlock, estimator: Any
) -> tuple[pl.DataFrame, dict[str, bytes]]:
    """Fit the probes of a block's layers, and return their table and the file of their weights."""
    run, device = opened.run, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    options, rows = _options(run, block, estimator, device), _FitRows.of(run, device)
    parts = [
        _train_sites(run, block, torch.from_numpy(features).to(device), rows, options)
        for features in _site_batches(opened, block, options.loss)
    ]
    columns, weights = (_joined(each) for each in zip(*parts, strict=True))
    shape = site_shape(opened.snapshot.manifest, block)
    # Each site's place among the layers, and then its head. A probe of all layers has neither.
    places = np.indices(shape).reshape(len(shape), prod(shape))
    sites = {
        **block.model_dump(exclude={"layers"}),
        "layer": np.take(block.layers, places[0]) if shape else None,
        "head": places[1] if len(shape) > 1 else None,
    }
    scores, logits = columns.pop("scores"), columns.pop("logits", None)
    by_site = {name: each.reshape(*shape or [1], *each.shape[1:]) for name, each in weights.items()}
    return _table(run, scores, logits, sites | columns), {WEIGHTS_FILE: weights_file(by_site)}


def _site_batches(opened: _OpenRun, block: ProbeBlock, loss: Loss) -> Iterator[np.ndarray]:
    """Yield the features of the sites that are fitted together, as (site, row, feature)."""
    manifest, n_rows = opened.snapshot.manifest, len(opened.run.rows)
    for batch in batches(manifest, block, n_rows):
        features = block_features(opened.read, batch, layer_shape(manifest.model, batch))
        at_once = len(features)
        if loss.n_outputs > 1:
            at_once = max(1, _CLASS_LOGITS_AT_ONCE // (loss.n_outputs * n_rows))
        for start in range(0, len(features), at_once):
            yield features[start : start + at_once]


def _joined(parts: Sequence[_BySite]) -> dict[str, np.ndarray]:
    return {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}


def _train_sites(
    run: ProbeRun, block: ProbeBlock, features: torch.Tensor, rows: _FitRows, options: FitOptions
) -> tuple[_BySite, _BySite]:
    """Fit some sites' probes, and return their columns of the table and their weights."""
    fitted = _fit(run, block, features, rows, options)
    logits = fitted.logits(features)
    results = logits.float(), *fitted.weights.values(), fitted.out_of_fold
    if not all(part.isfinite().all() for part in results if part is not None):
        raise diverged(block)
    out_of_fold = None if fitted.out_of_fold is None else fitted.out_of_fold.sigmoid()
    columns = {"c": fitted.c, "converged": fitted.converged, "out_of_fold": out_of_fold}
    if run.target_type == "binary":
        columns |= {"scores": logits.sigmoid(), "logits": logits}
    else:
        columns["scores"] = logits.argmax(1) if run.target_type == "multiclass" else logits
    return {name: value for name, value in columns.items() if value is not None}, fitted.weights


def _fit(
    run: ProbeRun, block: ProbeBlock, features: torch.Tensor, rows: _FitRows, options: FitOptions
) -> FittedProbes:
    """Fit probes on the run's training and validation rows."""
    train, validation = (
        LabelledFeatures(_at_rows(features, places), labels) for places, labels in rows.splits
    )
    fitted = solver_for(block.kind)(train, validation, options)
    if run.target_type != "number":
        return fitted
    direction, bias = fitted.weights["direction"], fitted.weights["bias"]
    return replace(
        fitted,
        weights={"direction": direction * rows.scale, "bias": bias * rows.scale + rows.centre},
        logits=lambda raw: fitted.logits(raw) * rows.scale + rows.centre,
    )


def _at_rows(features: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    # A row's sites are contiguous in memory, as they were read, so each row takes one copy.
    return features.transpose(0, 1).index_select(0, rows).transpose(0, 1)


def _options(run: ProbeRun, block: ProbeBlock, estimator: Any, device: torch.device) -> FitOptions:
    settings, folds = run.spec.settings, None
    if needs_folds(run, block):
        folds = torch.from_numpy(training_folds(run.rows, settings)).to(device)
    # A baseline that was not requested keeps the settings of its paper.
    tuning = ("c_values", "epochs", "learning_rate") if block.kind in run.kinds else ()
    chosen = {key: settings[key] for key in tuning}
    # torch takes a seed of 64 bits, and reads a negative one in just this way.
    seed = settings["seed"] % 2**64
    return FitOptions(**chosen, seed=seed, folds=folds, estimator=estimator, loss=_loss(run))


def _loss(run: ProbeRun) -> Loss:
    if (target := run.spec.target) is None or target.type == "binary":
        return LOGISTIC
    return SquaredLoss() if target.type == "number" else MultinomialLoss(len(target.classes))


def _table(
    run: ProbeRun, scores: np.ndarray, logits: np.ndarray | None, details: dict[str, Any]
) -> pl.DataFrame:
    """Return a row for each probe, with its `details`, scores and metrics.

    Only binary probes have logits and a threshold. The scores of the others are their predictions.
    """
    scores, validation = scores.astype(np.float32), run.places_in("validation")
    columns: dict[str, Any] = {"scores": scores, "logits": None}
    predictions = ProbePredictions(scores, scores)
    if logits is not None:
        threshold = metrics.best_threshold(scores[:, validation], run.labels[validation])
        predictions = ProbePredictions(scores >= threshold[:, None], logits.astype(np.float32))
        columns |= {"threshold": threshold, "logits": predictions.ranking}
    if run.target_type != "number":
        on_validation = predictions.values[:, validation]
        columns["one_class"] = (on_validation == on_validation[:, :1]).all(1)
    for split in ("validation", "test"):
        rows = run.places_in(split)
        measures = predictions[:, rows].metrics(run.target_type, run.labels[rows])
        columns |= {f"{split}_{name}": metric() for name, metric in measures.items()}
    return pl.DataFrame(dict.fromkeys(schema.METRICS) | details | columns)
