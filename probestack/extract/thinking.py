"""Decide whether a store's model thinks, and how many tokens it gets for that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from probestack.config.decoding import DECODERS
from probestack.config.extract import ExtractConfig
from probestack.errors import ConfigError
from probestack.final_answer import THINKING_MARKERS
from probestack.models.thinking import closing_text
from probestack.store.recipe import USUAL_THINKING_SWITCH, ModelInfo, Recipe

_THINKING_TOKENS = 1024
_CLOSING_TOKENS = 16
"""The room that is left for the closing marker, when it has to be written for the model."""


@dataclass(frozen=True)
class ThinkingChoice:
    """The values that thinking gives to a recipe's fields."""

    is_on: bool
    switch: str
    closes_given: bool
    extra_tokens: int
    """The number of tokens by which the task's default limit is raised."""


def choose_thinking(
    settings: ExtractConfig, info: ModelInfo, chat: bool, stored: Recipe | None
) -> ThinkingChoice:
    """Resolve the settings about thinking. A store keeps the choices that it began with."""
    budget = settings.thinking_budget
    if budget is not None:
        _check_budget(settings, budget)
    by_default = budget is not None or (chat and info.always_thinks)
    is_on = by_default if settings.thinking is None else settings.thinking
    extra_tokens = _THINKING_TOKENS * is_on if budget is None else budget + _CLOSING_TOKENS
    switch = info.thinking_switch or USUAL_THINKING_SWITCH
    closes_given = stored.prompt.close_thinking if stored else is_on
    return ThinkingChoice(is_on, switch, closes_given, extra_tokens)


def _check_budget(settings: ExtractConfig, budget: int) -> None:
    if settings.thinking is False:
        raise ConfigError("A thinking budget needs thinking; leave out --no-thinking.")
    if DECODERS[settings.decoder_name].searches:
        raise ConfigError(
            f"The decoder '{settings.decoder_name}' searches among tokens, and cannot be made to "
            "end its thinking; leave out --thinking-budget."
        )
    if settings.max_new_tokens and settings.max_new_tokens <= budget + _CLOSING_TOKENS:
        raise ConfigError(
            f"--max-new-tokens counts the thinking too, so {settings.max_new_tokens:,} leaves no "
            f"room for an answer after a budget of {budget:,}; raise it, or leave it out."
        )


def thinking_notes(recipe: Recipe, info: ModelInfo) -> Iterator[str]:
    """Say when a model thinks without having been asked to, or when thinking is missing."""
    prompt = recipe.prompt
    if prompt.chat and prompt.thinking and info.always_thinks:
        yield (
            "The chat template shows that this model always thinks, so an answer may have "
            f"{recipe.decoding.max_new_tokens:,} tokens; --thinking-budget limits the thinking."
        )
    positions = [name for name in recipe.capture.positions if name.startswith("thinking_")]
    if positions and not prompt.thinking:
        yield (
            f"Thinking is off. For an answer without any, {' and '.join(positions)} will hold the "
            "state at prompt_last."
        )


def require_reply_after_budget(stop: Sequence[str], settings: ExtractConfig) -> None:
    """Refuse a stop string that would end an answer where its thinking is closed for it."""
    closings = [closing_text(markers) for markers in THINKING_MARKERS]
    ending = next((each for each in stop if any(each in text for text in closings)), None)
    if settings.thinking_budget is not None and ending:
        raise ConfigError(
            f"The stop string {ending!r} is in the text that closes the thinking, so no reply "
            "could follow the budget; give another --stop, or leave out --thinking-budget."
        )
