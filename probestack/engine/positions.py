"""Define each position: how one vector follows from the states of a prompt and its answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class PromptStates:
    """The last and the maximum state of whole prompts, each as (..., feature)."""

    last: Tensor
    maximum: Tensor


@dataclass(frozen=True)
class TokenStates:
    """The states of the answer token that each row was just fed."""

    state: Tensor
    """The token's own state, as (row, feature)."""
    predictor: Tensor
    """The state one position earlier, which predicted this token, as (row, feature)."""
    count: Tensor
    """The number of answer tokens so far, including this one, as (row, 1)."""
    least_likely: Tensor
    """Whether the token is less probable than every answer token before it, as (row, 1)."""


class AnswerParts(NamedTuple):
    """The number of an answer's tokens up to the end of each of its parts."""

    thinking: int
    final_answer: int


@dataclass(frozen=True)
class AnswerStates:
    """The states of one row whose whole answer has been read. The answer is not empty."""

    prompt: PromptStates
    tokens: Tensor
    """The state of each answer token, as (token, feature)."""
    least_likely: int
    """The index of the answer's least probable token."""
    parts: AnswerParts

    def after(self, n_tokens: int) -> Tensor:
        """Return the state after this many answer tokens, which predicts the next one."""
        return self.tokens[n_tokens - 1] if n_tokens else self.prompt.last


@dataclass(frozen=True)
class Reduction:
    """One position, in the two forms that reading and decoding need."""

    whole: Callable[[AnswerStates], Tensor]
    """The function that gives the value for a whole answer."""
    advance: Callable[[Tensor, TokenStates], object] | None = None
    """The function that updates the value, in place, for one more answer token. A position that
    depends on later tokens has none, so a generated answer is read once more for it."""
    start: Callable[[PromptStates], Tensor] = lambda prompt: prompt.last
    """The function that gives the value for an empty answer."""
    needs_prompt_maximum: bool = False


def _least_likely(value: Tensor, token: TokenStates) -> None:
    torch.where(token.least_likely, token.predictor, value, out=value)


def _max(value: Tensor, token: TokenStates) -> None:
    torch.maximum(value, token.state, out=value)


def _answer_max(value: Tensor, token: TokenStates) -> None:
    torch.where(token.count == 1, token.state, value.maximum(token.state), out=value)


def _thinking_mean(answer: AnswerStates) -> Tensor:
    n_tokens = answer.parts.thinking
    return answer.tokens[:n_tokens].mean(0) if n_tokens else answer.prompt.last


REDUCTIONS = {
    "last": Reduction(
        whole=lambda answer: answer.tokens[-1],
        advance=lambda value, token: value.copy_(token.state),
    ),
    "prompt_last": Reduction(
        whole=lambda answer: answer.prompt.last,
        advance=lambda value, token: None,
    ),
    "least_likely": Reduction(
        whole=lambda answer: answer.after(answer.least_likely),
        advance=_least_likely,
    ),
    "max": Reduction(
        whole=lambda answer: answer.tokens.amax(0).maximum(answer.prompt.maximum),
        advance=_max,
        start=lambda prompt: prompt.maximum,
        needs_prompt_maximum=True,
    ),
    "answer_mean": Reduction(
        whole=lambda answer: answer.tokens.mean(0),
        advance=lambda value, token: value.lerp_(token.state, 1 / token.count),
    ),
    "answer_max": Reduction(
        whole=lambda answer: answer.tokens.amax(0),
        advance=_answer_max,
    ),
    "thinking_end": Reduction(whole=lambda answer: answer.after(answer.parts.thinking)),
    "thinking_mean": Reduction(whole=_thinking_mean),
    "final_answer": Reduction(whole=lambda answer: answer.after(answer.parts.final_answer)),
}
