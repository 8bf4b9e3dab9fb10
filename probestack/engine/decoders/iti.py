"""Implement inference-time intervention (Li et al., 2023), which steers some attention heads."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor, nn

from probestack.engine.backends.base import Backend, Step
from probestack.engine.decoders.base import Decoder


@dataclass
class Iti(Decoder):
    """A greedy decoder that shifts the outputs of some heads towards the right answers."""

    strength: float
    shifts: Mapping[int, np.ndarray]
    """Each layer's shift, as (head, feature). It is zero for the heads that are left alone."""
    _scaled: dict[int, Tensor] = field(default_factory=dict, init=False)

    def unmet_need(self, backend: Backend) -> str | None:
        return None if backend.caches else "a cache, in which earlier tokens stay shifted"

    @contextmanager
    def steering_hooks(self, backend: Backend, step: Step) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self.shifts:
                heads = backend.architecture.at("attention", layer)
                assert heads, "A layer without heads has no probes, and so no shift."
                projection = backend.model.get_submodule(heads.taps[0].module)
                hook = partial(self._shift, step, layer, heads.shape)
                hooks.enter_context(projection.register_forward_pre_hook(hook))
            yield

    def _shift(
        self,
        step: Step,
        layer: int,
        shape: tuple[int, ...],
        module: nn.Module,
        inputs: tuple[Tensor, ...],
    ) -> tuple[Tensor, ...]:
        """Shift the prompt's last token and each answer token, but not the rest of the prompt."""
        heads, *others = inputs
        if layer not in self._scaled:
            unpadded = self.shifts[layer][*map(slice, shape)]
            self._scaled[layer] = heads.new_tensor(unpadded).flatten() * self.strength
        tokens, states = step.scored_tokens.to(heads.device), heads.flatten(0, 1).flatten(1)
        shifted = states.index_add(0, tokens, self._scaled[layer].expand(len(tokens), -1))
        return shifted.view(heads.shape), *others


DECODER = Iti
