"""Bounds on one batch. Planning reads them too, so this file does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """They change speed and memory, and results only by rounding. The defaults suit a CPU."""

    rows: int = 256
    prompt_tokens: int = 256
    """Prompt tokens read in one step, besides its first prompt. Enough to keep a core's matrix
    products at full speed, and so few that long answers end while other prompts are still read."""
    slot_bytes: int = 2 * 2**30
    """For the keys, values and running positions of all rows together."""
