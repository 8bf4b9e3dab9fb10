"""Run a forward pass, and make logits only for the tokens that need them, a chunk at a time."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from probestack.engine.backends.base import Step

# This many rows of logits stay in a processor's cache from one pass over them to the next.
_ROWS_IN_CACHE = 16


class _FarEnoughError(Exception):
    """A pass has run every layer that is needed."""


def run_step(model: PreTrainedModel, step: Step, chunk_size: int) -> Iterator[Tensor]:
    """Run the pass now, and return the scored tokens' float32 logits in (token, vocabulary) chunks.

    A hook picks those tokens at the output head, so whatever the model does to its logits
    afterwards, such as capping them, still happens. Later chunks are made when they are asked for.
    """
    head = model.get_output_embeddings() or nn.Identity()
    chunks, head_outputs = list[Tensor](), list[Tensor]()

    def pick_first_chunk(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        chunks.extend(step.scored(args[0].flatten(0, -2)).split(chunk_size))
        return chunks[0][None]

    with (
        head.register_forward_pre_hook(pick_first_chunk),
        head.register_forward_hook(lambda module, args, output: head_outputs.append(output)),
    ):
        logits = step.run(model).logits
    made: Any
    if not chunks:  # The model computes with the head's weights, and never calls it.
        made = step.scored(logits.flatten(0, 1)).split(chunk_size)
    elif logits is head_outputs[0]:
        made = chain(logits, map(head, chunks[1:]))
    else:
        made = chain(logits, (_logits_after_head(model, head, chunk) for chunk in chunks[1:]))
    return (chunk.to(model.device).float() for chunk in made)


def run_up_to(model: PreTrainedModel, step: Step, block: str) -> None:
    """Run the pass only until the block at this path has ended, and its other hooks have run."""

    def stop(*_: object) -> None:
        raise _FarEnoughError

    with model.get_submodule(block).register_forward_hook(stop), suppress(_FarEnoughError):
        step.run(model)


def _logits_after_head(model: PreTrainedModel, head: nn.Module, states: Tensor) -> Tensor:
    """Get the model's own logits for some states, by handing them to a pass over one token."""
    with head.register_forward_pre_hook(lambda module, args: states[None]):
        ids = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        return model(input_ids=ids, use_cache=False).logits[0]


def distributions(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities, as (row, vocabulary), and each row's entropy."""
    # Without the clamp, a token that is ruled out would give 0 times infinity.
    logprobs = logits.log_softmax(-1).clamp_(min=-1e30)
    return logprobs, -torch.linalg.vecdot(logits.softmax(-1), logprobs)


def token_statistics(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return each row's token, its log-probability and the entropy, as (row, 3).

    The result is float32, which holds token ids below 2**24 exactly.
    """
    n_rows, parts = _ROWS_IN_CACHE if logits.is_cpu else len(logits), []
    for some_logits, chosen in zip(logits.split(n_rows), tokens.split(n_rows), strict=True):
        logprobs, entropies = distributions(some_logits)
        logprob = logprobs.gather(1, chosen[:, None])[:, 0]
        parts.append(torch.stack([chosen.float(), logprob, entropies], 1))
    return torch.cat(parts)
