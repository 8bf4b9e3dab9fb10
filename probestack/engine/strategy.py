"""Greedy decoding, and the points at which another strategy can differ from it."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from transformers import PreTrainedModel

from probestack.engine.attention import Step
from probestack.engine.batch import Batch, Row
from probestack.engine.requests import StopCriteria
from probestack.models.architectures import Architecture

# So few rows of logits stay in a processor's cache from one pass over them to the next.
_ROWS_IN_CACHE = 16


class Strategy:
    @property
    def slots_per_request(self) -> int:
        """The most rows of a batch that one request can take up."""
        return 1

    def around_pass(
        self, model: PreTrainedModel, architecture: Architecture, step: Step
    ) -> AbstractContextManager[object]:
        """Hooks for one forward pass. The shared prefix is read without them."""
        return nullcontext()

    def choose(self, batch: Batch, logits: Tensor) -> Tensor:
        """Each row's next token, from float32 (row, vocabulary), which must be left as it is."""
        return logits.argmax(-1)

    def advance(self, batch: Batch, logits: Tensor, stop: StopCriteria) -> None:
        """Extend each answer. What is recorded is of the model's logits, whatever chose."""
        given = torch.tensor([_next_given(row) for row in batch.rows], device=logits.device)
        tokens = torch.where(given >= 0, given, self.choose(batch, logits))
        parts = map(_news, logits.split(_ROWS_IN_CACHE), tokens.split(_ROWS_IN_CACHE))
        news = torch.cat(list(parts)).tolist()  # One transfer a step.
        for row, (token, logprob, entropy) in zip(batch.rows, news, strict=True):
            if row.shadow or row.answer.finish_reason is not None:
                continue
            if row.given_ids is None:
                row.answer.extend(int(token), logprob, entropy, stop)
            elif row.n_fed < len(row.given_ids):
                row.answer.append(int(token), logprob, entropy)
            else:
                row.answer.finish_reason = "given"


GREEDY = Strategy()


def distributions(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities (row, vocabulary), and each row's entropy."""
    # Clamped, since a token that is ruled out would give 0 times infinity.
    logprobs = logits.log_softmax(-1).clamp_(min=-1e30)
    return logprobs, -torch.linalg.vecdot(logits.softmax(-1), logprobs)


def _news(logits: Tensor, tokens: Tensor) -> Tensor:
    """(row, 3): the token, its log-probability and the entropy. Float32 holds ids below 2**24."""
    logprobs, entropies = distributions(logits)
    return torch.stack([tokens.float(), logprobs.gather(1, tokens[:, None])[:, 0], entropies], 1)


def _next_given(row: Row) -> int:
    """The next token of a given answer, or a negative number where the model chooses."""
    if row.given_ids is None or row.n_fed >= len(row.given_ids):
        return -1
    return row.given_ids[row.n_fed]
