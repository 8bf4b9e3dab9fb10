"""Implement greedy decoding, with methods that other decoding strategies override."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from probestack.engine.attention import Step
from probestack.engine.batch import Batch, Row
from probestack.engine.requests import StopCriteria
from probestack.models.architectures import Architecture

# This many rows of logits stay in a processor's cache from one pass over them to the next.
_ROWS_IN_CACHE = 16


class Strategy:
    """The way that the loop chooses each next token. This base class is greedy."""

    @property
    def slots_per_request(self) -> int:
        """The maximum number of rows that one request can have in a batch."""
        return 1

    def forward_hooks(
        self, model: PreTrainedModel, architecture: Architecture, step: Step
    ) -> AbstractContextManager[object]:
        """Return a context that hooks one forward pass. The shared prefix is read without it."""
        return nullcontext()

    def choose(self, batch: Batch, logits: Tensor) -> Tensor:
        """Choose each row's next token. The float32 (row, vocabulary) logits must not change."""
        return logits.argmax(-1)

    def advance(self, batch: Batch, logits: Tensor, stop: StopCriteria) -> None:
        """Extend each answer by a token.

        The recorded log-probability and entropy are the model's own, however the token was chosen.
        """
        given = torch.tensor([_next_given(row) for row in batch.rows], device=logits.device)
        tokens = torch.where(given >= 0, given, self.choose(batch, logits))
        parts = map(_token_statistics, logits.split(_ROWS_IN_CACHE), tokens.split(_ROWS_IN_CACHE))
        statistics = torch.cat(list(parts)).tolist()  # This is the step's only copy to the host.
        for row, (token, logprob, entropy) in zip(batch.rows, statistics, strict=True):
            if row.unconditional or row.answer.finish_reason is not None:
                continue
            if row.given_ids is None:
                row.answer.extend(int(token), logprob, entropy, stop)
            elif row.n_fed < len(row.given_ids):
                row.answer.append(int(token), logprob, entropy)
            else:
                row.answer.finish_reason = "given"


GREEDY = Strategy()


def distributions(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities, as (row, vocabulary), and each row's entropy."""
    # Without the clamp, a token that is ruled out would give 0 times infinity.
    logprobs = logits.log_softmax(-1).clamp_(min=-1e30)
    return logprobs, -torch.linalg.vecdot(logits.softmax(-1), logprobs)


def _token_statistics(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return each row's token, its log-probability and the entropy, as (row, 3).

    The result is float32, which holds token ids below 2**24 exactly.
    """
    logprobs, entropies = distributions(logits)
    return torch.stack([tokens.float(), logprobs.gather(1, tokens[:, None])[:, 0], entropies], 1)


def _next_given(row: Row) -> int:
    """Return the next token of a given answer, or a negative number where the model chooses."""
    if row.given_ids is None or row.n_fed >= len(row.given_ids):
        return -1
    return row.given_ids[row.n_fed]
