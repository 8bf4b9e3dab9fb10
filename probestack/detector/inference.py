"""Offer `Detector`, which answers questions and scores answers with an exported method."""

import warnings
from collections.abc import Callable
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import polars as pl

from probestack.config.base import require_optional_texts, require_path
from probestack.config.extract import EngineName
from probestack.detector.abstention import abstention_threshold, with_abstentions
from probestack.detector.inputs import (
    ChoiceLists,
    Contexts,
    LoadOptions,
    Questions,
    Texts,
    rows_for,
)
from probestack.detector.live import MODEL_LOCK, LiveDetector
from probestack.detector.model import find_model
from probestack.detector.unfamiliar import UNFAMILIAR, describe_unfamiliar
from probestack.errors import ConfigError, ProbestackWarning
from probestack.formats import probability_text
from probestack.labels.registry import GIVEN
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.spans.model import SpanRule
from probestack.models.source import ModelSource
from probestack.store.files import files_at
from probestack.store.recipe import PromptRecipe

RunRows = Callable[[LiveDetector, pl.DataFrame], pl.DataFrame]
"""A function that has a loaded detector answer and rate rows."""


class Detector:
    """A model with a trained detection method. Calls from several threads take turns."""

    def __init__(self, saved: SavedDetector, source: ModelSource, options: LoadOptions) -> None:
        self._saved, self._source, self._options = saved, source, options
        self._manifest = manifest = saved.manifest
        self.method: str = manifest.method
        self.test_metrics: dict[str, Any] = dict(manifest.test_metrics)
        self.threshold: float = manifest.threshold
        self._has_warned = False

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        model: str | PathLike[str] | None = None,
        dtype: str | None = None,
        engine: EngineName = "auto",
        gpus: int = 1,
        trust_remote_code: bool = False,
    ) -> "Detector":
        """Open what `probestack export` wrote. The model's weights are loaded at first use.

        Args:
            path: The detector's folder, or its s3:// URL.
            model: The model's new path, if it is a folder that has moved. Another model is refused.
            dtype: The dtype that the model computes in. The default is that of the training store.
            engine: The back end that runs the model: "auto", "packed" or "stock".
            gpus: The number of GPUs to spread the model over, if it is too large for one.
            trust_remote_code: Run the Python code that comes with the model, if it needs any.
        """
        require_path("path", path, "a detector's folder or URL")
        if model is not None:
            require_path("model", model, "the path of the model's folder")
        require_optional_texts(dtype=dtype)
        given = {"dtype": dtype, "engine": engine, "gpus": gpus}
        options = LoadOptions.parse(given | {"trust_remote_code": trust_remote_code})
        saved = SavedDetector.read(path)
        source = find_model(saved.manifest, files_at(path).location, model, options)
        return cls(saved, source, options)

    def __repr__(self) -> str:
        key, title = (
            ("span_f1", "span F1") if "span_f1" in self.test_metrics else ("auroc", "AUROC")
        )
        model, figure = self._manifest.recipe.model.name, self.test_metrics[key]
        return f"<Detector {self.method} for {model}, test {title} {figure:.3f}>"

    def ask(
        self,
        questions: Questions,
        contexts: Contexts = None,
        *,
        choices: ChoiceLists = None,
        max_error: float | None = None,
        skip_early: bool = False,
    ) -> pl.DataFrame:
        """Answer questions, each with the probability that its answer is hallucinated.

        Args:
            questions: One question, or many. A question may be a conversation: a list of
                messages with `role` and `content`, of which the last is the user's.
            contexts: One context for all the questions, or one for each.
            choices: For multiple choice, one list of texts for all the questions, or one for each.
            max_error: Abstain from the most suspect answers, so that at most this share of the
                others were hallucinated on the validation rows.
            skip_early: Do not decode an answer that `fused-early` expects to be hallucinated.

        Returns:
            A table with the columns `question`, `response` (null after abstaining), `probability`,
            `flagged` (at `threshold`), `abstained`, `skipped` and `unfamiliar` (the ways in which
            the row is unlike the training rows, or null). Detectors of release 1 lack the last.
            A span detector adds each answer's `spans`.
        """
        if self._manifest.recipe.prompt.task == "statement":
            raise ConfigError("This detector was trained on statements; pass some to `score`.")
        limit = abstention_threshold(self._saved, max_error, skip_early)
        rows = rows_for(self._manifest.recipe.prompt, questions, contexts, None, choices)
        return with_abstentions(rows["question"], self._run(rows, bool(skip_early)), limit)

    def score(
        self,
        questions: Questions,
        responses: Texts,
        contexts: Contexts = None,
        *,
        choices: ChoiceLists = None,
    ) -> np.ndarray:
        """Return the probability that each given answer is hallucinated."""
        given = [None] if responses is None else responses
        rows = rows_for(self._manifest.recipe.prompt, questions, contexts, given, choices)
        return self._run(rows)["probability"].to_numpy(writable=True)

    def spans(
        self, questions: Questions, responses: Texts, contexts: Contexts = None
    ) -> pl.DataFrame:
        """Return the parts of the given answers that their sources do not seem to support.

        Args:
            questions: One question or instruction for all the answers, or one for each. It may be
                empty.
            responses: One answer or many, by any writer.
            contexts: One source for all the answers, or one for each.

        Returns:
            A row for each flagged span: its answer's `row` (from 0), its `start` and `end` (in code
            points, the end excluded), its `text`, and the `probability` that it is unsupported.
        """
        if not finds_spans(self):
            raise ConfigError(
                "This detector rates whole answers, so use `score`; one that finds spans is "
                "trained on a store with span labels."
            )
        given = [None] if responses is None else responses
        rated = self._run(rows_for(self._manifest.recipe.prompt, questions, contexts, given))
        numbered = rated.select(row=pl.int_range(pl.len()), spans="spans")
        return numbered.explode("spans", empty_as_null=False).unnest("spans")

    @cached_property
    def _live(self) -> dict[bool, LiveDetector]:
        """The loaded detector by `skip_early`: one answers all questions, and one may skip some."""
        plain = LiveDetector.load(self._saved, self._source, self._options)
        return {False: plain, True: plain.skipping_early()}

    def _run(
        self,
        rows: pl.DataFrame,
        skip_early: bool = False,
        run: RunRows = LiveDetector.run,
    ) -> pl.DataFrame:
        with MODEL_LOCK:
            ratings = run(self._live[skip_early], rows)
            if ratings[UNFAMILIAR].count() and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    describe_unfamiliar(ratings[UNFAMILIAR]), ProbestackWarning, stacklevel=3
                )
        # Without a profile, a null in the column would vouch for a row that was hardly checked.
        return ratings if self._saved.profile else ratings.drop(UNFAMILIAR)


