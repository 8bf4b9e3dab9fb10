"""Resolve an extraction's settings and their defaults into a complete recipe."""

from collections.abc import Callable
from typing import TypeVar

import polars as pl

from probestack.config.decoding import DEFAULT_DECODER, DecoderSettings, SamplingSettings
from probestack.config.experiment import StoreConfig
from probestack.config.extract import LONG_FORM, ExtractConfig
from probestack.errors import ConfigError
from probestack.extract.components import choose_capture, usual_capture
from probestack.extract.few_shot import first_examples
from probestack.extract.tasks import TASKS, PromptDefaults
from probestack.extract.thinking import choose_thinking, require_reply_after_budget
from probestack.labels.registry import SPAN_LABELLER
from probestack.models.source import ModelSource
from probestack.store.recipe import (
    CaptureRecipe,
    DecodingRecipe,
    Example,
    ModelInfo,
    PromptRecipe,
    Recipe,
    depends_on_leading_space,
)

T = TypeVar("T")


def resolve_recipe(
    config: StoreConfig,
    source: ModelSource,
    info: ModelInfo,
    rows: pl.DataFrame,
    task: str,
    stored: Recipe | None,
    default_dtype: Callable[[], str],
    probes_digest: str | None,
) -> Recipe:
    """Return the recipe that the settings ask for, with every default filled in.

    An existing store keeps the dtype and the examples that it began with, unless the settings ask
    for others. It always keeps its ways of tokenising and of stopping, which may be release 1's.
    """
    settings = config.extract
    generator = _generator_name(settings, source)
    chat, defaults = _prompt_style(settings.chat, task, source, info)
    # Examples would not be what a given answer followed, and rows without references have none.
    wants_examples = rows["response"].has_nulls() and (rows["references"].list.len() > 0).any()
    shots = _or_default(settings.shots, defaults.shots if wants_examples else 0)
    thinking = choose_thinking(settings, info, chat, stored)
    max_new_tokens = defaults.max_new_tokens + thinking.extra_tokens
    same_shots = stored and (stored.prompt.task, stored.prompt.shots) == (task, shots)
    dtype = settings.dtype or (stored.model.dtype if stored else default_dtype())
    decoder = _decoder_settings(config, stored).for_model(info.n_layers)
    stop = _or_default(settings.stop, defaults.stop)
    require_reply_after_budget(stop, settings)
    escapes = stored.prompt.escape_control_tokens if stored else chat
    keeps_space = stored.decoding.keep_leading_space if stored else depends_on_leading_space(stop)
    # A store of another model is refused below, for that reason and not for its layers.
    same_model = stored if stored and stored.model.revision == source.revision else None
    has_spans = rows["spans"].count() > 0 or config.data.labeller == SPAN_LABELLER
    capture = choose_capture(settings, _usual_capture(task, info, has_spans, same_model), info)
    with_samples = isinstance(decoder, SamplingSettings) and decoder.sample_activations
    return Recipe(
        model=source.recipe(dtype),
        prompt=PromptRecipe(
            task=task,
            chat=chat,
            thinking=thinking.is_on,
            thinking_switch=thinking.switch,
            close_thinking=thinking.closes_given,
            template=_or_default(settings.template, defaults.template),
            # A user's template is the whole of the prompt, unless they add an instruction.
            instruction=_or_default(
                settings.instruction, "" if settings.template else defaults.instruction
            ),
            shots=shots,
            examples=stored.prompt.examples
            if stored and same_shots
            else _examples(task, shots, rows),
            escape_control_tokens=escapes,
            system=settings.system or None,
        ),
        decoding=DecodingRecipe(
            max_new_tokens=_or_default(settings.max_new_tokens, max_new_tokens),
            stop=stop,
            keep_leading_space=keeps_space,
            thinking_budget=settings.thinking_budget,
            decoder=settings.decoder_name,
            guide=probes_digest,
            generator=generator,
            **decoder.recipe_fields(),
        ),
        capture=capture.model_copy(update={"sample_activations": with_samples}),
    )


def _usual_capture(
    task: str, info: ModelInfo, has_spans: bool, stored: Recipe | None
) -> CaptureRecipe:
    """Return the default sites. Spans that the input gains or loses do not change a store's."""
    if stored and stored.prompt.task == task == LONG_FORM:
        return stored.capture
    return usual_capture(task, info, has_spans)


def _generator_name(settings: ExtractConfig, source: ModelSource) -> str | None:
    """Return the name by which a recipe knows the server's model, if a server is to answer."""
    if settings.generator is None and settings.generator_model:
        raise ConfigError("'generator_model' names a server's model; give 'generator' too.")
    if settings.generator and settings.decoder_name != DEFAULT_DECODER:
        raise ConfigError(
            f"A server cannot run the decoder '{settings.decoder_name}', which needs the model's "
            "states or logits as it decodes; leave out 'generator' or 'decoder'."
        )
    return (settings.generator_model or source.name) if settings.generator else None


def _decoder_settings(config: StoreConfig, stored: Recipe | None) -> DecoderSettings:
    """Return the decoder's settings, with its defaults filled in.

    Release 1 let a decoder inherit a setting, such as `strength`, from the decoder that it
    replaced. A store that was made that way keeps the inherited value.
    """
    settings = config.extract.decoder_settings()
    inherited = {
        key: value
        for key, value in config.dropped_settings.items()
        if key in settings.recipe_fields().keys() - settings.model_fields_set
        and stored
        and getattr(stored.decoding, key) == value
    }
    return settings.model_copy(update=inherited)


def _or_default(value: T | None, default: T) -> T:
    return default if value is None else value


def _prompt_style(
    chat: bool | None, task: str, source: ModelSource, info: ModelInfo
) -> tuple[bool, PromptDefaults]:
    """Return whether to use the chat template, and the task's defaults for that kind of prompt."""
    conversation = TASKS[task].chat if info.has_chat_template else None
    if chat and conversation is None:
        subject = f"task '{task}'" if info.has_chat_template else f"model {source.name}"
        raise ConfigError(f"The {subject} has no chat template; leave 'chat' unset.")
    if chat is False or conversation is None:
        return False, TASKS[task].base
    return True, conversation


def _examples(task: str, shots: int, rows: pl.DataFrame) -> tuple[Example, ...]:
    own = TASKS[task].examples
    if own is None:
        return first_examples(rows, shots, task)
    if shots > len(own):
        raise ConfigError(f"The task '{task}' has {len(own)} examples, not {shots}; lower --shots.")
    return own[:shots]


def native_dtype_here() -> str:
    """Return the fastest dtype of this machine's best device."""
    from probestack.models.loading import best_device, native_dtype

    return native_dtype(best_device())
