"""Define a recipe: everything that decides the values in a store's rows."""

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    create_model,
    model_serializer,
    model_validator,
)

from probestack.config.decoding import DEFAULT_DECODER, stored_decoder_fields
from probestack.config.extract import placeholders
from probestack.errors import ModelError
from probestack.sites import CONTEXT_ATTENTION
from probestack.store.records import StoredFields, digest_of

USUAL_THINKING_SWITCH = "enable_thinking"


class _SparseFields(StoredFields):
    """The base of stored models whose fields are left out of the JSON while they are None."""

    @model_serializer(mode="wrap")
    def _without_unset(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialize(self).items() if value is not None}


class ModelRecipe(_SparseFields):
    """The model that gave a store's answers and activations."""

    name: str
    """A hub id, or a folder's own name. It is only shown: the revision identifies the model."""
    revision: str
    """A hub commit, or `sha256:` and the hash of a folder's weights, tokenizer and settings. It
    also covers an adapter's base model and any code that is run, for which a commit is followed by
    `+` and a hash."""
    dtype: str
    adapter: str | None = None
    """If the model is a PEFT adapter, the base model that it is applied to: `hub-id@revision`, or
    `@revision` for a folder."""
    quantization: str | None = None
    """How the checkpoint's weights are quantised, if they are."""

    def require_same(self, probes_of: str, used_with: str, revision: str) -> None:
        """Refuse to use this model's probes with another."""
        if revision != self.revision:
            raise ModelError(
                f"The probes of {probes_of} are for {self.name} at {self.revision[:19]}, and "
                f"{used_with} is at {revision[:19]}; they fit only the same model."
            )


class ExampleTurn(StoredFields):
    """One message of the conversation that an example comes from."""

    role: str
    content: str


class Example(StoredFields):
    """A solved question that a few-shot prompt shows before the real one."""

    question: str
    answer: str
    context: str | None = None
    group: str | None = None
    """The question's group in the input, if it came from there. That group is not extracted."""
    choices: tuple[str, ...] | None = None
    messages: tuple[ExampleTurn, ...] | None = None


class PromptRecipe(StoredFields):
    """The way that a row becomes a prompt."""

    task: str
    chat: bool
    thinking: bool = False
    instruction: str
    template: str
    shots: int
    examples: tuple[Example, ...]
    escape_control_tokens: bool = False
    """Whether a control token that the data spells stays text. Only a chat prompt sets this, and
    release 1 never did."""
    system: str | None = None
    """The system turn of the rows that have none of their own."""
    thinking_switch: str = USUAL_THINKING_SWITCH
    """The variable of the chat template that is given the value of `thinking`."""
    close_thinking: bool = False
    """Whether a given answer without any thinking closes the thinking that its prompt opens, so
    that the model reads it as a reply. It is set with `thinking`, and for the answers of another
    store that are tokenised again. Release 1 never set it."""

    @property
    def shows_choices(self) -> bool:
        """Whether a row's choices are part of its prompt."""
        return self.task == "multiple_choice" or "choices" in placeholders(self.template)

    @property
    def wording(self) -> dict[str, Any]:
        """The fields that decide the prompt's text. Two prompts are the same if these are."""
        return self.model_dump(exclude={"escape_control_tokens", "close_thinking"})

    def describe(self) -> str:
        """Summarise the prompt in a phrase, as in `short_answer, plain text, 5 examples`."""
        style = ("chat template" if self.chat else "plain text") + ", thinking" * self.thinking
        from_rows = any(example.group for example in self.examples)
        source = " from the training rows, which are not probed" if from_rows else ""
        style += ", a system prompt" * bool(self.system)
        return f"{self.task}, {style}, {self.shots} example{'s' * (self.shots != 1)}{source}"


class _CommonDecodingFields(StoredFields):
    decoder: str = DEFAULT_DECODER
    max_new_tokens: int
    stop: tuple[str, ...]


if TYPE_CHECKING:

    class _DecoderFields(_CommonDecodingFields):
        samples: int = 0
        sample_seed: int = 0
        top_k: int | None = None

else:
    _DecoderFields = create_model(
        "_DecoderFields", __base__=_CommonDecodingFields, **stored_decoder_fields()
    )


class DecodingRecipe(_DecoderFields):
    """The way that answers are decoded, with a field for each setting of every decoder."""

    guide: str | None = None
    """A hash of the trained probes that guide the decoder, if it uses any."""
    keep_leading_space: bool = False
    """Whether the white space that an answer starts with is kept. It then cannot end the answer by
    itself, nor can a line break in a code block that opens the answer, and stop strings see the
    space of a first SentencePiece token. This is set only if `depends_on_leading_space` holds,
    and release 1 never set it."""
    thinking_budget: int | None = None
    """The number of tokens after which the closing marker is written for a model that thinks."""
    generator: str | None = None
    """If a server gave the answers, the name of its model. Its address is left out, so that a
    store resumes when the server has moved."""
    answers_from: str | None = None
    """If the answers are those of another store, its fingerprint. The other fields then say how
    that store's answers were decoded."""
    retokenize: bool = False
    """Whether that store's rows are tokenised again, because its model has other tokens."""

    @property
    def for_engine(self) -> "DecodingRecipe":
        """The decoding that the store's model runs. It reads another store's answers plainly."""
        if self.answers_from is None:
            return self
        return DecodingRecipe(max_new_tokens=self.max_new_tokens, stop=self.stop)

    def describe(self) -> str:
        """Name the decoder and its settings, as in `cad (strength 1)`."""
        shown = {*stored_decoder_fields(), "thinking_budget"}
        chosen = self.model_dump(include=shown, exclude_defaults=True)
        parts = [f"{key.replace('_', ' ')} {_shown(value)}" for key, value in chosen.items()]
        return f"{self.decoder} ({', '.join(parts)})" if parts else self.decoder


