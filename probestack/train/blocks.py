"""What a Dask worker does with a block: read its layers from the store, fit, and commit."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
import torch

from probestack import metrics
from probestack.config.data import SPLITS
from probestack.store.runs import Block, ProbeRun, find_run
from probestack.store.snapshot import Snapshot
from probestack.train.kinds import PROBE_KINDS
from probestack.train.probe import Examples, Options


@dataclass(frozen=True)
class _OpenRun:
    snapshot: Snapshot
    run: ProbeRun
    places: np.ndarray
    """Where each of the run's rows stands in the store."""
    labels: np.ndarray
    splits: dict[str, np.ndarray]
    """Each split's places among the run's rows."""


@lru_cache(maxsize=1)
def _open(location: str, name: str, sweep_id: str) -> _OpenRun:
    """Once for all of a sweep's blocks on this worker. The next sweep looks at the store anew."""
    snapshot = Snapshot.open(location)
    run = find_run(snapshot.files, name)
    assert run is not None
    splits = {split: np.flatnonzero(run.rows["split"] == split) for split in SPLITS}
    labels = run.rows["hallucinated"].to_numpy()
    return _OpenRun(snapshot, run, snapshot.places_of(run.rows), labels, splits)


def train_block(location: str, name: str, sweep_id: str, number: int) -> None:
    opened = _open(location, name, sweep_id)
    block = opened.run.spec.blocks[number]
    tables, weights = zip(*(_train_layer(opened, block, n) for n in block.layers), strict=True)
    stacked = {name: np.stack([layer[name] for layer in weights]) for name in weights[0]}
    opened.run.write_block(number, pl.concat(tables), stacked)


def _train_layer(
    opened: _OpenRun, block: Block, layer: int
) -> tuple[pl.DataFrame, dict[str, np.ndarray]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    values = opened.snapshot.read(block.component, block.position, [layer], rows=opened.places)
    site_shape = values.shape[2:-1]  # () or (head,)
    features = torch.from_numpy(values).to(device).view(len(values), -1, values.shape[-1])
    features = features.transpose(0, 1)  # (site, row, feature)
    labels = torch.tensor(opened.labels, dtype=torch.float32, device=device)
    train, validation = (
        Examples(features[:, rows].contiguous(), labels[rows])
        for rows in (opened.splits["train"], opened.splits["validation"])
    )
    settings = opened.run.spec.settings
    options = Options(settings["c_values"], settings["seed"])
    fitted = PROBE_KINDS[block.kind].fit(train, validation, options)

    scores = fitted.logits(features).sigmoid().cpu().numpy()
    table = pl.DataFrame(_measure(scores, opened) | {"scores": scores}).with_columns(
        kind=pl.lit(block.kind),
        component=pl.lit(block.component),
        position=pl.lit(block.position),
        layer=layer,
        head=pl.int_range(pl.len()) if site_shape else None,
        c=None if fitted.c is None else fitted.c.numpy(),
        converged=None if fitted.converged is None else fitted.converged.cpu().numpy(),
    )
    return table, {
        name: tensor.cpu().numpy().reshape((*site_shape, *tensor.shape[1:]))
        for name, tensor in fitted.weights.items()
    }


def _measure(scores: np.ndarray, opened: _OpenRun) -> dict[str, Any]:
    validation = opened.splits["validation"]
    threshold = metrics.best_threshold(scores[:, validation], opened.labels[validation])
    predicted = scores >= threshold[:, None]
    on_validation = predicted[:, validation]
    columns = {"threshold": threshold, "one_class": on_validation.all(1) | ~on_validation.any(1)}
    for split in ("validation", "test"):
        rows = opened.splits[split]
        columns[f"{split}_auroc"] = metrics.auroc(scores[:, rows], opened.labels[rows])
        columns[f"{split}_macro_f1"] = metrics.macro_f1(predicted[:, rows], opened.labels[rows])
    return columns
