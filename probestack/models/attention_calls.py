"""Step between a model and its attention function, through transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

OWN_ATTENTION = "it computes its attention, or its attention mask, in a way of its own"

_USED_ARGUMENTS = "scaling", "softcap", "s_aux"
# The window and causality are taken from the mask, and the others do not concern attention.
_IGNORED_ARGUMENTS = "sliding_window", "is_causal", "dropout", "position_ids", "logits_to_keep"


@dataclass(frozen=True)
class AttentionCall:
    """What one module hands to its attention function."""

    module: nn.Module
    queries: Tensor
    """The queries, as (row, head, token, feature)."""
    keys: Tensor
    """The keys, as (row, kv_head, token, feature)."""
    mask: Tensor | None
    """The keys that are seen, or their bias, as (row, head, query, key). The first two axes may be
    broadcast. Without a mask, a query sees all keys up to its own."""
    arguments: Mapping[str, Any]


_watcher: ContextVar[Callable[[AttentionCall], object]] = ContextVar("attention_watcher")


def unknown_argument(arguments: Mapping[str, Any]) -> str | None:
    """Return a clause that names an argument which may change attention in an unknown way."""
    given = {name for name, each in arguments.items() if each is not None and each is not False}
    unknown = given - {*_USED_ARGUMENTS, *_IGNORED_ARGUMENTS}
    return f"its attention takes the unknown argument '{min(unknown)}'" if unknown else None


def configs_of(model: nn.Module) -> list[PreTrainedConfig]:
    """Return the configurations from which the model's modules learn which attention to call."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(each): each for each in found if isinstance(each, PreTrainedConfig)}.values())


@contextmanager
def attention_named(name: str, configs: Sequence[PreTrainedConfig]) -> Iterator[None]:
    """Have the model call a registered attention function in place of its own, for a while."""
    own = [config._attn_implementation_internal for config in configs]
    for config in configs:
        config._attn_implementation_internal = name
    try:
        yield
    finally:
        for config, implementation in zip(configs, own, strict=True):
            config._attn_implementation_internal = implementation


@contextmanager
def watching_attention(
    model: PreTrainedModel, watcher: Callable[[AttentionCall], object]
) -> Iterator[None]:
    """Show each attention call to `watcher`, and then let the model attend as it usually does."""
    is_eager = model.config.get_text_config()._attn_implementation == "eager"
    # Other kernels, such as FlashAttention, take no mask that shows their window.
    usual = "sdpa" if model._supports_sdpa and not is_eager else "eager"
    name = f"probestack_watched_{usual}"
    AttentionInterface.register(name, partial(_watch_and_attend, usual))
    AttentionMaskInterface.register(name, AttentionMaskInterface()[usual])
    token = _watcher.set(watcher)
    try:
        with attention_named(name, configs_of(model)):
            yield
    finally:
        _watcher.reset(token)


def _watch_and_attend(
    usual: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **arguments: Any,
) -> Any:
    _watcher.get()(AttentionCall(module, query, key, attention_mask, arguments))
    # Eager attention is not registered, because each family of models has its own.
    attend = AttentionInterface().get(usual) or (
        import_module(type(module).__module__).eager_attention_forward
    )
    return attend(module, query, key, value, attention_mask, **arguments)
