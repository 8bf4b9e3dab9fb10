"""Which probes are trained, on which rows."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat

from probestack.config.base import Settings, many
from probestack.config.extract import Components, Count, Layers, Positions


def _as_probes(value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    return [
        part for item in items for part in (_split_kinds(item) if isinstance(item, str) else [item])
    ]


def _split_kinds(text: str) -> list[str]:
    """At the commas outside an estimator's brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()] or [text]


class TrainConfig(Settings):
    name: str | None = None
    """Name of the probe run. By default one made from the labels, rows and settings."""

    labels: str | None = None
    """The label set to train on. By default the one that the extraction made."""

    probe: Annotated[tuple[Any, ...], BeforeValidator(_as_probes), Field(min_length=1)] = (
        "linear",
    )
    """Kinds of probe: linear, saplma, mass-mean, ccs, clap, or a scikit-learn classifier such as
    "sklearn.svm.SVC(C=3)"."""

    components: Components = None
    """Components to probe. By default all that are stored."""

    positions: Positions = None
    """Positions to probe. By default all that are stored."""

    layers: Layers = None
    """Layers to probe. By default all that are stored."""

    where: str | None = None
    """SQL condition on the samples; only the rows that meet it are used."""

    with_samples: bool = False
    """Also fit on the sampled answers to the training questions. Validation and test do not."""

    c_values: Annotated[tuple[PositiveFloat, ...] | None, many] = None
    """Values of C for a linear probe to choose from. By default eight that suit its width."""

    folds: Annotated[int, Field(ge=2, le=20)] = 4
    """Folds of the training rows, for the out-of-fold scores that are fused."""

    fuse: bool = True
    """Fuse the linear probes and the answer's token scores into one detector."""

    epochs: Count = None
    """Epochs of saplma, ccs and clap. By default 5, 1,000 and 50."""

    learning_rate: PositiveFloat | None = None
    """Of saplma, ccs and clap. By default 0.001, 0.01, and for clap the best of five."""

    resplit_seed: int | None = None
    """Ignore the stored splits, and split the questions 64:16:20 by this seed."""

    repeats: NonNegativeInt = 0
    """Train again on so many other splits, to show how much the figures depend on the split."""

    shuffles: NonNegativeInt = 0
    """Train again on so many shuffles of the labels: a control that should find nothing."""

    seed: int = 0
    """Seed of the folds, the shuffles, and a network's initial weights and batches."""

    allow_unfinished: bool = False
    """Train even though the store lacks some of its planned rows."""
