"""Declare how a model is prompted and decoded, and which activations are captured."""

import re
from collections.abc import Collection, Mapping
from string import Formatter
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from probestack.config.base import (
    MAX_INT64,
    MAY_HOLD_NUL,
    Address,
    Index,
    Settings,
    as_location,
    briefly,
    is_http_url,
    many,
    numbers,
)
from probestack.config.data import Split
from probestack.config.decoding import DecodingConfig
from probestack.errors import ConfigError

Component = Literal["residual", "mlp", "attention", "context_attention"]
Position = Literal[
    "last",
    "prompt_last",
    "least_likely",
    "max",
    "answer_mean",
    "answer_max",
    "thinking_end",
    "thinking_mean",
    "final_answer",
    "tokens",
    "contrast",
]
DtypeName = Literal["float32", "bfloat16", "float16"]
EngineName = Literal["auto", "packed", "stock"]
TaskName = Literal[
    "short_answer",
    "chain_of_thought",
    "statement",
    "multiple_choice",
    "math",
    "conversation",
    "long_form",
]
LONG_FORM: TaskName = "long_form"
"""The task of paragraphs that rest on a source, in which spans can be marked."""

COMPONENTS: tuple[Component, ...] = get_args(Component)
POSITIONS: tuple[Position, ...] = get_args(Position)
DEFAULT_COMPONENTS = COMPONENTS[:3]
DEFAULT_POSITIONS = POSITIONS[:4]
PLACEHOLDERS = "question", "context", "choices"

READING_SETTINGS = (
    *("dtype", "engine", "trust_remote_code", "batch_size", "shard_size", "splits"),
    *("components", "positions", "layers", "sample_activations"),
)
"""The extraction settings that also apply where a model reads the answers of another store."""

Count = Annotated[int | None, Field(gt=0)]
"""A positive number. One that is used in arrays needs an upper limit of its own."""
Layers = Annotated[tuple[Index, ...] | None, numbers]
Positions = Annotated[tuple[Position, ...] | None, many]
Components = Annotated[tuple[Component, ...] | None, many]
_Stop = Annotated[str, Field(min_length=1)]

_MAX_PADDING = 100_000
_FORMAT_WIDTH = re.compile(r"(?:.?[<>=^])?[-+ ]?z?#?(\d*)", re.DOTALL)


