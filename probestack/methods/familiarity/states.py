"""Measure how far a row's activations at one site lie from those of the usual rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from probestack.data.splits import assign_folds
from probestack.methods.familiarity.limits import upper_limit
from probestack.methods.features import ActivationReader, block_features
from probestack.methods.rules import DecisionRule
from probestack.methods.scoring import SavedProbes, Scorer
from probestack.sites import Activations
from probestack.store.records import StoredFields
from probestack.store.run_specs import ProbeBlock

_MAX_DIRECTIONS = 32
_FOLDS = 4
_TINY = 1e-6

Gaussian = Mapping[str, np.ndarray]
"""Each feature's `mean` and `scale`, and the main `directions` of the features so standardised.

`variances` has the variance along each direction, and last the mean along all the others.
"""


class DistanceSite(StoredFields):
    """The layer of an array at which distances are measured. The fields are a `ProbeGroup`'s."""

    block: ProbeBlock
    shape: tuple[int, ...]
    layers_without: tuple[int, ...]

    @classmethod
    def of(cls, rule: DecisionRule, probes: Sequence[SavedProbes]) -> "DistanceSite | None":
        """Choose a site that a rule's probes read anyway, or None if it reads no probes.

        The prompt's last token is preferred, since the style of an answer cannot move it. Its
        earliest layer is taken, since the last ones hold the coming token more than the question.
        """
        if not (groups := [some.group for some in Scorer.of(rule, probes).probes]):
            return None
        sites = [(layer, group) for group in groups for layer in group.block.layers]
        sites.sort(key=lambda site: (site[0], site[1].block.array.component != "residual"))
        at_prompt = [site for site in sites if site[1].block.array.position == "prompt_last"]
        layer, group = at_prompt[0] if at_prompt else sites[len(sites) // 2]
        block = group.block.at_layers([layer])
        return cls(block=block, shape=group.shape, layers_without=group.layers_without)

    def read(self, reader: ActivationReader) -> np.ndarray:
        """Return the site's activations as (row, feature)."""
        by_row = block_features(reader, self.block, self.shape).swapaxes(0, 1)
        return by_row.reshape(len(by_row), -1)

    def captured(self, activations: Activations, layers: Sequence[int]) -> np.ndarray:
        """Return the site's part of activations that were captured at `layers`."""
        held = [layer for layer in layers if layer not in self.layers_without]
        return self.read(lambda array, some: activations[array][:, [held.index(n) for n in some]])


def fit_gaussian(states: np.ndarray) -> Gaussian:
    """Fit a Gaussian by probabilistic PCA, which needs fewer rows than there are features."""
    from sklearn.utils.extmath import randomized_svd

    (n_rows, width), mean, deviations = states.shape, states.mean(0), states.std(0)
    # A feature that hardly varies must not turn rounding errors into distance.
    scale = np.maximum(deviations, max(0.1 * deviations.mean(), 0.01 * np.abs(mean).mean(), _TINY))
    standard, rank = (states - mean) / scale, max(1, min(_MAX_DIRECTIONS, n_rows // 4, width // 2))
    _, singular, directions = randomized_svd(standard, rank, random_state=0)
    main = singular**2 / n_rows
    rest = max((standard.var(0).sum() - main.sum()) / max(1, width - rank), 1e-3)
    variances = np.append(np.maximum(main, rest), rest)
    arrays = {"mean": mean, "scale": scale, "directions": directions, "variances": variances}
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def distances(gaussian: Gaussian, states: np.ndarray) -> np.ndarray:
    """Return each row's Mahalanobis distance from the mean."""
    standard = (states.astype(np.float64) - gaussian["mean"]) / gaussian["scale"]
    along = standard @ gaussian["directions"].T
    rest = ((standard - along @ gaussian["directions"]) ** 2).sum(1)
    return np.sqrt((np.column_stack([along**2, rest]) / gaussian["variances"]).sum(1))


def distance_limit(states: np.ndarray, groups: pl.Series) -> float:
    """Return the limit on new rows' distances, from those of rows that each fit has left out."""
    folds = assign_folds(groups, _FOLDS, seed=0)
    held_out = [
        distances(fit_gaussian(states[folds != fold]), states[folds == fold])
        for fold in range(_FOLDS)
    ]
    return upper_limit(np.concatenate(held_out))
