"""Describe the work of a helper model, such as one for NLI. This needs no cluster to import."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")


@dataclass(frozen=True)
class HelperJob(Generic[Inputs, Outputs]):
    """Everything that a worker needs to run a helper model, besides a batch of inputs."""

    key: Hashable
    """Tells this job from others, so that a worker keeps its model from batch to batch."""
    load: Callable[[int], Callable[[Inputs], Outputs]]
    """Takes the number of GPUs for the model, and returns the function that runs it on a batch."""
    worker_bytes: int
    local_files: tuple[Path, ...] = ()
    """Files that every worker must see at the same paths."""
