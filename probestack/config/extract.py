"""How a model is prompted and decoded, and what is captured."""

from collections.abc import Collection
from string import Formatter
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from probestack.config.base import Settings, many, numbers
from probestack.config.data import Split
from probestack.config.decoding import DecodingConfig
from probestack.errors import ConfigError

Component = Literal["residual", "mlp", "attention"]
Position = Literal[
    "last", "prompt_last", "least_likely", "max", "answer_mean", "answer_max", "tokens", "contrast"
]
TaskName = Literal["short_answer", "chain_of_thought", "statement"]

COMPONENTS: tuple[Component, ...] = get_args(Component)
POSITIONS: tuple[Position, ...] = get_args(Position)
DEFAULT_POSITIONS = POSITIONS[:4]

Count = Annotated[int | None, Field(gt=0)]
Layers = Annotated[tuple[int, ...] | None, numbers]
Positions = Annotated[tuple[Position, ...] | None, many]
Components = Annotated[tuple[Component, ...] | None, many]
_Stop = Annotated[str, Field(min_length=1)]


class _PromptAndCapture(Settings):
    task: TaskName | None = None
    """By default chain_of_thought where every reference is yes or no, statement where rows have
    no question, and otherwise short_answer."""

    chat: bool | None = None
    """Use the tokenizer's chat template. By default, if it has one."""

    thinking: bool | None = None
    """Let a chat model think first, where its template offers the choice, and allow 1,024 more
    tokens for it. By default not."""

    shots: Annotated[int | None, Field(ge=0)] = None
    """Solved examples in the prompt. By default 5 (6 for chain of thought), and none for chat."""

    instruction: str | None = None
    """The line above the examples; "" for none."""

    template: str | None = None
    """How each question is put, with {question} and optionally {context} in it."""

    max_new_tokens: Count = None
    """Longest answer. By default 32, 64 for chat, and 256 for chain of thought."""

    stop: Annotated[
        tuple[_Stop, ...] | None, BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)
    ] = None
    """Strings that end an answer. By default a new line (a blank one for chain of thought), and
    none for chat."""

    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """What the model computes in. By default the fastest that the device does natively."""

    components: Components = None
    """Components to capture. By default all three."""

    positions: Positions = None
    """Positions to capture. By default last, prompt_last, least_likely and max."""

    layers: Layers = None
    """Layers to capture, from 0; negative ones count back from the last. By default all."""

    splits: Annotated[tuple[Split, ...] | None, many] = None
    """Extract only the rows of these splits: test is enough to compare decoders. By default all."""

    batch_size: Count = None
    """Most rows decoded at once. By default 256, memory allowing."""

    shard_size: Count = None
    """Most questions in a shard. By default 256, or as many as take 1 GiB."""

    @field_validator("template")
    @classmethod
    def _check_placeholders(cls, template: str | None) -> str | None:
        if template is None:
            return None
        found = placeholders(template)
        if unknown := found - {"question", "context"}:
            raise ValueError(
                f"{{{min(unknown)}}} is not one of {{question}} and {{context}}; "
                "write {{ and }} for plain braces"
            )
        if "question" not in found:
            raise ValueError("expected {question} somewhere in it")
        return template


class ExtractConfig(DecodingConfig, _PromptAndCapture):
    """A setting left unset takes a default that suits the model and the questions."""


class ModelConfig(ExtractConfig):
    """A model, and the extraction settings that hold for it alone."""

    name: Annotated[str, Field(min_length=1)]
    """A hub id or a folder."""

    revision: str | None = None
    """A hub branch, tag or commit. A store keeps to the commit that it began with."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, value: Any) -> Any:
        return value if isinstance(value, dict | cls) else {"name": str(value)}


def placeholders(template: str) -> set[str]:
    return {name for _, name, _, _ in Formatter().parse(template) if name is not None}


def layer_numbers(layers: Collection[int], n_layers: int) -> tuple[int, ...]:
    """Ascending, each once, with negative ones counted back from the last."""
    for layer in layers:
        if not -n_layers <= layer < n_layers:
            raise ConfigError(f"There is no layer {layer}; the model's are 0 to {n_layers - 1}.")
    return tuple(sorted({layer % n_layers for layer in layers}))
