"""Context-aware decoding (Shi et al., 2023): lean away from what is said without the context."""

from dataclasses import dataclass

from torch import Tensor

from probestack.engine.batch import Batch
from probestack.engine.decoders.base import Decoder


@dataclass
class Cad(Decoder):
    strength: float

    @property
    def slots_per_request(self) -> int:
        return 2

    def choose(self, batch: Batch, logits: Tensor) -> Tensor:
        """A row that has no context has no shadow, and so is greedy."""
        shadows = {row.index: slot for slot, row in enumerate(batch.rows) if row.shadow}
        without = logits[[shadows.get(row.index, slot) for slot, row in enumerate(batch.rows)]]
        return self.contrast(logits, without).argmax(-1)

    def contrast(self, logits: Tensor, without: Tensor) -> Tensor:
        return logits + self.strength * (logits - without)


DECODER = Cad
