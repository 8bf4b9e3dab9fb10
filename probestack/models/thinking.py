"""Tell from a chat template whether a model thinks before it answers, and what turns that on."""

from typing import Any

from jinja2 import TemplateError

from probestack.final_answer import THINKING_MARKERS, ThinkingMarkers
from probestack.store.recipe import USUAL_THINKING_SWITCH

# Granite and DeepSeek-V3.1 use the second name.
_SWITCHES = (USUAL_THINKING_SWITCH, "thinking")


def open_markers(text: str) -> ThinkingMarkers | None:
    """Return the markers of the thinking that the text is still in, if it is in any."""
    unclosed = (m for m in THINKING_MARKERS if text.rfind(m.opening) > text.rfind(m.closing))
    return next(unclosed, None)


def markers_opened_by(prompt: str) -> ThinkingMarkers | None:
    """Return the markers whose opening one ends the prompt, so that the model need not write it."""
    return next((m for m in THINKING_MARKERS if prompt.rstrip().endswith(m.opening)), None)


def closing_text(markers: ThinkingMarkers) -> str:
    """Return what a model writes to end its thinking and to begin its reply."""
    return markers.lead_in + markers.closing if markers.lead_in else f"\n{markers.closing}\n\n"


def thinking_switch(tokenizer: Any) -> str | None:
    """Return the chat template's variable that turns thinking on and off, if it has one."""
    for name in _SWITCHES:
        if _prompt(tokenizer, {name: True}) != _prompt(tokenizer, {name: False}):
            return name
    return None


def always_thinks(tokenizer: Any) -> bool:
    """Say whether a model is one that thinks, and has no way to be told not to."""
    if not (prompt := _prompt(tokenizer, dict.fromkeys(_SWITCHES, False))):
        return False
    if markers_opened_by(prompt):
        return True
    if thinking_switch(tokenizer) or prompt.rstrip().endswith(_closing_markers()):
        return False
    # Such a template asks for thinking in its system turn, or removes it from earlier turns.
    return any(closing in tokenizer.get_chat_template() for closing in _closing_markers())


def _closing_markers() -> tuple[str, ...]:
    return tuple(markers.closing for markers in THINKING_MARKERS)


def _prompt(tokenizer: Any, switches: dict[str, bool]) -> str:
    if not tokenizer.chat_template:
        return ""
    turns = [{"role": "user", "content": "?"}]
    try:
        return tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, **switches
        )
    except (TemplateError, TypeError, ValueError):
        return ""  # The model can still be used with --no-chat.