def depends_on_leading_space(stop: Iterable[str]) -> bool:
    """Say whether `keep_leading_space` can change where these stop strings end an answer."""
    return any(string.isspace() or string.startswith(" ") for string in stop)


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    # A seed may be an integer that is too large to be formatted as a float.
    fits = isinstance(value, float | int) and abs(value) <= sys.float_info.max
    return f"{value:g}" if fits else str(value)


class CaptureRecipe(StoredFields):
    """The activations that a store holds."""

    components: tuple[str, ...]
    positions: tuple[str, ...]
    layers: tuple[int, ...]
    sample_activations: bool = False
    component_layers: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """The layers of each component that is captured at others than `layers`."""

    def layers_of(self, component: str) -> tuple[int, ...]:
        """Return the layers that are chosen for a component. The model may lack it at some."""
        return self.component_layers.get(component, self.layers)

    def __hash__(self) -> int:
        return hash((self.components, self.positions, self.layers))


class Recipe(StoredFields):
    """Everything that decides a row's values. Other rows, hardware and batch size do not."""

    model: ModelRecipe
    prompt: PromptRecipe
    decoding: DecodingRecipe
    capture: CaptureRecipe

    @property
    def fingerprint(self) -> str:
        """The recipe's hash. It omits fields at their default, so a later release can add some."""
        return digest_of(self._fields(exclude_defaults=True))

    @property
    def release_1_behaviours(self) -> tuple[str, ...]:
        """The ways in which this recipe may answer otherwise than a new one with its settings."""
        prompt, decoding = self.prompt, self.decoding
        behaviours = {
            "a control token's spelling in a row becomes that token": (
                prompt.chat and not prompt.escape_control_tokens
            ),
            "leading white space can end an answer": (
                depends_on_leading_space(decoding.stop) and not decoding.keep_leading_space
            ),
        }
        return tuple(behaviour for behaviour, applies in behaviours.items() if applies)

    def _fields(self, exclude_defaults: bool = False) -> dict[str, dict[str, Any]]:
        unnamed = {"model": {"name"}}
        return self.model_dump(mode="json", exclude=unnamed, exclude_defaults=exclude_defaults)

    def differences(self, other: "Recipe") -> Iterator[tuple[str, Any, Any]]:
        """Yield each field that differs, with this recipe's value and the other's."""
        theirs = other._fields()
        for part, fields in self._fields().items():
            for field in fields | theirs[part]:
                if fields.get(field) != theirs[part].get(field):
                    yield f"{part}.{field}", fields.get(field), theirs[part].get(field)


class Vocabulary(StoredFields):
    """A tokenizer's tokens. Models that share them can read each other's token ids."""

    size: int
    digest: str
    """A hash of every token with its id."""


class ModelInfo(StoredFields):
    """The model's sizes, which are enough to plan more rows without the model."""

    architecture: str
    has_chat_template: bool
    n_layers: int
    n_parameters: int
    context_tokens: int
    cache_values_per_token: int
    shapes: dict[str, tuple[int, ...]]
    """Each component's shape at one layer and token: (feature,) or (head, head_feature).

    Where the layers differ, it is the largest, and the others are padded to it with zeros. A
    component that no layer has is left out."""
    layer_shapes: dict[str, tuple[tuple[int, ...] | None, ...]] = Field(default_factory=dict)
    """The shape at every layer, for a component that is not the same at all of them. It is None
    at a layer that lacks the component, as a recurrent layer lacks `attention`."""
    missing: dict[str, str] = Field(default_factory=dict)
    """Why each component that `shapes` leaves out cannot be captured, as a clause such as "its
    layers have no attention heads"."""
    vocabulary: Vocabulary | None = None
    """The tokenizer's tokens. Release 1 did not record them."""
    thinking_switch: str | None = None
    """The variable with which the chat template turns thinking on and off, if it has one."""
    always_thinks: bool = False
    """Whether the chat template shows that the model thinks, and offers no way to turn that off."""

    @model_validator(mode="after")
    def _with_context_attention(self) -> Self:
        """Add the component that release 1 did not record. All of its models have it."""
        is_recorded = CONTEXT_ATTENTION in {*self.shapes, *self.missing}
        if "attention" in self.shapes and not (is_recorded or self.layer_shapes):
            self.shapes[CONTEXT_ATTENTION] = self.shapes["attention"][0], 2
        return self

    def shape_at(self, component: str, layer: int) -> tuple[int, ...] | None:
        """Return a component's own shape at a layer, or None if the layer lacks it."""
        by_layer = self.layer_shapes.get(component)
        return by_layer[layer] if by_layer else self.shapes.get(component)

    def layers_with(self, component: str, layers: Iterable[int]) -> tuple[int, ...]:
        """Return those of the layers that have a component. An array holds only these."""
        return tuple(layer for layer in layers if self.shape_at(component, layer))
