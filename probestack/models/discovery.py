"""Find a model's blocks, MLPs and attention heads in a trial pass, without a table of families.

The residual stream is whatever comes from a block's input without passing a matrix product. What
is added to it are the block's terms. A term that mixes tokens is attention or a recurrence, and
one that treats each token alone is the MLP.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from probestack.models.attention_calls import (
    OWN_ATTENTION,
    AttentionCall,
    unknown_argument,
    watching_attention,
)
from probestack.models.taps import LayerComponent, Tap
from probestack.models.tracing import N_ROWS, N_TOKENS, Call, Trace, Value, run_untraced

# These change only a term's shape, type or scale, on its way from a module to the stream.
_TRANSPARENT = frozenset({"view", "_unsafe_view", "_to_copy", "clone", "alias", "mul", "div"})

_MLP_NAMES = "post_feedforward_layernorm", "mlp", "feed_forward"


class DiscoveryError(Exception):
    """Something cannot be told from the trial pass. The message is a clause that says why."""


@dataclass(frozen=True)
class Term:
    """A module's output that a block adds to the residual stream."""

    tap: Tap
    value: Value
    reads_only_the_stream: bool
    """Whether it takes nothing else from the tokens, such as an embedding of the layer's own."""


def find_blocks(model: nn.Module, trace: Trace) -> list[Call]:
    """Return the calls of the model's layers: the list of modules that does most of the work."""
    lists = [
        [call for name, _ in module.named_children() for call in trace.calls[f"{path}.{name}"]]
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
    ]
    blocks = max(lists, key=lambda calls: sum(len(call.values) for call in calls), default=[])
    if not blocks:
        raise DiscoveryError("it has no list of layers")
    if len({call.module for call in blocks}) < len(blocks):
        raise DiscoveryError("it runs each layer several times, so a layer has no single state")
    start, stop = blocks[0].values.start, blocks[-1].values.stop
    outside = (*trace.values[:start], *trace.values[stop:])
    if any(_is_attention_output(value) for value in outside):
        raise DiscoveryError("it has more than one stack of layers")
    for block, following in pairwise(blocks):
        between = trace.values[block.values.stop : following.values.start]
        if any(value.is_product for value in between):
            raise DiscoveryError("its layers are not each one module")
    return blocks


class BlockGraph:
    """The operations of one block."""

    def __init__(self, trace: Trace, block: Call) -> None:
        self.block = block
        self._values = trace.values[block.values.start : block.values.stop]
        inside = (
            calls for path, calls in trace.calls.items() if path.startswith(f"{block.module}.")
        )
        # Outer modules come first. One that is called twice has no single output to read.
        self._calls = sorted(
            (calls[0] for calls in inside if len(calls) == 1),
            key=lambda call: (call.module.count("."), call.values.start),
        )
        self._stream = {block.input}
        for value in self._values:
            if not value.is_product and not self._stream.isdisjoint(value.inputs):
                self._stream.add(value)

    @property
    def has_convolution(self) -> bool:
        return any(value.operation == "convolution" for value in self._values)

    @property
    def n_attention_outputs(self) -> int:
        return sum(map(_is_attention_output, self._values))

    def residual(self) -> LayerComponent:
        output = self.block.output
        if output is None or (axes := token_axes(output)) is None:
            raise DiscoveryError("its layers do not return one state for each token")
        return LayerComponent((Tap(self.block.module, axes),), (_width(output),))

    def heads(self) -> LayerComponent | None:
        """Return the input of the attention's output projection, or None without attention."""
        outputs = [value for value in self._values if _is_attention_output(value)]
        found = {self._projection_of(output) for output in outputs}
        if len(found) > 1:
            raise DiscoveryError("a layer attends more than once")
        return next(iter(found), None)

    def _projection_of(self, heads: Value) -> LayerComponent:
        head_size = heads.shape[-1]
        for call in sorted(self._calls, key=lambda call: call.values.start):
            if call.input is None or call.values.start <= heads.number:
                continue
            made = (value for value in self._values if value.number in call.values)
            if any(value.is_product for value in made) and heads in _since_products(call.input):
                n_heads, rest = divmod(_width(call.input), head_size)
                if token_axes(call.input) == (0, 1) and not rest:
                    tap = Tap(call.module, (0, 1), reads_input=True)
                    return LayerComponent((tap,), (n_heads, head_size))
        raise DiscoveryError("no output projection takes the attention heads side by side")

    def terms(self) -> list[Term]:
        """Return what the block adds to the residual stream, in the order of their making."""
        output = self.block.output
        if output is None or output not in self._stream:
            raise DiscoveryError("its layers do not add to a residual stream")
        sources = output.ancestors(lambda value: value in self._stream and self._is_inside(value))
        terms: list[Term] = []
        for value in {output, *sources}:
            if value not in self._stream or not self._is_inside(value):
                continue
            for added in filter(self._is_inside, set(value.inputs).difference(self._stream)):
                if value.operation != "add":
                    raise DiscoveryError("its layers gate the residual stream and do not add to it")
                terms += self._terms_of(added)
        return sorted(terms, key=lambda term: term.value.number)

    def _is_inside(self, value: Value) -> bool:
        return value.number in self.block.values

    def _terms_of(self, value: Value) -> Iterator[Term]:
        """Follow an addend back to the module or modules whose output it is."""
        call = next((call for call in self._calls if call.output is value), None)
        if call and (axes := token_axes(value)):
            sources = value.ancestors(lambda v: v not in self._stream and self._is_inside(v))
            only_stream = all(each in self._stream or self._is_inside(each) for each in sources)
            yield Term(Tap(call.module, axes), value, only_stream)
        elif value.operation == "add" or (
            value.operation in _TRANSPARENT and len(value.inputs) == 1
        ):
            for part in value.inputs:
                yield from self._terms_of(part)
        else:
            raise DiscoveryError("what a layer adds to the residual stream is no module's output")

    def mlp(self, mixing: Container[Tap]) -> LayerComponent | None:
        """Return the sum of the terms that treat each token alone, or None if there is none.

        Some models have several residual streams, or mix tokens again after the MLP. No term is
        then the MLP's, and the output of the block's module with its usual name is taken.
        """
        try:
            found = self._sum_of([term for term in self.terms() if term.tap not in mixing])
        except DiscoveryError:
            if self.n_attention_outputs > 1 or not self._module_named_mlp():
                raise
            found = None
        return found or self._module_named_mlp()

    def _module_named_mlp(self) -> LayerComponent | None:
        outputs = {call.module: call.output for call in self._calls}
        for path in (f"{self.block.module}.{name}" for name in _MLP_NAMES):
            if (output := outputs.get(path)) and (axes := token_axes(output)):
                return LayerComponent((Tap(path, axes),), (_width(output),))
        return None

    def _sum_of(self, terms: Sequence[Term]) -> LayerComponent | None:
        terms = [term for term in terms if term.reads_only_the_stream] or terms
        if not terms:
            return None
        for earlier, later in pairwise(terms):
            if earlier.value in later.value.ancestors(self._is_inside):
                raise DiscoveryError("a layer has several MLPs, one after the other")
        return LayerComponent(tuple(term.tap for term in terms), (_width(terms[0].value),))


