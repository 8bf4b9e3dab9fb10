"""Define what a request hands to the model's thread, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl

from probestack.engine.reasoning import with_opening_marker
from probestack.engine.requests import Answer, Request, StopCriteria
from probestack.models.prompts import PromptBuilder
from probestack.serve.errors import ApiError


@dataclass(frozen=True)
class Rated:
    """A finished answer, with its row of the detector's ratings."""

    answer: Answer
    rating: dict[str, Any]


@dataclass(eq=False)
class AnswerJob:
    """One answer to make or to read, and then to rate."""

    row: pl.DataFrame
    request: Request
    stop: StopCriteria
    report: Callable[[str | Rated | ApiError], object] = lambda outcome: None
    """A callback for the outcome. If the job streams, it first gets the text as it grows."""
    streams: bool = False
    cancelled: bool = False
    """Whether nobody waits for it any more. Another thread sets this."""

    @property
    def context(self) -> str | None:
        """The context as the model is shown it."""
        return self.row["context"].item()

    @property
    def choices(self) -> list[str]:
        """The choices as the model is shown them, without the letters that a client gave them."""
        return self.row.row(0, named=True).get("choices") or []

    def settled_text(self, answer: Answer, prompts: PromptBuilder) -> str:
        """Return the start of the response that a growing answer is sure to give."""
        stop = self.stop
        text = answer.text if answer.finish_reason else stop.settled(stop.to_text(answer.ids))
        # Thinking gets a marker in front if it is never closed, so it is held back until it is.
        return text.strip() if with_opening_marker(prompts, text) == text else ""
