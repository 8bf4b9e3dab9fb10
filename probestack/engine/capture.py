"""Capture a pass's states with hooks, and keep each decoding row's positions up to date."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod
from types import MappingProxyType
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from probestack.engine.backends.base import Step
from probestack.engine.positions import REDUCTIONS, AnswerParts, PromptStates, TokenStates
from probestack.models.architectures import Architecture
from probestack.models.taps import LayerComponent
from probestack.sites import CONTEXT_ATTENTION, TOKENS


class CaptureChoice(Protocol):
    """Anything that names activations to capture, such as a store's capture recipe."""

    @property
    def components(self) -> tuple[str, ...]: ...

    @property
    def positions(self) -> tuple[str, ...]: ...

    @property
    def layers(self) -> tuple[int, ...]: ...

    @property
    def component_layers(self) -> Mapping[str, tuple[int, ...]]: ...


class _Nothing:
    components = positions = layers = ()
    component_layers: Mapping[str, tuple[int, ...]] = MappingProxyType({})


NOTHING: CaptureChoice = _Nothing()


@dataclass(frozen=True)
class CaptureSpec:
    """The activations to capture in one model.

    A state is one vector that holds every chosen component at each chosen layer that has it.
    """

    architecture: Architecture
    components: tuple[str, ...] = ()
    positions: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()
    component_layers: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The layers of each component that is captured at others than `layers`."""
    endings: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The tokens to append for each position that is read after them, such as `contrast_yes`."""
    locate_parts: Callable[[Sequence[int]], AnswerParts] = lambda ids: AnswerParts(0, len(ids))
    """The function that finds the thinking and the final answer among an answer's tokens."""

    def selecting(self, choice: CaptureChoice) -> "CaptureSpec":
        """Return a copy that captures the chosen components, positions and layers."""
        return replace(
            self,
            components=choice.components,
            positions=choice.positions,
            layers=choice.layers,
            component_layers=choice.component_layers,
        )

    def layers_of(self, component: str) -> tuple[int, ...]:
        """Return the layers that are chosen for a component."""
        return self.component_layers.get(component, self.layers)

    @property
    def last_layer(self) -> int:
        """The deepest layer that a pass has to run for this capture."""
        return max((n for name in self.components for n in self.layers_of(name)), default=0)

    @property
    def reductions(self) -> list[str]:
        """The positions that reduce the states of a prompt and its answer to one vector."""
        return [name for name in self.positions if name != TOKENS and name not in self.endings]

    @cached_property
    def _reads_answer_parts(self) -> bool:
        return any(REDUCTIONS[name].advance is None for name in self.reductions)

    @cached_property
    def late_positions(self) -> tuple[str, ...]:
        """The positions that cannot be captured while an answer grows."""
        if CONTEXT_ATTENTION in self.components:  # Only reading measures it.
            return tuple(name for name in self.positions if name not in self.endings)
        return tuple(name for name in self.reductions if REDUCTIONS[name].advance is None)

    @cached_property
    def while_decoding(self) -> "CaptureSpec":
        """The part of this capture that can follow an answer as it grows."""
        running = tuple(name for name in self.positions if name not in self.late_positions)
        return replace(self, positions=running)

    def parts_of(self, answer_ids: Sequence[int]) -> AnswerParts:
        """Locate an answer's parts, unless no position needs them."""
        return self.locate_parts(answer_ids) if self._reads_answer_parts else AnswerParts(0, 0)

    @property
    def needs_prompt_maximum(self) -> bool:
        return any(REDUCTIONS[name].needs_prompt_maximum for name in self.reductions)

    @cached_property
    def parts(self) -> dict[str, list[tuple[LayerComponent, slice]]]:
        """For each component, its layers with their places in a state."""
        parts, start = dict[str, list[tuple[LayerComponent, slice]]](), 0
        for name in self.components:
            for part in filter(None, (self.architecture.at(name, n) for n in self.layers_of(name))):
                parts.setdefault(name, []).append((part, slice(start, start + prod(part.shape))))
                start += prod(part.shape)
        return parts

    @cached_property
    def width(self) -> int:
        """The length of one state."""
        return sum(prod(part.shape) for layers in self.parts.values() for part, _ in layers)

    @property
    def slot_bytes(self) -> int:
        """The memory that `Capture` needs for each slot."""
        return 4 * self.width * (len(self.reductions) + 3)

    def split(self, states: Tensor) -> dict[str, Tensor]:
        """Split (row, width) states into a (row, layer, *features) tensor for each component."""
        return {name: self._array(name, states) for name in self.parts}

    def _array(self, component: str, states: Tensor) -> Tensor:
        """Return a view of the states or, if layers differ in shape, a copy padded with zeros."""
        layers, shape = self.parts[component], self.architecture.padded_shape(component)
        if all(part.shape == shape for part, _ in layers):
            return states[:, layers[0][1].start : layers[-1][1].stop].unflatten(1, (-1, *shape))
        padded = states.new_zeros(len(states), len(layers), *shape)
        for target, (part, place) in zip(padded.unbind(1), layers, strict=True):
            target[:, *map(slice, part.shape)] = states[:, place].unflatten(1, part.shape)
        return padded

    @contextmanager
    def watching(
        self, model: PreTrainedModel, step: Step, receive: Callable[[slice, Tensor], object]
    ) -> Iterator[None]:
        """Pass each part's place in a state, and its (token, feature) states, to `receive`."""
        with ExitStack() as hooks:
            hooks.callback(step.context_watchers.clear)
            for name, layers in self.parts.items():
                for part, place in layers:
                    if name == CONTEXT_ATTENTION:
                        module = model.get_submodule(part.taps[0].module)
                        step.context_watchers[module] = partial(receive, place)
                    else:
                        part.watch(model, partial(receive, place), hooks)
            yield

    def recording(
        self, model: PreTrainedModel, step: Step, scored: Tensor, prompt_maxima: Tensor
    ) -> AbstractContextManager[None]:
        """Write the states of one pass's scored tokens, and its prompts' maxima if they are needed.

        Both targets are (token or prompt, width).
        """
        maxima = prompt_maxima if self.needs_prompt_maximum else prompt_maxima[:0]
        return self.watching(model, step, partial(_record, step, scored, maxima))