def mixing_taps(hollow: nn.Module, blocks: Sequence[Call], terms: Sequence[Term]) -> set[Tap]:
    """Return the taps of the terms that mix tokens.

    Each block gets NaN in one token. A term mixes tokens if it then has NaN in another.
    """
    mixing = set()

    def inspect(tap: Tap, tensor: Tensor) -> None:
        if tap.states(tensor)[1:].isnan().any():
            mixing.add(tap)
        tensor.zero_()  # The block's later terms must again see NaN in that one token only.

    with ExitStack() as hooks:
        for block in blocks:
            if block.input and (axes := token_axes(block.input)):
                module, poison = hollow.get_submodule(block.module), partial(_poison, axes)
                hooks.enter_context(module.register_forward_pre_hook(poison, with_kwargs=True))
        for term in terms:
            hooks.enter_context(term.tap.hook(hollow, partial(inspect, term.tap)))
        run_untraced(hollow)
    return mixing


def attention_modules(
    hollow: PreTrainedModel, blocks: Sequence[Call]
) -> tuple[LayerComponent | None, ...]:
    """Return `context_attention` at each layer. Its tap names the module that attends there."""
    calls: list[AttentionCall] = []
    try:
        with watching_attention(hollow, calls.append):
            run_untraced(hollow)
    # A model outside transformers' attention interface may fail in any way under another name.
    except Exception:
        raise DiscoveryError(OWN_ATTENTION) from None
    paths = {module: path for path, module in hollow.named_modules()}
    found = {}
    for call in calls:
        if unknown := unknown_argument(call.arguments):
            raise DiscoveryError(unknown)
        path = paths[call.module]
        block = next((b.module for b in blocks if f"{path}.".startswith(f"{b.module}.")), None)
        if block is None or block in found:
            raise DiscoveryError("its layers do not each attend once, with a module of their own")
        if not _has_a_key_for_each_token(call):
            raise DiscoveryError(OWN_ATTENTION)
        found[block] = LayerComponent((Tap(path, (0, 1)),), (call.queries.shape[1], 2))
    if not found:
        raise DiscoveryError(OWN_ATTENTION)
    return tuple(found.get(block.module) for block in blocks)


def _has_a_key_for_each_token(call: AttentionCall) -> bool:
    shapes = {tuple(each.shape[::2]) for each in (call.queries, call.keys)}
    fits = call.mask is None or call.mask.shape[2:] == (N_TOKENS, N_TOKENS)
    return fits and shapes == {(N_ROWS, N_TOKENS)}


def _poison(axes: tuple[int, int], module: nn.Module, args: Any, kwargs: Any) -> None:
    states = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    first, last = axes
    states.zero_()[(slice(None),) * first + (0,) * (last - first + 1)] = torch.nan


def token_axes(value: Value) -> tuple[int, int] | None:
    """Return the first and last axis that run over the trial's rows and tokens, if any do."""
    for axis in range(len(value.shape) - 1):
        if value.shape[axis : axis + 2] == (N_ROWS, N_TOKENS):
            return axis, axis + 1
        if value.shape[axis] == N_ROWS * N_TOKENS:
            return axis, axis
    return None


def _width(value: Value) -> int:
    return prod(value.shape) // (N_ROWS * N_TOKENS)


def _since_products(value: Value) -> set[Value]:
    """Return the value and what it is made from, as far back as the nearest products."""
    if value.is_product:
        return {value}
    return {value, *value.ancestors(lambda source: not source.is_product)}


def _is_attention_output(value: Value) -> bool:
    """Say whether a value is a product of values with the softmax of a product of two states."""
    if not _multiplies_states(value):
        return False
    weights = value.inputs[-2]
    recent = weights.ancestors(lambda source: not (source.is_product or _is_softmax(source)))
    softmaxes = filter(_is_softmax, {weights, *recent})
    return any(any(map(_multiplies_states, _since_products(each))) for each in softmaxes)


def _multiplies_states(value: Value) -> bool:
    return value.operation in ("bmm", "baddbmm") and len(value.inputs) >= 2


def _is_softmax(value: Value) -> bool:
    return value.operation in ("_softmax", "_safe_softmax")
