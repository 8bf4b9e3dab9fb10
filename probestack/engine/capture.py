"""Capture activations as running reductions of each row's states, so that no history is kept."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from probestack.engine.attention import Step
from probestack.models.architectures import Architecture
from probestack.sites import TOKENS


@dataclass(frozen=True)
class PromptStates:
    """The last and the maximum state of whole prompts, each as (row, feature)."""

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


@dataclass(frozen=True)
class Reduction:
    """The rule that keeps one position's value up to date as an answer grows."""

    advance: Callable[[Tensor, TokenStates], object]
    """The function that updates the value, in place, for one more answer token."""
    start: Callable[[PromptStates], Tensor] = lambda prompt: prompt.last
    """The function that gives the value for an empty answer."""


def _least_likely(value: Tensor, token: TokenStates) -> None:
    torch.where(token.least_likely, token.predictor, value, out=value)


def _max(value: Tensor, token: TokenStates) -> None:
    torch.maximum(value, token.state, out=value)


def _answer_max(value: Tensor, token: TokenStates) -> None:
    torch.where(token.count == 1, token.state, value.maximum(token.state), out=value)


REDUCTIONS = {
    "last": Reduction(lambda value, token: value.copy_(token.state)),
    "prompt_last": Reduction(lambda value, token: None),
    "least_likely": Reduction(_least_likely),
    "max": Reduction(_max, start=lambda prompt: prompt.maximum),
    "answer_mean": Reduction(lambda value, token: value.lerp_(token.state, 1 / token.count)),
    "answer_max": Reduction(_answer_max),
}


class CaptureChoice(Protocol):
    """Anything that names activations to capture, such as a store's capture recipe."""

    @property
    def components(self) -> tuple[str, ...]: ...

    @property
    def positions(self) -> tuple[str, ...]: ...

    @property
    def layers(self) -> tuple[int, ...]: ...


class _Nothing:
    components = positions = layers = ()


NOTHING: CaptureChoice = _Nothing()


@dataclass(frozen=True)
class CaptureSpec:
    """The activations to capture in one model.

    A state is one vector that holds every chosen component at every chosen layer.
    """

    architecture: Architecture
    components: tuple[str, ...] = ()
    positions: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()
    endings: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The tokens to append for each position that is read after them, such as `contrast_yes`."""

    def selecting(self, choice: CaptureChoice) -> "CaptureSpec":
        """Return a copy that captures the chosen components, positions and layers."""
        return replace(
            self, components=choice.components, positions=choice.positions, layers=choice.layers
        )

    @property
    def reductions(self) -> list[str]:
        """The positions that are running values, updated as the answer grows."""
        return [name for name in self.positions if name != TOKENS and name not in self.endings]

    @property
    def width(self) -> int:
        """The length of one state."""
        return len(self.layers) * sum(map(self._layer_width, self.components))

    @property
    def slot_bytes(self) -> int:
        """The memory that `Capture` needs for each slot."""
        return 4 * self.width * (len(self.reductions) + 3)

    def _layer_width(self, component: str) -> int:
        return prod(self.architecture.feature_shape(component))

    def split(self, states: Tensor) -> dict[str, Tensor]:
        """Split (row, width) states into a (row, layer, *features) view for each component."""
        widths = [len(self.layers) * self._layer_width(name) for name in self.components]
        return {
            name: states[:, end - width : end].unflatten(
                1, (len(self.layers), *self.architecture.feature_shape(name))
            )
            for name, width, end in zip(self.components, widths, accumulate(widths), strict=True)
        }


class Capture:
    """The running value of every position, for each slot of a batch."""

    def __init__(self, model: PreTrainedModel, spec: CaptureSpec, n_slots: int) -> None:
        self.spec, device = spec, model.device
        self._modules = {
            component: [spec.architecture.module(model, component, n) for n in spec.layers]
            for component in spec.components
        }
        self.values = torch.empty(n_slots, len(spec.reductions), spec.width, device=device)
        self.newest, self._previous, self.prompt_max = torch.empty(
            3, n_slots, spec.width, device=device
        )

    @contextmanager
    def recording(self, step: Step) -> Iterator[None]:
        """Record each row's newest state and each new prompt's maximum during one forward pass."""
        self.newest, self._previous = self._previous, self.newest
        newest = self.spec.split(self.newest[: len(step.last_tokens)])
        maxima = self.spec.split(self.prompt_max[: len(step.prompt_tokens)])
        with ExitStack() as hooks:
            for name, modules in self._modules.items():
                layers = zip(modules, newest[name].unbind(1), maxima[name].unbind(1), strict=True)
                for module, latest, maximum in layers:
                    hook = partial(_record, step, name == "attention", latest, maximum)
                    hooks.callback(module.register_forward_hook(hook).remove)
            yield

    def start(self, slots: slice, prefix_max: Tensor | None) -> None:
        """Initialise the positions of the rows whose prompts were just prefilled."""
        maximum = self.prompt_max[: slots.stop - slots.start]
        if prefix_max is not None:
            torch.maximum(maximum, prefix_max, out=maximum)
        prompt = PromptStates(self.newest[slots], maximum)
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
            REDUCTIONS[position].advance(self.values[slots, index], token)

    def move(self, source: int, target: int) -> None:
        self.values[target] = self.values[source]
        self.newest[target] = self.newest[source]


def _record(
    step: Step,
    reads_input: bool,
    newest: Tensor,
    maximum: Tensor,
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    output: Any,
) -> None:
    states = (inputs[0] if reads_input else output).reshape(-1, *newest.shape[1:])
    states = states.to(newest.device)
    if not maximum.numel():
        # In a step without prefill, every token is its row's newest.
        newest.copy_(states)
        return
    newest.copy_(states.index_select(0, step.last_tokens))
    prompts = states.index_select(0, step.prompt_tokens.flatten())
    maximum.copy_(prompts.unflatten(0, step.prompt_tokens.shape).amax(1))
