"""Listening to a model's components, and reducing what they say on the device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from probestack.extract.engine.architectures import Architecture
from probestack.extract.engine.attention import Step
from probestack.extract.engine.positions import EVERY_TOKEN, POSITIONS, Prompt, Token


@dataclass(frozen=True)
class Sites:
    """What to capture. A state is one vector: each component's layers, side by side."""

    architecture: Architecture
    components: tuple[str, ...]
    positions: tuple[str, ...]
    layers: tuple[int, ...]

    @property
    def reductions(self) -> list[str]:
        return [position for position in self.positions if position != EVERY_TOKEN]

    @property
    def width(self) -> int:
        return len(self.layers) * sum(map(self._layer_width, self.components))

    @property
    def slot_bytes(self) -> int:
        """What `Capture` holds for each slot."""
        return 4 * self.width * (len(self.reductions) + 3)

    def _layer_width(self, component: str) -> int:
        return prod(self.architecture.feature_shape(component))

    def split(self, states: Tensor) -> dict[str, Tensor]:
        """Views of (row, width) states by component, each (row, layer, *features)."""
        widths = [len(self.layers) * self._layer_width(name) for name in self.components]
        return {
            name: states[:, end - width : end].unflatten(
                1, (len(self.layers), *self.architecture.feature_shape(name))
            )
            for name, width, end in zip(self.components, widths, accumulate(widths), strict=True)
        }


class Capture:
    """The running value of every position, for each slot of a batch."""

    def __init__(self, model: PreTrainedModel, sites: Sites, n_slots: int) -> None:
        self.sites, device = sites, model.device
        self._modules = {
            component: [sites.architecture.module(model, component, n) for n in sites.layers]
            for component in sites.components
        }
        self.values = torch.empty(n_slots, len(sites.reductions), sites.width, device=device)
        self.newest, self._previous, self.prompt_peak = torch.empty(
            3, n_slots, sites.width, device=device
        )

    @contextmanager
    def listening(self, step: Step) -> Iterator[None]:
        """During one forward pass, keep each row's newest state and each new prompt's maximum."""
        self.newest, self._previous = self._previous, self.newest
        newest = self.sites.split(self.newest[: len(step.last_tokens)])
        peaks = self.sites.split(self.prompt_peak[: len(step.prompt_tokens)])
        with ExitStack() as hooks:
            for name, modules in self._modules.items():
                layers = zip(modules, newest[name].unbind(1), peaks[name].unbind(1), strict=True)
                for module, latest, peak in layers:
                    hook = partial(_keep, step, name == "attention", latest, peak)
                    hooks.callback(module.register_forward_hook(hook).remove)
            yield

    def start(self, slots: slice, prefix_peak: Tensor | None) -> None:
        """Begin the rows whose prompts were just read."""
        peak = self.prompt_peak[: slots.stop - slots.start]
        if prefix_peak is not None:
            torch.maximum(peak, prefix_peak, out=peak)
        prompt = Prompt(self.newest[slots], peak)
        for index, position in enumerate(self.sites.reductions):
            self.values[slots, index] = POSITIONS[position].start(prompt)

    def advance(self, counts: Sequence[int], least_likely: Sequence[bool]) -> None:
        """Take in the answer token that each of the first slots was just fed."""
        slots = slice(len(counts))
        token = Token(
            self.newest[slots],
            self._previous[slots],
            self.values.new_tensor(counts)[:, None],
            self.values.new_tensor(least_likely, dtype=torch.bool)[:, None],
        )
        for index, position in enumerate(self.sites.reductions):
            POSITIONS[position].advance(self.values[slots, index], token)

    def move(self, source: int, target: int) -> None:
        self.values[target] = self.values[source]
        self.newest[target] = self.newest[source]


def _keep(
    step: Step,
    reads_input: bool,
    newest: Tensor,
    peak: Tensor,
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    output: Any,
) -> None:
    states = (inputs[0] if reads_input else output).reshape(-1, *newest.shape[1:])
    states = states.to(newest.device)
    if not peak.numel():
        # Without new prompts, every token is its row's newest.
        newest.copy_(states)
        return
    newest.copy_(states.index_select(0, step.last_tokens))
    prompts = states.index_select(0, step.prompt_tokens.flatten())
    peak.copy_(prompts.unflatten(0, step.prompt_tokens.shape).amax(1))
