"""Join a detector's model to its method, so that rows go in and rated answers come out."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from probestack.detector.inputs import LoadOptions
from probestack.detector.model import Answered, DetectorModel
from probestack.detector.rating import EarlyMethod, LiveMethod, live_method
from probestack.detector.style.restating import Restater
from probestack.detector.unfamiliar import unfamiliar_reasons
from probestack.engine.requests import Request
from probestack.errors import DataError, ModelError, listed
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.scoring import Scorer
from probestack.methods.spans.model import SpanRule
from probestack.models.context_limit import RowLength, overlong_rows, usable_context
from probestack.models.source import ModelSource
from probestack.progress import ignore_progress
from probestack.sites import TOKENS

_ROWS_AT_ONCE = 256
_ROWS_WITH_TOKENS = 32
"""Fewer rows are run at once if the states of all their tokens are kept."""

# A model's hooks, its cached prefix and its tokenizer serve one call at a time. All detectors share
# the lock, because transformers changes torch's default dtype for the whole process while it loads.
MODEL_LOCK = threading.Lock()


@dataclass(frozen=True)
class LiveDetector:
    """A detector whose model is loaded. Whoever loads or calls it holds `MODEL_LOCK`."""

    saved: SavedDetector
    model: DetectorModel
    method: LiveMethod

    @classmethod
    def load(
        cls, saved: SavedDetector, source: ModelSource, options: LoadOptions
    ) -> "LiveDetector":
        method = live_method(saved)
        model = DetectorModel.load(source, saved.manifest.recipe, method.capture, options)
        if isinstance(rule := saved.manifest.rule, SpanRule):
            model.runner.engine.scores_given_answers = rule.needs_logits
        return cls(saved, model, method)

    def skipping_early(self) -> "LiveDetector":
        """Return the same detector, leaving unanswered what `fused-early` flags, if it has that."""
        if (rule := self.saved.manifest.early_rule) is None:
            return self
        method = EarlyMethod(self.method, Scorer.of(rule, self.saved.probes))
        model = self.model.capturing(method.capture).skipping(method.should_skip)
        return LiveDetector(self.saved, model, method)

    @property
    def rows_at_once(self) -> int:
        """The number of rows whose activations are held together."""
        return _ROWS_WITH_TOKENS if TOKENS in self.method.capture.positions else _ROWS_AT_ONCE

    @cached_property
    def context_tokens(self) -> int:
        """The number of tokens that a prompt and its answer may have together."""
        manifest = self.saved.manifest
        return usable_context(self.model.prompts, manifest.recipe, manifest.context_tokens)

    def overlong_rows(self, rows: pl.DataFrame) -> Iterator[list[RowLength]]:
        """Yield, some at a time, the rows that `run` would refuse for their length."""
        manifest = self.saved.manifest
        return overlong_rows(rows, self.model.prompts, manifest.recipe, manifest.context_tokens)

    def describe_overlong(self, too_long: Sequence[RowLength]) -> str:
        parts = " or the ".join(dict.fromkeys(each.longest_part for each in too_long))
        return (
            f"The context of the detector's model holds {self.context_tokens:,} tokens, too few "
            f"for the prompt and answer of these rows: {listed(too_long, most=3)}; "
            f"shorten the {parts}."
        )

    def run(
        self, rows: pl.DataFrame, on_rows_done: Callable[[int], object] = ignore_progress
    ) -> pl.DataFrame:
        """Answer the rows that have no response, and rate all answers. Refuse overlong rows."""
        if too_long := next(self.overlong_rows(rows), None):
            raise DataError(self.describe_overlong(too_long))
        parts = list(rows.iter_slices(self.rows_at_once)) or [rows]
        return pl.concat((self.run_part(some, on_rows_done) for some in parts), how="diagonal")

    def run_part(self, rows: pl.DataFrame, on_rows_done: Callable[[int], object]) -> pl.DataFrame:
        """Answer and rate at most `rows_at_once` rows, which are known to fit the context."""
        # Unless the rows share a context, cache only the prefix that the next call will share too.
        shared = len(rows) > 1 and rows["context"].n_unique() == 1 and rows["context"][0]
        engine, prompts = self.model.runner.engine, self.model.prompts
        engine.longest_prefix = None if shared else prompts.n_fixed_tokens
        return self.rate(self.answer(rows, self.model.requests(rows), on_rows_done))

    def answer(
        self,
        rows: pl.DataFrame,
        requests: Sequence[Request],
        on_rows_done: Callable[[int], object] = ignore_progress,
    ) -> Answered:
        """Have the model answer the rows' requests, or read the responses that they give.

        A detector that restates given answers reads them restated, and adds that text as `read_as`.
        `response` stays as it was given, so that an essay is unfamiliar even if its core is not.
        """
        if self.saved.manifest.restates and rows["response"].count():
            restated = self._restater.restate(rows, requests)
            requests = self.model.requests(rows.with_columns(response=restated))
            rows = rows.with_columns(read_as=restated)
        return self.model.answered(rows, self.model.runner.generate(requests, on_rows_done))

    @cached_property
    def _restater(self) -> Restater:
        return Restater(self.model, self.saved.manifest.context_tokens)

    def rate(self, answered: Answered) -> pl.DataFrame:
        """Return the method's ratings, with `unfamiliar`, `response`, `skipped` and any `read_as`.

        Every answer of `Detector` and of the server passes through here.
        """
        reasons = [answer.finish_reason for answer in answered.answers]
        skipped = pl.Series("skipped", reasons, pl.String).eq_missing("skipped")
        try:
            ratings = self.method.rate(answered, self.model)
        except FloatingPointError:
            raise ModelError(
                f"The model {self.model.name} gave infinite or undefined values; "
                "use a wider dtype, such as float32."
            ) from None
        return ratings.with_columns(
            unfamiliar_reasons(self.saved, answered, skipped),
            answered.rows["response"],
            skipped,
            *answered.rows.select(pl.selectors.by_name("read_as", require_all=False)),
        )
