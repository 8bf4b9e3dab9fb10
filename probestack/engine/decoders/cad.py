"""Implement context-aware decoding (Shi et al., 2023), which amplifies the context's effect."""

from dataclasses import dataclass

from torch import Tensor

from probestack.engine.batch import Batch
from probestack.engine.decoders.base import Decoder


@dataclass
class Cad(Decoder):
    """A decoder that contrasts the logits with the context against those without it."""

    strength: float

    @property
    def slots_per_request(self) -> int:
        return 2

    def choose(self, batch: Batch, logits: Tensor) -> Tensor:
        """Choose by the contrast. A row without a context has no counterpart, and is greedy."""
        paired = {row.index: slot for slot, row in enumerate(batch.rows) if row.unconditional}
        unconditional = logits[[paired.get(row.index, slot) for slot, row in enumerate(batch.rows)]]
        return self.contrast(logits, unconditional).argmax(-1)

    def contrast(self, logits: Tensor, unconditional: Tensor) -> Tensor:
        return logits + self.strength * (logits - unconditional)


DECODER = Cad
