"""Which decoder gives a question's main answer, and which answers are sampled beside it."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from probestack.config.base import Address, Settings, numbers

MOST_SAMPLES = 255
MOST_BEAMS = 16


class DecodingConfig(Settings):
    samples: Annotated[int | None, Field(ge=0, le=MOST_SAMPLES)] = None
    """Sampled answers to store beside the main one. By default none, and 10 for rerank."""

    temperature: Annotated[float | None, Field(ge=0.01, allow_inf_nan=False)] = None
    """Of the sampled answers. By default 1."""

    top_k: PositiveInt | None = None
    """Sample from so many of the likeliest tokens. By default from all."""

    top_p: Annotated[float | None, Field(gt=0, le=1)] = None
    """Sample from the fewest tokens that hold this much probability. By default 1."""

    sample_seed: int | None = None
    """With a row's id, it decides that row's samples. By default 0."""

    sample_activations: bool | None = None
    """Store the activations of sampled answers too, to train on them. By default not."""

    decoder: Literal["greedy", "iti", "dola", "cad", "opera", "rerank"] | None = None
    """What gives the main answer. By default greedy."""

    strength: Annotated[float | None, Field(allow_inf_nan=False)] = None
    """The alpha of iti, cad and opera. By default 15, 1 and 1."""

    probe_store: Address | None = None
    """For iti: a store of the same model, with a probe run that has attention at last."""

    probe_run: str | None = None
    """For iti: that run. By default the newest."""

    heads: PositiveInt | None = None
    """For iti: how many heads are shifted. By default 48."""

    early_layers: Annotated[tuple[NonNegativeInt, ...] | None, numbers] = None
    """For dola: exits after so many blocks, 0 being the embeddings; one makes it static. By
    default the even ones of the lower half."""

    repetition_penalty: Annotated[float | None, Field(ge=1, allow_inf_nan=False)] = None
    """For dola. By default 1.2."""

    beams: Annotated[int | None, Field(ge=1, le=MOST_BEAMS)] = None
    """For opera: beams, and candidates of each. By default 5."""

    detector: Address | None = None
    """For rerank: what `probestack export` wrote, for the same model."""
