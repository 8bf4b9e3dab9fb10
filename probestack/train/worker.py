"""Train one block on a worker: read its layers from the stores, fit its probes, and commit."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
import torch

from probestack import metrics
from probestack.errors import ConfigError
from probestack.methods.features import (
    ActivationReader,
    batches,
    block_features,
    layer_shape,
    site_shape,
    store_reader,
)
from probestack.methods.rules import sigmoid
from probestack.sites import ArrayName
from probestack.store import schema
from probestack.store.runs import (
    RULE_FILE,
    WEIGHTS_FILE,
    FusionBlock,
    ProbeBlock,
    ProbeRun,
    find_run,
    weights_file,
)
from probestack.store.snapshot import Snapshot
from probestack.train.forerunners import copy_block
from probestack.train.fusion import fuse, needs_folds
from probestack.train.kinds import solver_for
from probestack.train.rows import training_folds
from probestack.train.solvers.base import FitOptions, LabelledFeatures


@dataclass(frozen=True)
class _OpenRun:
    snapshot: Snapshot
    run: ProbeRun
    readers: list[ActivationReader]
    """A reader for each store. The run's rows are in the order of the stores."""

    def read(self, array: ArrayName, layers: list[int]) -> np.ndarray:
        parts = [read(array, layers) for read in self.readers]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


@lru_cache(maxsize=2)
def _open(locations: tuple[str, ...], name: str, call_id: str) -> _OpenRun:
    """Open the stores once for a run's blocks on this worker. The next sweep reopens them."""
    snapshots = [Snapshot.open(location) for location in locations]
    run = find_run(snapshots[0].files, name)
    assert run is not None
    readers = [
        store_reader(snapshot, snapshot.places_of(run.rows.filter(pl.col("store").eq_missing(n))))
        for n, snapshot in zip([None, *range(len(snapshots) - 1)], snapshots, strict=True)
    ]
    return _OpenRun(snapshots[0], run, readers)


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
    run, manifest = opened.run, opened.snapshot.manifest
    source = find_run(run.files, original[0]) if original else None
    if original and source and copy_block(source, original[1], run, number):
        return
    block = run.spec.blocks[number]
    if isinstance(block, FusionBlock):
        rule, logits = fuse(opened.snapshot, run, block.kind)
        table = _table(run, sigmoid(logits)[None], logits[None], {"kind": block.kind})
        run.write_block(number, table, {RULE_FILE: rule.model_dump_json().encode()})
        return
    parts = batches(manifest, block, len(run.rows))
    tables, weights = zip(
        *(_train_layers(opened, batch, estimator) for batch in parts), strict=True
    )
    shape = site_shape(manifest, block) or (1,)
    joined = {
        name: np.concatenate([part[name] for part in weights]).reshape(*shape, *first.shape[1:])
        for name, first in weights[0].items()
    }
    run.write_block(number, pl.concat(tables), {WEIGHTS_FILE: weights_file(joined)})


def _train_layers(
    opened: _OpenRun, block: ProbeBlock, estimator: Any
) -> tuple[pl.DataFrame, dict[str, np.ndarray]]:
    """Fit the probes of some layers, and return their table and their weights."""
    run, device = opened.run, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    manifest = opened.snapshot.manifest
    own_shape = layer_shape(manifest.model, block)
    features = torch.from_numpy(block_features(opened.read, block, own_shape)).to(device)
    labels = torch.tensor(run.rows["hallucinated"].to_numpy(), dtype=torch.float32, device=device)
    train, validation = (
        LabelledFeatures(_at_rows(features, rows), labels[rows])
        for rows in (torch.tensor(run.places_in(s), device=device) for s in ("train", "validation"))
    )
    fitted = solver_for(block.kind)(train, validation, _options(run, block, estimator, device))

    shape = site_shape(manifest, block)
    layers, *heads = np.indices(shape).reshape(len(shape), -1) if shape else [None]
    out_of_fold = None if fitted.out_of_fold is None else fitted.out_of_fold.sigmoid()
    details = {"c": fitted.c, "converged": fitted.converged, "out_of_fold": out_of_fold}
    columns = {
        **block.model_dump(exclude={"layers"}),
        "layer": None if layers is None else np.take(block.layers, layers),
        "head": heads[0] if heads else None,
        **{name: value.cpu().numpy() for name, value in details.items() if value is not None},
    }
    logits = fitted.logits(features).cpu()
    weights = {name: tensor.cpu().numpy() for name, tensor in fitted.weights.items()}
    results = logits.float(), *fitted.weights.values(), fitted.out_of_fold
    if not all(part.isfinite().all() for part in results if part is not None):
        raise ConfigError(
            f"The '{block.kind}' probes of {block.array} diverged to infinite or undefined values; "
            "use a less extreme --c-values or --learning-rate."
        )
    return _table(run, logits.sigmoid().numpy(), logits.numpy(), columns), weights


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
    return FitOptions(**chosen, seed=settings["seed"] % 2**64, folds=folds, estimator=estimator)


def _table(
    run: ProbeRun, scores: np.ndarray, logits: np.ndarray, details: dict[str, Any]
) -> pl.DataFrame:
    """Return a row for each probe, with its `details`, scores, logits, threshold and metrics."""
    scores, logits = scores.astype(np.float32), logits.astype(np.float32)
    labels, validation = run.rows["hallucinated"].to_numpy(), run.places_in("validation")
    threshold = metrics.best_threshold(scores[:, validation], labels[validation])
    predicted = scores >= threshold[:, None]
    on_validation = predicted[:, validation]
    columns = {"threshold": threshold, "one_class": on_validation.all(1) | ~on_validation.any(1)}
    for split in ("validation", "test"):
        rows = run.places_in(split)
        columns[f"{split}_auroc"] = metrics.auroc(logits[:, rows], labels[rows])
        columns[f"{split}_macro_f1"] = metrics.macro_f1(predicted[:, rows], labels[rows])
    return pl.DataFrame(
        dict.fromkeys(schema.METRICS) | details | columns | {"scores": scores, "logits": logits}
    )
