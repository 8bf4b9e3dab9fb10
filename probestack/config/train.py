"""Which probes are trained, on which rows."""

from typing import Annotated

from pydantic import PositiveFloat

from probestack.config.base import Settings, many
from probestack.config.extract import Components, Layers, RowPosition


class TrainConfig(Settings):
    name: str | None = None
    """Name of the probe run. By default one made from the labels, rows and settings."""

    labels: str | None = None
    """The label set to train on. By default the one that the extraction made."""

    probe: str = "linear"
    """Kind of probe to train at each site: linear or saplma."""

    components: Components = None
    """Components to probe. By default all that are stored."""

    positions: Annotated[tuple[RowPosition, ...] | None, many] = None
    """Positions to probe. By default all that are stored, except tokens."""

    layers: Layers = None
    """Layers to probe. By default all that are stored."""

    where: str | None = None
    """SQL condition on the samples; only the rows that meet it are used."""

    c_values: Annotated[tuple[PositiveFloat, ...] | None, many] = None
    """Values of C for a linear probe to choose from. By default eight that suit its width."""

    resplit_seed: int | None = None
    """Ignore the stored splits, and split the questions 64:16:20 by this seed."""

    seed: int = 0
    """Seed of a network's initial weights and batches."""

    allow_unfinished: bool = False
    """Train even though the store lacks some of its planned rows."""
