"""Implement greedy decoding, with methods that other decoding strategies override."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from probestack.engine.backends.base import Backend, Step
from probestack.engine.batch import Batch
from probestack.engine.logits import token_statistics
from probestack.engine.requests import StopCriteria


class Strategy:
    """The way that the loop chooses each next token. This base class is greedy."""

    @property
    def slots_per_request(self) -> int:
        """The maximum number of rows that one request can have in a batch."""
        return 1

    def unmet_need(self, backend: Backend) -> str | None:
        """Name what this strategy needs and the back end lacks, if anything."""
        if self.slots_per_request > 1 and not backend.batches:
            return "several rows in one batch"
        return None

    def forward_hooks(self, backend: Backend, step: Step) -> AbstractContextManager[object]:
        """Return a context that hooks one pass of decoding. The shared prefix is read without."""
        return nullcontext()

    def steering_hooks(self, backend: Backend, step: Step) -> AbstractContextManager[object]:
        """Return a context that changes the states of one pass, in decoding and in reading."""
        return nullcontext()

    def choose(self, batch: Batch, logits: Tensor) -> Tensor:
        """Choose each row's next token. The float32 (row, vocabulary) logits must not change."""
        return logits.argmax(-1)

    def advance(self, batch: Batch, logits: Tensor, stop: StopCriteria) -> None:
        """Extend each answer by a token.

        The recorded log-probability and entropy are the model's own, however the token was chosen.
        """
        tokens = self.choose(batch, logits)
        if forced := _forced_tokens(batch, stop):
            tokens[list(forced)] = tokens.new_tensor(list(forced.values()))
        statistics = token_statistics(logits, tokens).tolist()
        for row, (token, logprob, entropy) in zip(batch.rows, statistics, strict=True):
            if not row.unconditional and row.answer.finish_reason is None:
                row.answer.extend(int(token), logprob, entropy, row.stop or stop)


def _forced_tokens(batch: Batch, stop: StopCriteria) -> dict[int, int]:
    """Return the next token of each slot whose row may not choose its own."""
    answers = {slot: row.answer for slot, row in enumerate(batch.rows) if not row.unconditional}
    tokens = {slot: answer.take_forced_token(stop) for slot, answer in answers.items()}
    return {slot: token for slot, token in tokens.items() if token is not None}


GREEDY = Strategy()