def _record(step: Step, scored: Tensor, maxima: Tensor, place: slice, states: Tensor) -> None:
    scored[:, place].copy_(step.scored(states))
    if len(maxima):
        maxima[:, place].copy_(step.prompt_maxima(states))


class Capture:
    """The running value of every position, for each slot of a batch."""

    def __init__(self, model: PreTrainedModel, spec: CaptureSpec) -> None:
        self.spec, self._model = spec, model
        self.values = torch.empty(0, len(spec.reductions), spec.width, device=model.device)
        self.newest, self._previous, self._prompt_maxima = self.values.new_empty(3, 0, spec.width)

    def _reserve(self, n_slots: int) -> None:
        if n_slots > len(self.values):
            self.values, self.newest, self._previous = (
                _grown(tensor, n_slots + n_slots // 2)
                for tensor in (self.values, self.newest, self._previous)
            )

    @contextmanager
    def recording(self, step: Step) -> Iterator[None]:
        """Record each row's newest state and each new prompt's maximum during one forward pass."""
        self._reserve(n_rows := len(step.scored_tokens))
        self.newest, self._previous = self._previous, self.newest
        self._prompt_maxima = self.values.new_empty(len(step.prompt_tokens), self.spec.width)
        with self.spec.recording(self._model, step, self.newest[:n_rows], self._prompt_maxima):
            yield

    def start(self, slots: slice, prefix_max: Tensor | None) -> None:
        """Initialise the positions of the rows whose prompts were just prefilled."""
        if prefix_max is not None:
            torch.maximum(self._prompt_maxima, prefix_max, out=self._prompt_maxima)
        prompt = PromptStates(self.newest[slots], self._prompt_maxima)
        for index, position in enumerate(self.spec.reductions):
            self.values[slots, index] = REDUCTIONS[position].start(prompt)

    def advance(self, counts: Sequence[int], least_likely: Sequence[bool]) -> None:
        """Update the first slots' positions with the answer token that each was just fed."""
        slots = slice(len(counts))
        token = TokenStates(
            self.newest[slots],
            self._previous[slots],
            self.values.new_tensor(counts)[:, None],
            self.values.new_tensor(least_likely, dtype=torch.bool)[:, None],
        )
        for index, position in enumerate(self.spec.reductions):
            if advance := REDUCTIONS[position].advance:
                advance(self.values[slots, index], token)

    def move(self, source_of: Mapping[int, int]) -> None:
        """Copy into each of these slots the state of its source."""
        if targets := list(source_of):
            self._reserve(max(targets) + 1)
            sources = list(source_of.values())
            self.values[targets], self.newest[targets] = self.values[sources], self.newest[sources]


def _grown(tensor: Tensor, length: int) -> Tensor:
    grown = tensor.new_empty(length, *tensor.shape[1:])
    grown[: len(tensor)] = tensor
    return grown
