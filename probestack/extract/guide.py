"""What a decoder takes from trained probes. It is made in a layer above, and handed down."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from probestack.extract.engine.answers import Answer
from probestack.store.manifest import CaptureRecipe, ModelRecipe

if TYPE_CHECKING:
    from probestack.extract.engine.decode import Activations


@dataclass(frozen=True)
class Rater:
    capture: CaptureRecipe
    scores: "Callable[[Activations, Sequence[int], Sequence[Answer]], np.ndarray]"
    """From what was captured, its layers and the answers, to how suspect each answer is."""


@dataclass(frozen=True)
class Guide:
    location: str
    model: ModelRecipe
    digest: str
    """Changes when the probes do. It stands for them in the recipe."""
    shifts: Mapping[int, np.ndarray] = field(default_factory=dict)
    """By layer: (head, feature), at a strength of one."""
    rater: Rater | None = None
    seen_groups: frozenset[str] = frozenset()
    """The questions that the probes were fitted or chosen on, as far as they are known."""
