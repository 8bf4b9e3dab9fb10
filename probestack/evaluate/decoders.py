"""Compare other decoders with greedy decoding, on the test questions that their stores share."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import polars as pl

from probestack.errors import ProbestackWarning
from probestack.evaluate.measures import with_interval
from probestack.evaluate.results import data_set_of, model_of
from probestack.evaluate.table import CellFormat, ResultTable
from probestack.metrics import weighted_mean
from probestack.store.labels import label_set_names
from probestack.store.recipe import Recipe
from probestack.store.snapshot import Snapshot

_FEW_QUESTIONS = 100
_COLUMNS: dict[str, CellFormat] = {
    "Store": "{store}",
    "Labels": "{labels}",
    "Right": "{right:.1%}",
    "Greedy": "{greedy_right:.1%}",
    "Gain, paired 95% interval": "{gain:+.1%} ({gain_low:+.1%} to {gain_high:+.1%})",
    "Fixed": "{fixed:,}",
    "Broken": "{broken:,}",
    "Abstained": "{abstained:,}",
    "Greedy abstained": "{greedy_abstained:,}",
    "Questions": "{questions:,}",
    "Decoder": "{decoder}",
    "Against": "{against}",
}


def compare_decoders(
    stores: Mapping[str, Snapshot], labels: str | None = None
) -> ResultTable | None:
    """Compare each store with the first greedy store that differs from it only in its decoder.

    `stores` are keyed by title. Return None if no store can be compared.
    """
    greedy = {t: s for t, s in stores.items() if s.manifest.recipe.decoding.decoder == "greedy"}
    rows = []
    for title, store in stores.items():
        if title in greedy:
            continue
        mismatches = {name: _mismatch(store, base, labels) for name, base in greedy.items()}
        if name := next((name for name, mismatch in mismatches.items() if not mismatch), None):
            rows.append({"store": title} | _compare(store, greedy[name], name, labels))
        elif greedy:
            reasons = "; nor ".join(f"with {name}: {why}" for name, why in mismatches.items())
            message = f"{store.files.location} is not compared {reasons}."
            warnings.warn(message, ProbestackWarning, stacklevel=2)
    if not rows:
        return None
    note = "On the test questions that both stores have. An answer without a verdict is not right."
    if (fewest := min(int(row["questions"]) for row in rows)) < _FEW_QUESTIONS:
        note += f" Caution: on so few questions ({fewest}), an interval may be far too narrow."
    note += "".join(_old_store_caution(stores, row["store"], row["against"]) for row in rows)
    return ResultTable("decoders", "Decoders against greedy", pl.DataFrame(rows), _COLUMNS, note)


def _old_store_caution(stores: Mapping[str, Snapshot], *titles: str) -> str:
    """Return a sentence if only one of two stores answers as release 1 did, or else nothing."""
    first, second = (set(stores[title].manifest.recipe.release_1_behaviours) for title in titles)
    if first == second:
        return ""
    behaviours = ", and ".join(sorted(first ^ second))
    return f" Caution: in only one of {' and '.join(titles)}, from release 1, {behaviours}."


def _mismatch(store: Snapshot, base: Snapshot, labels: str | None) -> str | None:
    """Say why two stores cannot be compared, or return None if they can."""
    ours, theirs = _shared_settings(store.manifest.recipe), _shared_settings(base.manifest.recipe)
    if differing := [part for part in ours if ours[part] != theirs[part]]:
        return f"its {differing[0]} differs"
    labels = labels or base.manifest.default_labels
    if any(labels not in label_set_names(each.files) for each in (store, base)):
        return f"one of them lacks the labels '{labels}'"
    return "they share no test question" if _shared(store, base, labels).is_empty() else None


def _shared(store: Snapshot, base: Snapshot, labels: str) -> pl.DataFrame:
    ours, theirs = _outcomes(store, labels), _outcomes(base, labels)
    return ours.join(theirs, "input_digest", suffix="_greedy", maintain_order="left")


def _compare(store: Snapshot, base: Snapshot, title: str, labels: str | None) -> dict[str, Any]:
    both = _shared(store, base, labels := labels or base.manifest.default_labels)
    change = (both["right"].cast(pl.Int8) - both["right_greedy"].cast(pl.Int8)).to_numpy()
    gain = with_interval("gain", partial(weighted_mean, change), both["group"].to_numpy())
    return {
        "decoder": store.manifest.recipe.decoding.describe(),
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
        "model": model_of(store),
        "data_set": data_set_of(store),
    }


def _shared_settings(recipe: Recipe) -> dict[str, object]:
    """Return everything besides the decoder that decides an answer."""
    return {
        "model": recipe.model.revision,
        "dtype": recipe.model.dtype,
        "prompt": recipe.prompt.wording,
        "token limit": recipe.decoding.max_new_tokens,
        "thinking budget": recipe.decoding.thinking_budget,
        "choice of stop strings": recipe.decoding.stop,
    }


def _outcomes(store: Snapshot, labels: str) -> pl.DataFrame:
    """Return the test outcomes by a digest of question, context and references.

    Ids are not used, since they may differ from file to file.
    """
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