def finds_spans(detector: Detector) -> bool:
    return isinstance(detector._manifest.rule, SpanRule)


def saved_of(detector: Detector) -> SavedDetector:
    return detector._saved


def prompt_of(detector: Detector) -> PromptRecipe:
    return detector._manifest.recipe.prompt


def ask_rows(
    detector: Detector,
    rows: pl.DataFrame,
    max_error: float | None,
    skip_early: bool,
    run: RunRows = LiveDetector.run,
) -> pl.DataFrame:
    """Return the table of `ask` for rows that are already checked. Some may have a response."""
    limit = abstention_threshold(detector._saved, max_error, skip_early)
    return with_abstentions(rows["question"], detector._run(rows, skip_early, run), limit)


def live_detector(detector: Detector) -> LiveDetector:
    """Load a detector's model, for a caller that runs it in a way of its own."""
    with MODEL_LOCK:
        return detector._live[False]


def describe_detector(detector: Detector) -> str:
    """Say which method and labels a detector's probabilities come from, and which it flags."""
    labels = detector._manifest.labels
    origin = "that came with its data" if labels == GIVEN else f"that '{labels}' gave"
    return (
        f"This detector learnt from the labels {origin}, by the method '{detector.method}'. It "
        f"flags an answer at a probability of {probability_text(detector.threshold)} or more, "
        "its threshold."
    )
