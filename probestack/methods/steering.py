"""Compute the head shifts of inference-time intervention (ITI) from a probe run."""

import numpy as np
import polars as pl

from probestack.errors import StoreError
from probestack.store.arrays import unpadded
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot


def head_shifts(snapshot: Snapshot, run: ProbeRun, n_heads: int) -> dict[int, np.ndarray]:
    """Return each layer's shifts as (head, feature), in that layer's own shape.

    The heads are chosen on validation rows, and their shifts are fitted on training rows.
    """
    model = snapshot.manifest.model
    if "attention" not in model.shapes:
        raise StoreError(
            f"The model of {snapshot.files.location} has no attention heads for iti to shift; "
            "choose another decoder."
        )
    probes = run.metrics(kind=run.spec.blocks[0].kind, component="attention", position="last")
    if len(probes := probes.drop_nulls("head")) < n_heads:
        raise StoreError(
            f"The probe run '{run.name}' of {snapshot.files.location} has {len(probes):,} probes "
            f"of attention heads at 'last', and iti is to shift {n_heads:,}; lower --heads, or "
            "train those probes."
        )
    best = probes.sort("validation_macro_f1", descending=True, maintain_order=True).head(n_heads)
    rows = run.rows.filter(pl.col("store").is_null(), split="train")
    row_indices, wrong = snapshot.places_of(rows), rows["hallucinated"].to_numpy()
    if wrong.all() or not wrong.any():
        raise StoreError(f"{snapshot.files.location} needs training rows of both classes for iti.")
    shifts = {}
    for layer, heads in best.group_by("layer").agg("head").sort("layer").iter_rows():
        shape = model.shape_at("attention", layer) or ()
        values = unpadded(snapshot.read("attention", "last", [layer], heads, row_indices), shape)
        shifts[layer] = np.zeros(shape, np.float32)
        shifts[layer][heads] = shift_towards_right(values[:, 0], wrong)
    return shifts


def shift_towards_right(values: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """Return a shift of one standard deviation from the wrong answers' mean to the right ones'.

    `values` are (row, head, feature), and the deviation is measured along the shift's direction.
    """
    values = values.astype(np.float64)
    line = values[~wrong].mean(0) - values[wrong].mean(0)
    length = np.linalg.norm(line, axis=-1, keepdims=True)
    direction = np.divide(line, length, out=np.zeros_like(line), where=length > 0)
    return (values * direction).sum(-1, keepdims=True).std(0) * direction
