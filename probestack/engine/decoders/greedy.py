"""Sample so that the result depends on a row's seed, and not on its neighbours or its device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from probestack.engine.batch import Batch
from probestack.engine.decoders.base import Decoder

BLOCK = 256


@dataclass
class Sampling(Decoder):
    """A decoder that samples the rows that have a seed, and decodes the others greedily."""

    temperature: float
    top_k: int | None
    top_p: float

    def choose(self, batch: Batch, logits: Tensor) -> Tensor:
        tokens = logits.argmax(-1)
        keys = {
            slot: (row.seed, row.n_fed)
            for slot, row in enumerate(batch.rows)
            if row.seed is not None
        }
        if slots := list(keys):
            tokens[slots] = draw(self.filter_logits(logits[slots]), list(keys.values()))
        return tokens

    def filter_logits(self, logits: Tensor) -> Tensor:
        """Apply the temperature, then top-k, and then top-p to the tokens that remain."""
        logits = logits / self.temperature
        if self.top_k is None and self.top_p == 1:
            return logits
        best = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1])).values
        cutoff = best[:, -1:]
        if self.top_p < 1:
            n_short = (best.softmax(-1).cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True)
            cutoff = best.gather(1, n_short)
        return logits.masked_fill_(logits < cutoff, -torch.inf)


def draw(logits: Tensor, keys: list[tuple[int, int]]) -> Tensor:
    """Sample by the Gumbel-max trick: first a block of the vocabulary, then a token within it.

    Inverting the cumulative sum would let another batch's rounding shift every rare token. Drawing
    noise for all tokens at once would cost a good part of a small model's pass.
    """
    blocks = pad(logits, (0, -logits.shape[1] % BLOCK), value=-torch.inf).unflatten(1, (-1, BLOCK))
    n_blocks = blocks.shape[1]
    noise = np.stack([np.random.default_rng(key).gumbel(size=n_blocks + BLOCK) for key in keys])
    of_blocks, of_tokens = torch.from_numpy(noise).to(logits).split([n_blocks, BLOCK], dim=1)
    block = (blocks.logsumexp(-1) + of_blocks).argmax(-1)
    within = blocks[torch.arange(len(blocks), device=blocks.device), block]
    return block * BLOCK + (within + of_tokens).argmax(-1)


DECODER = Sampling
