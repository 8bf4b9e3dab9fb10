"""Implement DoLa, or decoding by contrasting layers (Chuang et al., 2024)."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from probestack.engine.backends.base import Backend, Step
from probestack.engine.batch import Batch
from probestack.engine.decoders.base import Decoder
from probestack.models.taps import Tap

_PLAUSIBILITY_CUTOFF = 0.1
"""The share of the likeliest token's probability that a token needs in order to be chosen."""


@dataclass
class Dola(Decoder):
    """A decoder that contrasts the last layer's distribution against an early exit's."""

    early_layers: tuple[int, ...]
    """The number of blocks before each exit; 0 is the embeddings. One exit gives static DoLa."""
    repetition_penalty: float
    _states: list[Tensor] = field(default_factory=list, init=False)

    def unmet_need(self, backend: Backend) -> str | None:
        hidden_size = backend.model.config.get_text_config().hidden_size
        is_plain = backend.architecture.padded_shape("residual") == (hidden_size,)
        return None if is_plain else "a single residual stream, which the output head can read"

    @contextmanager
    def forward_hooks(self, backend: Backend, step: Step) -> Iterator[None]:
        self._states.clear()
        with ExitStack() as hooks:
            for layer in self.early_layers:
                tap = backend.architecture.block_inputs[layer]
                hooks.enter_context(tap.hook(backend.model, partial(self._record, step, tap)))
            yield

    def _record(self, step: Step, tap: Tap, states: Tensor) -> None:
        self._states.append(step.scored(tap.states(states)))

    def choose(self, batch: Batch, logits: Tensor) -> Tensor:
        final, head = logits.log_softmax(-1), _head_of(batch.model)
        exits = (head(states).to(final).log_softmax(-1) for states in self._states)
        scores = contrast(final, most_divergent(final, exits))
        penalty = self.repetition_penalty
        penalised = torch.where(scores > 0, scores / penalty, scores * penalty)
        return torch.where(_seen(batch, scores), penalised, scores).argmax(-1)


def _head_of(model: PreTrainedModel) -> Callable[[Tensor], Tensor]:
    """Return the model's output head, without the final norm.

    Some OPT models project their states to a smaller size before the head.
    """
    narrow = getattr(model.get_decoder(), "project_out", None) or nn.Identity()
    head = model.get_output_embeddings()
    return lambda states: head(narrow(states))


def most_divergent(final: Tensor, exits: Iterable[Tensor]) -> Tensor:
    """Return, for each row, the exit that diverges most. All tensors are log-probabilities."""
    chosen, greatest = final, torch.full_like(final[:, :1], -torch.inf)
    for early in exits:
        divergence = jensen_shannon(final, early)[:, None]
        chosen = torch.where(divergence > greatest, early, chosen)
        greatest = greatest.maximum(divergence)
    return chosen


def jensen_shannon(first: Tensor, second: Tensor) -> Tensor:
    p, q = first.exp(), second.exp()
    middle = ((p + q) / 2).clamp_(min=torch.finfo(p.dtype).tiny).log_()
    return (torch.linalg.vecdot(p, first - middle) + torch.linalg.vecdot(q, second - middle)) / 2


def contrast(final: Tensor, early: Tensor) -> Tensor:
    """Return the log-ratio of the two distributions, with implausible tokens ruled out."""
    implausible = final.exp() < _PLAUSIBILITY_CUTOFF * final.amax(-1, keepdim=True).exp()
    return (final - early).masked_fill_(implausible, -torch.inf)


def _seen(batch: Batch, like: Tensor) -> Tensor:
    """Mark the tokens that are in each row's prompt or answer, as (row, vocabulary)."""
    seen = torch.zeros_like(like, dtype=torch.bool)
    seen[:, list(batch.prefix.ids)] = True
    own = [[*row.own_prompt, *row.answer.ids] for row in batch.rows]
    seen[[slot for slot, ids in enumerate(own) for _ in ids], [i for ids in own for i in ids]] = (
        True
    )
    return seen


DECODER = Dola
