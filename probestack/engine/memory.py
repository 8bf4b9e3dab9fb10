"""Decide how much memory a batch may take, and how much less after memory has run out."""

from dataclasses import replace

import torch

from probestack.engine.requests import Budget
from probestack.errors import ModelError, first_line
from probestack.models.checkpoint import is_out_of_memory

_SHORT_ANSWER_TOKENS = 32

_GPU_BUDGET = Budget(prompt_tokens=4096, padded_tokens=16_384, reading_tokens=8192)


def default_budget(device: torch.device, free_host_bytes: int) -> Budget:
    """Return a budget of half the memory that the weights leave free.

    It is rounded down to a power of two, so that small changes in free memory change no batch.
    """
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_host_bytes
    slot_bytes = 2 ** (max(2, free).bit_length() - 2)
    if on_gpu:
        return replace(_GPU_BUDGET, slot_bytes=slot_bytes)
    return Budget(slot_bytes=min(slot_bytes, Budget.slot_bytes))


def for_answers_of(budget: Budget, max_new_tokens: int) -> Budget:
    """Return the budget with larger padded batches, up to four times, if the answers are long."""
    factor = min(4, max(1, max_new_tokens // _SHORT_ANSWER_TOKENS))
    return replace(budget, padded_tokens=factor * budget.padded_tokens)


def smaller_budget(error: Exception, budget: Budget, n_requests: int, n_slots: int = 1) -> Budget:
    """Return the budget to retry with, after a pass over some requests raised an error.

    Each request had `n_slots` rows. Any error but a lack of memory is raised again.
    """
    if not is_out_of_memory(error):
        raise error
    if n_requests <= 1:
        raise ModelError(
            f"Even one row at a time does not fit in memory ({first_line(error)}); "
            "raise gpus_per_worker, use fewer workers, or shorten prompts and answers."
        ) from None
    prompt_tokens = max(1, budget.prompt_tokens // 2)
    return replace(budget, rows=n_requests * n_slots // 2, prompt_tokens=prompt_tokens)
