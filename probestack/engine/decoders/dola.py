"""Decoding by contrasting layers (Chuang et al., 2024)."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from probestack.engine.attention import Step
from probestack.engine.batch import Batch
from probestack.engine.decoders.base import Decoder
from probestack.models.architectures import Architecture

_PLAUSIBLE = 0.1
"""A token needs this share of the likeliest one's probability."""


@dataclass
class Dola(Decoder):
    early_layers: tuple[int, ...]
    """Each exit follows so many blocks: 0 is the embeddings. With one, this is static DoLa."""
    repetition_penalty: float
    _states: list[Tensor] = field(default_factory=list, init=False)

    @contextmanager
    def around_pass(
        self, model: PreTrainedModel, architecture: Architecture, step: Step
    ) -> Iterator[None]:
        self._states.clear()
        with ExitStack() as hooks:
            for layer in self.early_layers:
                block, hook = architecture.block(model, layer), partial(self._keep, step)
                hooks.callback(block.register_forward_pre_hook(hook).remove)
            yield

    def _keep(self, step: Step, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._states.append(inputs[0][0, step.last_tokens.to(inputs[0].device)])

    def choose(self, batch: Batch, logits: Tensor) -> Tensor:
        final, head = logits.log_softmax(-1), _head_of(batch.model)
        exits = (head(states).to(final).log_softmax(-1) for states in self._states)
        scores = contrast(final, furthest(final, exits))
        penalty = self.repetition_penalty
        penalised = torch.where(scores > 0, scores / penalty, scores * penalty)
        return torch.where(_seen(batch, scores), penalised, scores).argmax(-1)


def _head_of(model: PreTrainedModel) -> Callable[[Tensor], Tensor]:
    """Without the final norm. Some OPT models narrow their states before the head."""
    narrow = getattr(model.get_decoder(), "project_out", None) or nn.Identity()
    head = model.get_output_embeddings()
    return lambda states: head(narrow(states))


def furthest(final: Tensor, exits: Iterable[Tensor]) -> Tensor:
    """For each row, the exit of greatest divergence. All are log-probabilities."""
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
    implausible = final.exp() < _PLAUSIBLE * final.amax(-1, keepdim=True).exp()
    return (final - early).masked_fill_(implausible, -torch.inf)


def _seen(batch: Batch, like: Tensor) -> Tensor:
    """(row, vocabulary): whether a token is in the row's prompt or answer."""
    seen = torch.zeros_like(like, dtype=torch.bool)
    seen[:, list(batch.prefix.ids)] = True
    own = [[*row.own_prompt, *row.answer.ids] for row in batch.rows]
    seen[[slot for slot, ids in enumerate(own) for _ in ids], [i for ids in own for i in ids]] = (
        True
    )
    return seen


DECODER = Dola
