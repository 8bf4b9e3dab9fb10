"""Declare which probes are trained, and on which rows."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from probestack.config.base import Settings, many
from probestack.config.extract import Components, Layers, Positions

TargetType = Literal["binary", "multiclass", "number"]

_SMALLEST_C = 1e-38
_RunCount = Annotated[int, Field(ge=0, le=100_000)]


def _check_c(value: float) -> float:
    """Refuse a C so small that the solver, which divides by it in float32, would overflow."""
    if value < _SMALLEST_C:
        raise ValueError(f"expected at least {_SMALLEST_C}, not {value}")
    return value


def _as_probes(value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    return [
        part for item in items for part in (_split_kinds(item) if isinstance(item, str) else [item])
    ]


def _split_kinds(text: str) -> list[str]:
    """Split a list of probe kinds at the commas that are outside an estimator's brackets."""
    parts, start, depth = [], 0, 0
    for index, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            parts.append(text[start:index])
            start = index + 1
    parts.append(text[start:])
    return [part.strip() for part in parts if part.strip()] or [text]


class TrainConfig(Settings):
    """The settings of one probe run. The most common come first, as they do in `--help`."""

    name: str | None = None
    """Give the probe run this name. By default one is made from the labels, rows and settings."""

    labels: str | None = None
    """Train on this label set. The default is the one that the extraction made."""

    probe: Annotated[tuple[Any, ...], BeforeValidator(_as_probes), Field(min_length=1)] = (
        "linear",
    )
    """Train these kinds of probe: linear, saplma, mass-mean, ccs, clap, or a scikit-learn
    classifier such as "sklearn.svm.SVC(C=3)"."""

    components: Components = None
    """Probe these components. The default is all that are stored."""

    positions: Positions = None
    """Probe these positions. The default is all that are stored."""

    layers: Layers = None
    """Probe these layers. The default is all that are stored."""

    where: str | None = None
    """Use only the rows that meet this SQL condition on the samples."""

    test_where: Annotated[str | None, Field(min_length=1)] = None
    """Test on the rows that meet this SQL condition, and train and validate on the other
    questions, whatever their stored splits."""

    target: Annotated[str | None, Field(min_length=1)] = None
    """Predict this column, SQL expression or label set, instead of detecting hallucinations."""

    target_type: TargetType | None = None
    """Treat the target as this type. By default the type is inferred from its values."""

    with_samples: bool = False
    """Also fit on the sampled answers to the training questions. Validation and testing still use
    only the main answers."""

    c_values: Annotated[
        tuple[Annotated[PositiveFloat, AfterValidator(_check_c)], ...] | None, many
    ] = None
    """Choose a linear probe's C from these values. The defaults suit its width."""

    folds: Annotated[int, Field(ge=2, le=20)] = 4
    """Divide the training rows into this many folds, for the out-of-fold scores that are fused."""

    fuse: bool = True
    """Fuse the linear probes and the answer's token scores into one detector."""

    epochs: Annotated[int | None, Field(gt=0, le=10**9)] = None
    """Train saplma, ccs, clap and the probes for spans for this many epochs. The defaults of the
    first three are 5, 1,000 and 50."""

    learning_rate: PositiveFloat | None = None
    """Train saplma, ccs and clap with this learning rate. Their defaults are 0.001, 0.01, and the
    best of five rates."""

    resplit_seed: int | None = None
    """Ignore the stored splits, and split the questions 64:16:20 by this seed."""

    repeats: _RunCount = 0
    """Train again on this many other splits, to show how much the figures depend on the split."""

    shuffles: _RunCount = 0
    """Train again on this many shuffles of the labels, as a control that should find nothing."""

    seed: int = 0
    """Use this seed for the folds, the shuffles, and a network's initial weights and batches."""

    allow_unfinished: bool = False
    """Train even if some of the store's planned rows are missing."""

    @model_validator(mode="after")
    def _check_target_type(self) -> Self:
        if self.target_type and not self.target:
            raise ValueError("a target's type needs a target; give one, or leave the type out")
        return self
