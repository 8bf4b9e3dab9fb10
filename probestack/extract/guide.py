"""What a decoder takes from trained probes. It is made in a layer above, and handed down."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from probestack.extract.engine.answers import Answer
from probestack.store.manifest import CaptureRecipe, Recipe

if TYPE_CHECKING:
    from probestack.extract.engine.decode import Activations


@dataclass(frozen=True)
class Rater:
    capture: CaptureRecipe
    scores: "Callable[[Activations, Sequence[int], Sequence[Answer]], np.ndarray]"
    """From what was captured, its layers and the answers, to how suspect each answer is."""


@dataclass(frozen=True)
class Guide:
    origin: str
    """For messages."""
    recipe: Recipe
    """Of the store that the probes were trained on."""
    digest: str
    """Changes when the probes do. It stands for them in the recipe."""
    shifts: Mapping[int, np.ndarray] = field(default_factory=dict)
    """By layer: (head, feature), at a strength of one."""
    rater: Rater | None = None
    seen_groups: frozenset[str] = frozenset()
    """The questions that the probes were fitted or chosen on, as far as they are known."""

    def notes_for(self, recipe: Recipe, rows: pl.DataFrame) -> tuple[str, ...]:
        """What a plan should say of these probes. Those of another model are refused."""
        self.recipe.model.require_same(self.origin, recipe.model.name, recipe.model.revision)
        notes = [f"The decoder has the probes of {self.origin}."]
        if self.recipe.prompt != recipe.prompt:
            notes.append("Caution: they were trained under another prompt.")
        if n_seen := len(self.seen_groups.intersection(rows.filter(split="test")["group"])):
            notes.append(
                f"Caution: they were fitted or chosen on {n_seen:,} of these test questions."
            )
        return tuple(notes)
