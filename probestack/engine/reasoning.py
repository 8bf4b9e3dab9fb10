"""Find the thinking and the final answer among an answer's tokens, and end long thinking."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from probestack.engine.positions import AnswerParts
from probestack.final_answer import final_answer_span, reply_span, thinking_end
from probestack.models.prompts import PromptBuilder
from probestack.models.thinking import closing_text, open_markers

_TOKENS_TO_OPEN = 16
"""A model that is going to think has written its opening marker within this many tokens."""


def with_opening_marker(prompts: PromptBuilder, text: str) -> str:
    """Put the prompt's opening marker before an answer that never closes its thinking.

    Without the marker, labellers would take thinking that was cut off for an answer.
    """
    markers = prompts.opened_thinking
    if markers and markers.closing not in text:
        return markers.opening + text.removeprefix(markers.opening)
    return text


def locate_parts(prompts: PromptBuilder, ids: Sequence[int]) -> AnswerParts:
    """Find where the thinking and the final answer end, by the rules that the labellers follow."""
    to_text = prompts.detokenizer.text
    text = to_text(ids)
    reply = reply_span(with_opening_marker(prompts, text))
    if reply is None:
        return AnswerParts(len(ids), len(ids))

    def tokens_up_to(offset: int) -> int:
        # Tokens are decoded together, since one alone may hold only part of a character.
        head = text[:offset]
        return bisect_left(range(len(ids)), True, key=lambda n: to_text(ids[:n]).startswith(head))

    _, answer_end = final_answer_span(text) or reply
    return AnswerParts(tokens_up_to(thinking_end(text) or 0), tokens_up_to(answer_end))


@dataclass(frozen=True)
class ThinkingBudget:
    """A limit on an answer's thinking, at which the closing marker is written for the model."""

    prompts: PromptBuilder
    n_tokens: int

    def __call__(self, ids: Sequence[int]) -> Sequence[int]:
        """Return the tokens that have to follow these. There are none while the budget lasts."""
        if not self.n_tokens <= len(ids) <= max(self.n_tokens, _TOKENS_TO_OPEN):
            return ()
        text = with_opening_marker(self.prompts, self.prompts.detokenizer.text(ids))
        if (markers := open_markers(text)) is None:
            return ()
        return self.prompts.tokenizer.encode(closing_text(markers), add_special_tokens=False)
