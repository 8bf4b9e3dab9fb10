"""Positions: running reductions of a row's states, so that no row's history is kept."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Prompt:
    """States of whole prompts, each (row, feature)."""

    last: Tensor
    peak: Tensor


@dataclass(frozen=True)
class Token:
    """The answer token that each row was just fed."""

    state: Tensor
    """(row, feature)"""
    predictor: Tensor
    """(row, feature): the state one position earlier, which predicted this token."""
    count: Tensor
    """(row, 1): answer tokens so far, this one included."""
    least_likely: Tensor
    """(row, 1): whether it is less probable than every answer token before it."""


@dataclass(frozen=True)
class Position:
    advance: Callable[[Tensor, Token], object]
    """Updates the value, in place, for one more answer token."""
    start: Callable[[Prompt], Tensor] = lambda prompt: prompt.last
    """The value for an empty answer."""


def _least_likely(value: Tensor, token: Token) -> None:
    torch.where(token.least_likely, token.predictor, value, out=value)


def _max(value: Tensor, token: Token) -> None:
    torch.maximum(value, token.state, out=value)


def _answer_max(value: Tensor, token: Token) -> None:
    torch.where(token.count == 1, token.state, value.maximum(token.state), out=value)


POSITIONS = {
    "last": Position(lambda value, token: value.copy_(token.state)),
    "prompt_last": Position(lambda value, token: None),
    "least_likely": Position(_least_likely),
    "max": Position(_max, start=lambda prompt: prompt.peak),
    "answer_mean": Position(lambda value, token: value.lerp_(token.state, 1 / token.count)),
    "answer_max": Position(_answer_max),
}

EVERY_TOKEN = "tokens"
"""The one position that is not a reduction: it keeps the state of each answer token."""
