"""Declare which rows and sites `copy` keeps."""

from probestack.config.base import Settings
from probestack.config.extract import Components, Layers, Positions


class CopyConfig(Settings):
    """The part of a store to copy. A setting that is not given keeps all that the store has."""

    where: str | None = None
    """Keep the questions whose main answer meets this SQL condition, with their sampled answers."""

    labels: str | None = None
    """Fill the condition's column hallucinated from this label set. Every set is copied."""

    components: Components = None
    """Keep these components."""

    positions: Positions = None
    """Keep these positions."""

    layers: Layers = None
    """Keep these layers, counted from 0. Negative numbers count back from the last layer."""
