"""Declare each decoder and its settings.

A declaration is the only place that gives a setting's name, type, default and help. The flags, the
keys of an experiment file and the fields of a store's recipe are all derived from it. The decoder
itself is the module of the same name in `probestack.engine.decoders`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Optional, Self, TypeVar

from pydantic import Field, PositiveInt, create_model
from pydantic.fields import FieldInfo

from probestack.config.base import MAX_INT64, Address, Index, Settings, numbers
from probestack.errors import ConfigError, listed

DEFAULT_DECODER = "greedy"


@dataclass(frozen=True)
class Neutral:
    """Mark the value that a recipe holds for a setting when its decoder does not take it.

    Fingerprints leave that value out, so it can never change. Without this mark it is None.
    """

    value: Any


NOT_IN_RECIPE = object()
"""Marks a setting that the decoding recipe leaves out, such as a path."""

_SampleCount = Annotated[int, Field(ge=0, le=255), Neutral(0)]


class DecoderSettings(Settings):
    """The base of every declaration. A setting without a default is required."""

    compares_contexts: ClassVar[bool] = False
    """Whether the decoder also needs each prompt without its context."""

    steers: ClassVar[bool] = False
    """Whether the decoder changes the model's states, so that a replay of its answers needs it."""

    needs_packed: ClassVar[bool] = False
    """Whether only the packed engine can run the decoder."""

    searches: ClassVar[bool] = False
    """Whether the decoder tries several tokens at each step, so that none can be forced on it."""

    def for_model(self, n_layers: int) -> Self:
        """Fill in and check the settings that depend on the model's depth."""
        return self

    def recipe_fields(self) -> dict[str, Any]:
        """Return the settings that go into a store's decoding recipe."""
        fields = type(self).model_fields
        return {name: value for name, value in self if NOT_IN_RECIPE not in fields[name].metadata}


DECODERS: dict[str, type[DecoderSettings]] = {}

_Declaration = TypeVar("_Declaration", bound=type[DecoderSettings])


def decoder(name: str) -> Callable[[_Declaration], _Declaration]:
    """Register a declaration under the name that `--decoder` takes."""

    def register(declaration: _Declaration) -> _Declaration:
        DECODERS[name] = declaration
        return declaration

    return register


@decoder(DEFAULT_DECODER)
class SamplingSettings(DecoderSettings):
    """Take the likeliest token, and optionally sample further answers beside the main one."""

    samples: _SampleCount = 0
    """Store this many sampled answers beside the main one."""

    temperature: Annotated[float, Field(ge=0.01), Neutral(1.0)] = 1.0
    """Sample the answers at this temperature."""

    top_k: PositiveInt | None = None
    """Sample from only this many of the likeliest tokens. By default all tokens can be drawn."""

    top_p: Annotated[float, Field(gt=0, le=1), Neutral(1.0)] = 1.0
    """Sample from the fewest tokens that together have this probability."""

    sample_seed: Annotated[int, Neutral(0)] = 0
    """This seed, together with a row's id, decides that row's samples."""

    sample_activations: Annotated[bool, NOT_IN_RECIPE] = False
    """Also store the activations of the sampled answers, so that probes can train on them."""


@decoder("iti")
class ItiSettings(DecoderSettings):
    """Shift some attention heads towards the right answers."""

    steers: ClassVar[bool] = True

    strength: float = 15.0
    """Shift each head by this many standard deviations."""

    probe_store: Annotated[Address, NOT_IN_RECIPE]
    """Take the shifts from this store of the same model. It needs a run that probed attention at
    the position last."""

    probe_run: Annotated[str | None, NOT_IN_RECIPE] = None
    """Use this probe run of that store. The default is the newest."""

    heads: Annotated[int, Field(gt=0, le=MAX_INT64), Neutral(0)] = 48
    """Shift this many heads."""


