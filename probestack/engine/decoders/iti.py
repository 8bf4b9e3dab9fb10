"""Implement inference-time intervention (Li et al., 2023), which steers some attention heads."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel

from probestack.engine.attention import Step
from probestack.engine.decoders.base import Decoder
from probestack.models.architectures import Architecture


@dataclass
class Iti(Decoder):
    """A greedy decoder that shifts the outputs of some heads towards the right answers."""

    strength: float
    shifts: Mapping[int, np.ndarray]
    """Each layer's shift, as (head, feature). It is zero for the heads that are left alone."""
    _scaled: dict[int, Tensor] = field(default_factory=dict, init=False)

    @contextmanager
    def forward_hooks(
        self, model: PreTrainedModel, architecture: Architecture, step: Step
    ) -> Iterator[None]:
        if not self._scaled:
            like = next(model.parameters())
            self._scaled = {n: like.new_tensor(s) * self.strength for n, s in self.shifts.items()}
        with ExitStack() as hooks:
            for layer, shift in self._scaled.items():
                projection = architecture.module(model, "attention", layer)
                hook = partial(_shift_newest, step.last_tokens, shift.flatten())
                hooks.callback(projection.register_forward_pre_hook(hook).remove)
            yield


def _shift_newest(
    newest: Tensor, shift: Tensor, module: nn.Module, inputs: tuple[Tensor, ...]
) -> Tensor:
    """Shift the prompt's last token and each generated one, but not the rest of the prompt."""
    (heads,) = inputs
    shifts = shift.to(heads).expand(*heads.shape[:-2], len(newest), -1)
    return heads.index_add(-2, newest.to(heads.device), shifts)


DECODER = Iti