class PromptAndCaptureConfig(Settings):
    """The extraction settings that do not depend on the decoder."""

    task: TaskName | None = None
    """Prompt the model for this kind of task. By default it is inferred: long_form from spans or
    long given answers, multiple_choice from choices, math from worked solutions, conversation from
    messages, chain_of_thought if every reference is yes or no, statement if the rows have no
    question, and otherwise short_answer."""

    chat: bool | None = None
    """Use the tokenizer's chat template. By default it is used if there is one."""

    thinking: bool | None = None
    """Let a chat model think first, if its template offers the choice, and allow 1,024 more tokens
    for that. It is off by default, except for a model that always thinks."""

    thinking_budget: Annotated[int | None, Field(ge=0, le=MAX_INT64 // 2)] = None
    """End the thinking after this many tokens, and let the model answer. This implies
    --thinking."""

    shots: Annotated[int | None, Field(ge=0, le=MAX_INT64)] = None
    """Put this many solved examples in the prompt. The default is 5, or 6 for chain of thought, 4
    for math, and none for conversations, long_form and chat."""

    system: Annotated[str | None, MAY_HOLD_NUL] = None
    """Begin with this system turn, unless a row has its own. A base model gets it as plain text."""

    instruction: Annotated[str | None, MAY_HOLD_NUL] = None
    """Put this line above the examples, or give "" for none."""

    template: Annotated[str | None, MAY_HOLD_NUL] = None
    """Write each question with this template, which holds {question} and optionally {context}
    and {choices}."""

    max_new_tokens: Annotated[int | None, Field(gt=0, le=MAX_INT64)] = None
    """End an answer after this many tokens. The default is 32, or 64 for chat, 256 for chain of
    thought and conversations, 512 for math, and 1,024 for long_form."""

    stop: Annotated[
        tuple[_Stop, ...] | None,
        BeforeValidator(lambda v: (v,) if isinstance(v, str) else v),
        MAY_HOLD_NUL,
    ] = None
    """End an answer at any of these strings. The default is a new line, or a blank line for chain
    of thought and math, the user's next turn in a conversation, or none for chat and long_form."""

    dtype: DtypeName | None = None
    """Run the model in this dtype. The default is the fastest that the device supports natively."""

    engine: EngineName | None = None
    """Run the model with this back end. Stock is transformers' own attention and cache, and packed
    is faster. The default, auto, uses packed if it matches stock on this model and device."""

    trust_remote_code: bool | None = None
    """Run the Python code that comes with the model, if it has any. Read that code first. It is off
    by default."""

    components: Components = None
    """Capture these components. The default is residual, mlp and attention, as far as the model has
    them, or residual and context_attention for long_form."""

    positions: Positions = None
    """Capture these positions. The default is last, prompt_last, least_likely and max. For
    long_form it is tokens, with answer_mean and answer_max unless the input marks spans."""

    layers: Layers = None
    """Capture these layers, counted from 0. Negative numbers count back from the last layer. The
    default is all layers, but for the states of long_form four, from half to three quarters of the
    depth."""

    splits: Annotated[tuple[Split, ...] | None, many] = None
    """Extract only the rows of these splits; test is enough to compare decoders. The default is all
    splits."""

    batch_size: Count = None
    """Decode at most this many rows at once. The default is 256, if memory allows, and 64 for the
    requests to a generator."""

    shard_size: Annotated[Count, AfterValidator(lambda n: n and min(n, MAX_INT64))] = None
    """Put at most this many questions in a shard. The default is 256, or as many as fit in 1
    GiB, or in 256 MiB for long_form."""

    @field_validator("template")
    @classmethod
    def _check_placeholders(cls, template: str | None) -> str | None:
        if template is None:
            return None
        found = placeholders(template)
        if unknown := found - set(PLACEHOLDERS):
            raise ValueError(
                f"{{{min(unknown)}}} is not one of {{question}}, {{context}} and {{choices}}; "
                "write {{ and }} for plain braces"
            )
        if "question" not in found:
            raise ValueError("expected {question} somewhere in it")
        _check_formats(template)
        return template


def _check_url(url: str) -> str:
    # With "", a model or a data set turns off the generator that its experiment turns on.
    if url and not is_http_url(url):
        raise ValueError(f"expected a URL such as http://localhost:8000/v1, not {briefly(url)}")
    return url


class GeneratorConfig(Settings):
    """The server that gives the answers, which the local model then only reads."""

    generator: Annotated[Address, AfterValidator(_check_url)] | None = None
    """Take the answers from the OpenAI-compatible API at this base URL, such as
    http://localhost:8000/v1. The key is read from OPENAI_API_KEY."""

    generator_model: Annotated[str | None, Field(min_length=1)] = None
    """Ask that server for the model of this name. The default is the model's hub id or folder."""


class ExtractConfig(DecodingConfig, GeneratorConfig, PromptAndCaptureConfig):
    """All extraction settings. One that is not set gets a default that suits the model and data."""


class ModelConfig(ExtractConfig):
    """A model, and the extraction settings that apply to it alone."""

    name: Annotated[str, Field(min_length=1), BeforeValidator(as_location)]
    """Load the model from this hub id or folder."""

    revision: str | None = None
    """Load this hub branch, tag or commit. A store stays with the commit that it began with."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | cls) else {"name": value}


def placeholders(template: str) -> set[str]:
    """Return the names that stand in braces in a template."""
    return {name for _, name, _, _ in Formatter().parse(template) if name is not None}


def _check_formats(template: str) -> None:
    """Refuse a format, as in `{question:>20}`, that would fail on a text or fill the memory."""
    specs = [spec for _, _, spec, _ in Formatter().parse(template) if spec]
    for spec in specs:
        if "{" in spec:
            raise ValueError(f"expected no braces inside a placeholder, as in {briefly(spec)}")
    widths = (found[1] for spec in specs if (found := _FORMAT_WIDTH.match(spec)))
    if sum(float(width or 0) for width in widths) > _MAX_PADDING:
        raise ValueError(f"expected placeholders that pad to at most {_MAX_PADDING:,} characters")
    try:
        template.format_map(dict.fromkeys(PLACEHOLDERS, ""))
    except ValueError as error:
        raise ValueError(f"a placeholder cannot format a text ({error})") from None


def layer_numbers(layers: Collection[int], n_layers: int) -> tuple[int, ...]:
    """Return the distinct layers in ascending order, counting negative ones back from the last."""
    for layer in layers:
        if not -n_layers <= layer < n_layers:
            raise ConfigError(f"There is no layer {layer}; the model's are 0 to {n_layers - 1}.")
    return tuple(sorted({layer % n_layers for layer in layers}))