@decoder("dola")
class DolaSettings(DecoderSettings):
    """Prefer the tokens that the last layer favours over an early layer."""

    early_layers: Annotated[tuple[Annotated[Index, Field(ge=0)], ...], numbers, Neutral(())] = ()
    """Take an early exit after each of these numbers of blocks; 0 is the embeddings, and a single
    exit gives static DoLa. The default is the even layers of the lower half."""

    repetition_penalty: Annotated[float, Field(ge=1), Neutral(1.0)] = 1.2
    """Apply this penalty to tokens that are already in the prompt or the answer."""

    def for_model(self, n_layers: int) -> Self:
        layers = tuple(sorted(set(self.early_layers or range(0, max(1, n_layers // 2), 2))))
        if layers[-1] >= n_layers:
            raise ConfigError(f"Expected early layers from 0 to {n_layers - 1}, not {layers[-1]}.")
        return self.model_copy(update={"early_layers": layers})


@decoder("cad")
class CadSettings(DecoderSettings):
    """Prefer the tokens that the context makes likelier."""

    compares_contexts = True

    strength: float = 1.0
    """Give this weight to the difference that the context makes."""


@decoder("opera")
class OperaSettings(DecoderSettings):
    """Search with beams, and penalise attention that piles up on one token of the answer."""

    needs_packed: ClassVar[bool] = True
    searches: ClassVar[bool] = True

    strength: float = 1.0
    """Give this weight to the over-trust penalty; 0 gives plain beam search."""

    beams: Annotated[int, Field(ge=1, le=16), Neutral(1)] = 5
    """Keep this many beams, each with as many candidates."""


@decoder("rerank")
class RerankSettings(SamplingSettings):
    """Sample several answers, and keep the one that a detector trusts most."""

    samples: _SampleCount = 10
    """Choose from this many sampled answers."""

    detector: Annotated[Address, NOT_IN_RECIPE]
    """Rank the answers with this detector, which `probestack export` wrote for the same model."""


# Declare further decoders above this line. What follows is derived from the declarations.


def _declared(setting: str) -> dict[str, FieldInfo]:
    """Return the setting's declaration in each decoder that takes it."""
    fields = {name: declaration.model_fields for name, declaration in DECODERS.items()}
    return {name: own[setting] for name, own in fields.items() if setting in own}


def _all_settings() -> Iterator[tuple[str, FieldInfo]]:
    """Yield each setting once. Decoders that share a name share the first one's type."""
    names = dict.fromkeys(name for each in DECODERS.values() for name in each.model_fields)
    return ((name, next(iter(_declared(name).values()))) for name in names)


def _help(setting: str) -> str:
    """Join what each decoder says of a setting, naming together those that say the same."""
    decoders_by_text: dict[str, list[str]] = {}
    for name, field in _declared(setting).items():
        value = f"{field.default:g}" if type(field.default) is float else field.default
        default = f" The default is {value}." if type(value) in (int, str) else ""
        decoders_by_text.setdefault(f"{field.description}{default}", []).append(name)
    return " ".join(f"For {listed(names)}: {text}" for text, names in decoders_by_text.items())


def _flag_fields() -> dict[str, Any]:
    """Make every setting optional, so that the chosen decoder can fill in its own default."""
    choice: Any = Literal[tuple(DECODERS)]
    about = f"Decode the main answer with this decoder. The default is {DEFAULT_DECODER}."
    fields = {"decoder": (choice | None, Field(None, description=about))}
    for name, field in _all_settings():
        fields[name] = field.rebuild_annotation() | None, Field(None, description=_help(name))
    return fields


def stored_decoder_fields() -> dict[str, Any]:
    """Return the type and the neutral value of each setting that a decoding recipe holds."""
    return {
        name: (
            Optional[field.annotation],  # noqa: UP045
            next((mark.value for mark in field.metadata if isinstance(mark, Neutral)), None),
        )
        for name, field in _all_settings()
        if NOT_IN_RECIPE not in field.metadata
    }


if TYPE_CHECKING:

    class _DecoderFlags(Settings):
        decoder: str | None = None

else:
    _DecoderFlags = create_model("_DecoderFlags", __base__=Settings, **_flag_fields())


class DecodingConfig(_DecoderFlags):
    """The choice of decoder, and the settings of all decoders side by side."""

    @property
    def decoder_name(self) -> str:
        return self.decoder or DEFAULT_DECODER

    def decoder_settings(self) -> DecoderSettings:
        """Return the decoder's settings, with its defaults filled in.

        A setting that would have no effect is refused.
        """
        name, given = self.decoder_name, self._given_settings()
        fields = DECODERS[name].model_fields
        if key := min(given.keys() - fields.keys(), default=None):
            owners = listed(_declared(key))
            raise ConfigError(f"The decoder '{name}' takes no '{key}'; that is for {owners}.")
        if missing := [key for key in fields if fields[key].is_required() and key not in given]:
            raise ConfigError(
                f"The decoder '{name}' needs '{missing[0]}'; `extract --help` says what it is."
            )
        settings = DECODERS[name].parse(given, f"The decoder '{name}'")
        for_samples = given.keys() & SamplingSettings.model_fields.keys()
        if for_samples and isinstance(settings, SamplingSettings) and not settings.samples:
            raise ConfigError(f"'{min(for_samples)}' is for sampled answers; give 'samples' too.")
        return settings

    def _given_settings(self) -> dict[str, Any]:
        given = self.model_dump(include=set(dict(_all_settings())), exclude_none=True)
        if given.get("samples") != 0:
            return given
        if (samples := _declared("samples").get(self.decoder_name)) and samples.default:
            raise ConfigError(
                f"The decoder '{self.decoder_name}' chooses among samples; give at least one."
            )
        # With `samples = 0`, a data set turns off the sampling that its experiment turns on.
        return {key: given[key] for key in given if key not in SamplingSettings.model_fields}


def settings_left_behind(values: Mapping[str, Any], new_decoder: str) -> dict[str, Any]:
    """Return the values that belong to the decoder that `new_decoder` replaces.

    Sampling settings mean the same to every decoder that samples, so they pass between those.
    """
    old, new = DECODERS[values.get("decoder", DEFAULT_DECODER)], DECODERS[new_decoder]
    if old is new:
        return {}
    kept = SamplingSettings.model_fields if issubclass(new, SamplingSettings) else {}
    return {key: values[key] for key in values if key in old.model_fields and key not in kept}
