"""Labels for semantic-entropy probes (Kossen et al., 2024), which need no references."""

import numpy as np
import polars as pl

from probestack.config.label import LabelConfig
from probestack.errors import ConfigError, DataError, StoreError
from probestack.extract.uncertainty.registry import DISCRETE_ENTROPY
from probestack.store import schema
from probestack.store.scores import find_score
from probestack.store.snapshot import Snapshot

ENTROPY_LABELLER = "semantic-entropy"
_N_THRESHOLDS = 100


def entropy_verdicts(
    snapshot: Snapshot, config: LabelConfig
) -> tuple[dict[str, str], pl.DataFrame]:
    """The labeller's identity, and for each main answer whether its question's entropy is high."""
    if config.labeller_model or config.labeller_endpoint:
        raise ConfigError(f"The labeller '{ENTROPY_LABELLER}' takes its model from the scoring.")
    if (score := find_score(snapshot.files, DISCRETE_ENTROPY)) is None:
        raise StoreError(
            f"The store {snapshot.files.location} has no score '{DISCRETE_ENTROPY}' to label by; "
            f"run `probestack score` with --scores {DISCRETE_ENTROPY}."
        )
    training = snapshot.main_samples.filter(split="train").select(schema.ANSWER_KEY).collect()
    threshold = split_point(score.table.join(training, schema.ANSWER_KEY)["score"].to_numpy())
    table = score.table.with_columns(
        hallucinated=pl.col("score") >= threshold, abstained=False, raw=None
    )
    return {"name": ENTROPY_LABELLER, **score.helper}, table


def split_point(entropies: np.ndarray) -> float:
    """The threshold of least squared deviation within the low group and the high one."""
    steps = np.linspace(1e-10, entropies.max(initial=0), _N_THRESHOLDS)
    usable = [step for step in steps if 0 < (entropies < step).sum() < len(entropies)]
    if not usable:
        raise DataError(
            f"The {len(entropies):,} scored training questions do not differ in semantic entropy, "
            "so none can be called high; score more of them."
        )

    def deviation(step: float) -> float:
        low, high = entropies[entropies < step], entropies[entropies >= step]
        return float(low.var() * len(low) + high.var() * len(high))

    return float(min(usable, key=deviation))
