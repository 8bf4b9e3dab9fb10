"""Bounds on one batch. Planning reads them too, so this file does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """They change speed and memory, and results only by rounding. The defaults suit a CPU."""

    rows: int = 256
    prompt_tokens: int = 1024
    """Prompt tokens read in one step, unless a single prompt is longer."""
    slot_bytes: int = 2 * 2**30
    """For the keys, values and running positions of all rows together."""
