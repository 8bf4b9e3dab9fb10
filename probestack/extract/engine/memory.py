"""How much a device can hold, and what to do when it could not."""

from dataclasses import replace

import torch

from probestack.extract.engine.budget import Budget

_GPU_PROMPT_TOKENS = 4096


def default_budget(device: torch.device, free_host_bytes: int) -> Budget:
    """Half of what is free beside the weights.

    It is rounded down to a power of two, so that a shard is batched alike on every try.
    """
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else free_host_bytes
    slot_bytes = 2 ** (max(2, free).bit_length() - 2)
    if on_gpu:
        return Budget(prompt_tokens=_GPU_PROMPT_TOKENS, slot_bytes=slot_bytes)
    return Budget(slot_bytes=min(slot_bytes, Budget.slot_bytes))


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "CPUAllocator" in str(error)


def halved(budget: Budget, n_slots: int) -> Budget:
    return replace(budget, rows=n_slots // 2, prompt_tokens=max(1, budget.prompt_tokens // 2))
