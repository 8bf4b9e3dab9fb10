"""Watch one forward pass, to learn whether the packed back end computes this model's attention.

A short comparison of results cannot see a window of 4,096 tokens. So each layer's window is read
from the rule that makes its mask, and anything that packed attention does not know rules it out.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from probestack.models.architectures import Architecture
from probestack.models.attention_calls import (
    OWN_ATTENTION,
    attention_named,
    configs_of,
    unknown_argument,
)
from probestack.models.checkpoint import is_out_of_memory

_NAME = "probestack_inspection"

# Two positions far beyond any window, at which a window has one size but a chunk has two.
_FAR_POSITIONS = 2**20 + 1, 2**20 + 2


class UnsupportedError(Exception):
    """A back end cannot run this model. The message is a clause that says why."""


@dataclass(frozen=True)
class AttentionLayer:
    """The attention of one module."""

    number: int
    window: int | None
    """The number of latest tokens that a query sees, or None if it sees them all."""
    n_kv_heads: int
    width: int
    """The size of one head's key and value together."""
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class _MaskRule:
    """What the model gets in place of a mask. A model that computes with it fails."""

    allows: Callable[..., Tensor]

    def __getitem__(self, index: tuple[slice, ...]) -> "_MaskRule":
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise UnsupportedError(OWN_ATTENTION)
        return self


class _RepeatingLastToken(TorchFunctionMode):
    """Let a rule look up far tokens in its tables, as more text like the trial's last token.

    A multimodal model's rule has a table that says which tokens belong to an image.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            axes = zip(indices, table.shape, strict=True)
            return table.cpu()[*(index.clamp(max=size - 1) for index, size in axes)]
        return func(*args, **(kwargs or {}))


_layers: ContextVar[dict[nn.Module, AttentionLayer]] = ContextVar("layers")


@torch.inference_mode()
def inspect_attention(
    model: PreTrainedModel, architecture: Architecture
) -> dict[nn.Module, AttentionLayer]:
    """Describe each attention module of a model, or say why it cannot be packed."""
    if reason := architecture.reason_against_packing:
        raise UnsupportedError(reason)
    AttentionInterface.register(_NAME, _note_attention)
    AttentionMaskInterface.register(_NAME, lambda *, mask_function, **_: _MaskRule(mask_function))
    layers: dict[nn.Module, AttentionLayer] = {}
    token, ids = _layers.set(layers), torch.arange(5, device=model.device)[None]
    try:
        with attention_named(_NAME, configs_of(model)):
            model(input_ids=ids + 10, position_ids=ids, use_cache=False)
    except (TypeError, AttributeError, RuntimeError, ValueError, LookupError) as error:
        if is_out_of_memory(error):
            raise
        raise UnsupportedError(OWN_ATTENTION) from None
    finally:
        _layers.reset(token)
    if not layers:
        raise UnsupportedError(OWN_ATTENTION)
    return layers


def _note_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **others: Any
) -> tuple[Tensor, None]:
    layers = _layers.get()
    if unknown := unknown_argument(others):
        raise UnsupportedError(unknown)
    if module in layers:
        raise UnsupportedError("it calls one attention module several times")
    if not isinstance(attention_mask, _MaskRule):
        raise UnsupportedError(OWN_ATTENTION)
    width = key.shape[-1] + value.shape[-1]
    layers[module] = AttentionLayer(
        len(layers), _window(attention_mask), key.shape[1], width, value.dtype, key.device
    )
    _, n_heads, n_tokens, _ = query.shape
    return value.new_zeros(1, n_tokens, n_heads, value.shape[-1]), None


@lru_cache(maxsize=4)
def _window(rule: _MaskRule) -> int | None:
    """Return the number of tokens that the rule lets a query see, or None if it has no limit."""
    sizes, zero = set(), torch.tensor(0)
    for position in _FAR_POSITIONS:
        with _RepeatingLastToken():
            seen = rule.allows(zero, zero, torch.tensor(position), torch.arange(position + 2))
        n_seen = int(seen.sum())
        if not seen.ndim or seen[-1] or not seen[-1 - n_seen : -1].all():
            raise UnsupportedError("its attention mask is neither causal nor a sliding window")
        sizes.add(n_seen if n_seen <= position else None)
    if len(sizes) > 1:
        raise UnsupportedError("it attends within chunks")
    return sizes.pop()
