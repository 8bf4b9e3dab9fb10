"""The detection methods of the paper's first table. Each choice is made on validation rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from probestack.evaluate.evidence import Evidence
from probestack.metrics import best_threshold


@dataclass(frozen=True)
class Detection:
    scores: np.ndarray
    """For each of the run's rows; higher means hallucinated."""
    threshold: float
    description: str


Method = Callable[[Evidence], Detection | None]
"""None where the run lacks the probes that the method needs."""


def _tuned(scores: np.ndarray, evidence: Evidence, description: str) -> Detection:
    threshold = best_threshold(scores[evidence.validation], evidence.validation_labels)
    return Detection(scores, float(threshold), description)


def _of_first(probes: pl.DataFrame, description: str) -> Detection | None:
    if probes.is_empty():
        return None
    scores, layer = probes["scores"][0].to_numpy(), probes["layer"][0]
    return Detection(scores, probes["threshold"][0], f"{description} (layer {layer})")


def _ensemble(evidence: Evidence) -> pl.DataFrame:
    """Without the probes that predict one class for the whole validation set."""
    return evidence.layer_probes.filter(kind=evidence.kind, one_class=False)


def _score_matrix(probes: pl.DataFrame) -> np.ndarray:
    return np.stack([scores.to_numpy() for scores in probes["scores"]]).astype(np.float64)


def predictive_entropy(evidence: Evidence) -> Detection:
    logprobs = evidence.samples["token_logprobs"].cast(pl.List(pl.Float64))
    return _tuned(-logprobs.list.sum().to_numpy(), evidence, "surprisal of the answer's tokens")


def last_layer_probe(evidence: Evidence, kind: str, description: str) -> Detection | None:
    return _of_first(
        evidence.layer_probes.filter(kind=kind, layer=evidence.last_layer), description
    )


def most_accurate(evidence: Evidence) -> Detection | None:
    ranked = _ensemble(evidence).sort("validation_macro_f1", descending=True, maintain_order=True)
    return _of_first(ranked, "most accurate layer")


def most_confident(evidence: Evidence) -> Detection | None:
    if (probes := _ensemble(evidence)).is_empty():
        return None
    scores = _score_matrix(probes)
    # The probability furthest from a half is the one of least entropy.
    surest = np.abs(scores - 0.5).argmax(0, keepdims=True)
    description = f"most confident layer of {len(probes)}"
    return _tuned(np.take_along_axis(scores, surest, 0)[0], evidence, description)


def majority_vote(evidence: Evidence) -> Detection | None:
    if (probes := _ensemble(evidence)).is_empty():
        return None
    votes = _score_matrix(probes) >= probes["threshold"].to_numpy()[:, None]
    # At the threshold counts as hallucinated, so a tie goes to that class.
    return Detection(votes.mean(0), 0.5, f"majority vote of the layers ({len(probes)})")


METHODS: dict[str, Method] = {
    "PE": predictive_entropy,
    "LP": partial(last_layer_probe, kind="linear", description="linear probe"),
    "NLP": partial(last_layer_probe, kind="saplma", description="SAPLMA's network"),
    "MA": most_accurate,
    "MC": most_confident,
    "MV": majority_vote,
}
