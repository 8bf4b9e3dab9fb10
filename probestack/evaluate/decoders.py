"""What other decoders made of the test questions that a greedy store also has."""

import warnings
from collections.abc import Mapping
from functools import partial

import numpy as np
import polars as pl

from probestack.errors import ProbestackWarning
from probestack.evaluate.measures import with_interval
from probestack.evaluate.table import Cell, Table
from probestack.metrics.bootstrap import weighted_sum
from probestack.store.labels import label_set_names
from probestack.store.snapshot import Snapshot

_COLUMNS: dict[str, Cell] = {
    "Store": "{store}",
    "Decoder": "{decoder}",
    "Against": "{against}",
    "Labels": "{labels}",
    "Questions": "{questions:,}",
    "Right": "{right:.1%}",
    "Greedy": "{greedy_right:.1%}",
    "Gain, paired 95% interval": "{gain:+.1%} ({gain_low:+.1%} to {gain_high:+.1%})",
    "Fixed": "{fixed:,}",
    "Broken": "{broken:,}",
    "Abstained": "{abstained:,}",
    "Greedy abstained": "{greedy_abstained:,}",
}


def compare_decoders(stores: Mapping[str, Snapshot], labels: str | None = None) -> Table | None:
    """By title. Each is held against the first greedy store of its model and prompt."""
    greedy = {t: s for t, s in stores.items() if s.manifest.recipe.decoding.decoder == "greedy"}
    rows = []
    for title, store in stores.items():
        if title in greedy:
            continue
        tried = (_compare(store, base, name, labels) for name, base in greedy.items())
        if row := next(filter(None, tried), None):
            rows.append({"store": title} | row)
        elif greedy:
            message = (
                f"{store.files.location} is not compared: no greedy store has its model and "
                "prompt, a label set in common and some of its test questions."
            )
            warnings.warn(message, ProbestackWarning, stacklevel=2)
    note = "On the test questions that both stores have. An answer without a verdict is not right."
    return (
        Table("decoders", "Decoders against greedy", pl.DataFrame(rows), _COLUMNS, note)
        if rows
        else None
    )


def _compare(
    store: Snapshot, base: Snapshot, title: str, labels: str | None
) -> dict[str, object] | None:
    ours, theirs = store.manifest.recipe, base.manifest.recipe
    labels = labels or base.manifest.default_labels
    alike = (ours.model.revision, ours.prompt) == (theirs.model.revision, theirs.prompt)
    if not alike or any(labels not in label_set_names(each.files) for each in (store, base)):
        return None
    both = _outcomes(store, labels).join(
        _outcomes(base, labels), "input_digest", suffix="_greedy", maintain_order="left"
    )
    if both.is_empty():
        return None
    change = (both["right"].cast(pl.Int8) - both["right_greedy"].cast(pl.Int8)).to_numpy()
    gain = with_interval("gain", partial(_mean, change), both["group"].to_numpy())
    return {
        "decoder": ours.decoding.describe(),
        "against": title,
        "labels": labels,
        "questions": len(both),
        "right": both["right"].mean(),
        "greedy_right": both["right_greedy"].mean(),
        **{name: float(value) for name, value in gain.items()},
        "fixed": int((change > 0).sum()),
        "broken": int((change < 0).sum()),
        "abstained": both["abstained"].sum(),
        "greedy_abstained": both["abstained_greedy"].sum(),
    }


def _outcomes(store: Snapshot, labels: str) -> pl.DataFrame:
    """Keyed by question, context and references, since ids may differ from file to file."""
    rows = store.labelled(labels).filter(draw=0, split="test")
    return (
        rows.unique("input_digest", keep="first", maintain_order=True)
        .select(
            "input_digest",
            "group",
            pl.col("abstained").fill_null(False),
            right=pl.col("hallucinated").not_().fill_null(False),
        )
        .collect()
    )


def _mean(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    return weighted_sum(values, weights) / weighted_sum(np.ones_like(values, float), weights)
