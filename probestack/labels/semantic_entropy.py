"""Make the labels for semantic-entropy probes (Kossen et al., 2024), which need no references."""

import numpy as np
import polars as pl

from probestack.config.labels import LabelConfig
from probestack.errors import ConfigError, DataError, StoreError
from probestack.labels.base import StoreLabeller
from probestack.labels.registry import scores_needed_by
from probestack.store import schema
from probestack.store.derived import find_score
from probestack.store.snapshot import Snapshot

(_SCORE,) = scores_needed_by("semantic-entropy")
_N_THRESHOLDS = 100


def prepare(config: LabelConfig) -> StoreLabeller:
    """Call an answer right if the sampled answers agree in meaning. This needs no references."""
    if config.labeller_model or config.labeller_endpoint:
        raise ConfigError("The labeller 'semantic-entropy' takes its model from the scoring.")
    return StoreLabeller(_label_by_entropy)


def _label_by_entropy(snapshot: Snapshot) -> tuple[dict[str, str], pl.DataFrame]:
    """Call a main answer hallucinated if its question's semantic entropy is high."""
    if (score := find_score(snapshot.files, _SCORE)) is None:
        raise StoreError(
            f"The store {snapshot.files.location} has no score '{_SCORE}' to label by; "
            f"run `probestack score` with --scores {_SCORE}."
        )
    training = snapshot.main_samples.filter(split="train").select(schema.ANSWER_KEY).collect()
    threshold = split_point(score.table.join(training, schema.ANSWER_KEY)["score"].to_numpy())
    table = score.table.with_columns(
        hallucinated=pl.col("score") >= threshold, abstained=False, raw=None
    )
    return score.helper, table


def split_point(entropies: np.ndarray) -> float:
    """Return the threshold that minimises the squared deviation within the low and high groups."""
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
