"""Join a detector's model to its method, so that rows go in and rated answers come out."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from probestack.detector.inputs import LoadOptions
from probestack.detector.model import Answered, DetectorModel
from probestack.detector.rating import EarlyMethod, LiveMethod, live_method
from probestack.detector.style.restating import Restater
from probestack.detector.unfamiliar import unfamiliar_reasons
from probestack.errors import DataError, ModelError, listed
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.scoring import Scorer
from probestack.methods.spans.model import SpanRule
from probestack.models.context_limit import RowLength, overlong_rows, usable_context
from probestack.models.source import ModelSource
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

    def run(self, rows: pl.DataFrame, on_rows_done: Callable[[int], object] = int) -> pl.DataFrame:
        """Answer the rows that have no response, and rate all answers."""
        if too_long := next(self.overlong_rows(rows), None):
            raise DataError(self.describe_overlong(too_long))
        prompts = self.model.prompts
        # Unless the rows share a context, cache only the prefix that the next call will share too.
        shared = len(rows) > 1 and rows["context"].n_unique() == 1 and rows["context"][0]
        self.model.runner.engine.longest_prefix = None if shared else prompts.n_fixed_tokens
        parts = list(rows.iter_slices(self.rows_at_once)) or [rows]
        ratings = (self.rate(self.model.run(some, on_rows_done)) for some in parts)
        return pl.concat(ratings, how="diagonal")

    def rate(self, answered: Answered) -> pl.DataFrame:
        """Return each answer's `response`, `skipped` and `unfamiliar`, with the method's ratings.

        Every answer of `Detector` and of the server passes through here. A detector that restates
        given answers adds `read_as` for them, which is the text that it rated.
        """
        ratings = self._rate_as_written(answered)
        is_given = pl.Series([request.given_ids is not None for request in answered.requests])
        if not (self.saved.manifest.restates and any(is_given)):
            return ratings
        written, restated = answered.rows["response"], self._restater.restate(answered)
        if len(changed := (restated != written).arg_true()):
            rows = answered.rows.with_columns(response=restated)[changed]
            # The texts stay as given, so that an essay is unfamiliar even if its core is not.
            again = replace(self.model.run(rows), rows=answered.rows[changed])
            places = pl.int_range(len(ratings), eager=True)
            places.scatter(changed, pl.int_range(len(changed), eager=True) + len(ratings))
            ratings = pl.concat([ratings, self._rate_as_written(again)])[places]
        return ratings.with_columns(response=written, read_as=pl.when(is_given).then(restated))

    @cached_property
    def _restater(self) -> Restater:
        return Restater(self.model, self.saved.manifest.context_tokens)

    def _rate_as_written(self, answered: Answered) -> pl.DataFrame:
        reasons = [answer.finish_reason for answer in answered.answers]
        skipped = pl.Series(reasons, dtype=pl.String).eq_missing("skipped")
        try:
            ratings = self.method.rate(answered, self.model)
        except FloatingPointError:
            raise ModelError(
                f"The model {self.model.name} gave infinite or undefined values; "
                "use a wider dtype, such as float32."
            ) from None
        return ratings.with_columns(
            unfamiliar_reasons(self.saved, answered, skipped),
            response=answered.rows["response"],
            skipped=skipped,
        )
