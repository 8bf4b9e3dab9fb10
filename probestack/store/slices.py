"""Save a slice of a store's activations for other tools."""

import io
from pathlib import Path

import numpy as np
import polars as pl

from probestack.errors import ConfigError
from probestack.sites import TOKENS
from probestack.store.files import replace_file
from probestack.store.outputs import output_path, parquet_bytes
from probestack.store.reader import Numbers, Store
from probestack.store.sql import Where


def save_slice(
    store: Store,
    out: Path,
    component: str,
    position: str,
    where: Where,
    labels: str | None,
    layer: Numbers,
    head: Numbers,
) -> tuple[int, ...]:
    """Save activations to a new file atomically, and return their shape.

    A Parquet file holds each row's id, split and label beside its values.
    """
    out = output_path(out, (".parquet", ".npy"))
    if out.exists():
        raise ConfigError(f"{out} exists already; remove it, or choose another name.")
    values = store.activations(component, position, layer, head, where, labels)
    if not len(values):
        raise ConfigError(f"No row meets the condition {where!r}, so nothing was saved.")
    if out.suffix == ".npy":
        np.save(buffer := io.BytesIO(), values, allow_pickle=False)
        replace_file(out, buffer.getbuffer())
        return values.shape
    rows = store.samples(where, labels)
    keys = rows.select("id", "draw", "split", "hallucinated")
    if position == TOKENS:
        keys = keys.with_columns(token_id=rows["response_ids"])
        keys = keys.explode("token_id", empty_as_null=False)
    replace_file(out, parquet_bytes(keys.with_columns(activations=pl.Series(values))))
    return values.shape
