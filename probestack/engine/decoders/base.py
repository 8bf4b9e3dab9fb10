"""Define what a decoder is, and build one by its name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from probestack.engine.batch import Batch
from probestack.engine.capture import NOTHING, CaptureChoice
from probestack.engine.loop import Engine, Generation, OnRowsDone
from probestack.engine.requests import Request, StopCriteria
from probestack.engine.strategy import Strategy
from probestack.sites import Activations, ArrayName


@dataclass
class Decoder(Strategy):
    """A way to find answers. Without overrides it is greedy.

    A subclass is a dataclass whose fields are the declared settings that it reads. Most override
    only `Strategy.choose`. One that picks among whole answers overrides `generate`.
    """

    @property
    def own_capture(self) -> CaptureChoice:
        """The activations that it captures for its own use."""
        return NOTHING

    def generate(
        self, engine: Engine, requests: Sequence[Request], on_rows_done: OnRowsDone
    ) -> Generation:
        """Return an answer to each request, with the activations of those that are captured."""
        return engine.generate(requests, self, on_rows_done)


def build_decoder(name: str, values: Mapping[str, Any]) -> Decoder:
    """Build the `DECODER` of the module of this name, from those values that are its fields."""
    decoder_class = import_module(f".{name.replace('-', '_')}", __package__).DECODER
    wanted = (field.name for field in fields(decoder_class))
    return decoder_class(**{key: values[key] for key in wanted if key in values})


@dataclass
class SkipEarly(Decoder):
    """Decode greedily, but leave a prompt unanswered if its own states already look bad."""

    should_skip: Callable[[Activations], np.ndarray]
    """A function that says for each prompt, from its `prompt_last` states, whether to skip it."""

    def advance(self, batch: Batch, logits: Tensor, stop: StopCriteria) -> None:
        if slots := [slot for slot, row in enumerate(batch.rows) if row.n_fed == 0]:
            states = batch.capture.spec.split(batch.capture.newest[slots].cpu())
            arrays = {ArrayName(name, "prompt_last"): part.numpy() for name, part in states.items()}
            for slot in compress(slots, self.should_skip(arrays)):
                batch.rows[slot].answer.finish_reason = "skipped"
        super().advance(batch, logits, stop)
