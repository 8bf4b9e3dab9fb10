"""Use a detector to answer questions and score answers, through the engine's decoding loop."""

import threading
from functools import cached_property
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from probestack import metrics
from probestack.config.base import briefly, require_optional_texts, require_path
from probestack.config.extract import EngineName, ModelConfig
from probestack.detector.inputs import (
    ChoiceLists,
    Contexts,
    LoadOptions,
    Questions,
    Texts,
    as_rows,
    warn_of_missing_contexts,
    with_choices,
)
from probestack.engine.requests import Request
from probestack.errors import ConfigError, ModelError
from probestack.methods.detector_folder import DetectorManifest, SavedDetector
from probestack.methods.scoring import Scorer, needed_capture
from probestack.models.context_limit import require_fit
from probestack.models.prompts import PromptBuilder
from probestack.models.source import ModelSource, load_tokenizer
from probestack.models.stored import find_stored_model, where_it_went
from probestack.store.files import files_at

if TYPE_CHECKING:
    from probestack.engine.runner import ModelRunner


_ROWS_AT_ONCE = 256
_RESULT_COLUMNS = {
    "response": pl.String,
    "score": pl.Float64,
    "ranking": pl.Float64,
    "probability": pl.Float64,
    "skipped": pl.Boolean,
}

# A model's hooks, its cached prefix and its tokenizer serve one call at a time. All detectors share
# the lock, because transformers changes torch's default dtype for the whole process while it loads.
_MODEL_LOCK = threading.Lock()


class Detector:
    """A model with a trained detection method. Calls from several threads take turns."""

    def __init__(
        self,
        saved: SavedDetector,
        source: ModelSource,
        dtype: str | None,
        *,
        engine: str = "auto",
        gpus: int = 1,
    ) -> None:
        self._manifest = manifest = saved.manifest
        self._validation, self._source, self._dtype = saved.validation, source, dtype
        self._engine_name, self._n_gpus = engine, gpus
        self._scorer = Scorer.of(manifest.rule, saved.probes)
        early = manifest.early_rule
        self._early = Scorer.of(early, saved.probes) if early else None
        self.method: str = manifest.method
        self.test_metrics: dict[str, Any] = dict(manifest.test_metrics)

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
        source = _find_model(saved.manifest, files_at(path).location, model, options)
        return cls(saved, source, dtype, engine=options.engine, gpus=options.gpus)

    def __repr__(self) -> str:
        model, auroc = self._manifest.recipe.model.name, self.test_metrics["auroc"]
        return f"<Detector {self.method} for {model}, test AUROC {auroc:.3f}>"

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
            `flagged` (by the method's threshold), `abstained` and `skipped`.
        """
        if self._manifest.recipe.prompt.task == "statement":
            raise ConfigError("This detector was trained on statements; pass some to `score`.")
        if not isinstance(skip_early, int | np.bool_):
            raise ConfigError(f"Expected `skip_early` as True or False, not {briefly(skip_early)}.")
        if skip_early and not self._early:
            raise ConfigError("This detector cannot skip early: its run had no 'fused-early'.")
        limit = np.inf if max_error is None else self._abstention_threshold(max_error, skip_early)
        rows = as_rows(questions, contexts, None, need_questions=True)
        rows = with_choices(rows, choices, self._manifest.recipe.prompt)
        warn_of_missing_contexts(rows, self._manifest)
        score, skipped = pl.col("score"), pl.col("skipped")
        abstained = skipped | (pl.col("ranking") > limit)
        return self._run(rows, bool(skip_early)).select(
            question=rows["question"],
            response=pl.when(~abstained).then("response"),
            probability="probability",
            flagged=skipped | (score >= self._scorer.rule.threshold),
            abstained=abstained,
            skipped=skipped,
        )

    def score(
        self,
        questions: Questions,
        responses: Texts,
        contexts: Contexts = None,
        *,
        choices: ChoiceLists = None,
    ) -> np.ndarray:
        """Return the probability that each given answer is hallucinated."""
        has_questions = self._manifest.recipe.prompt.task != "statement"
        rows = as_rows(
            questions, contexts, [None] if responses is None else responses, has_questions
        )
        rows = with_choices(rows, choices, self._manifest.recipe.prompt)
        warn_of_missing_contexts(rows, self._manifest)
        return self._run(rows, skip_early=False)["probability"].to_numpy(writable=True)

    def _abstention_threshold(self, max_error: float, skip_early: bool) -> float:
        """Return the highest logit to answer at, to keep the validation error to `max_error`.

        For a rule without logits, return the highest score.
        """
        if not (isinstance(max_error, Real) and 0 < max_error <= 1):
            raise ConfigError(
                f"Expected max_error as a share from 0 to 1, not {briefly(max_error)}."
            )
        scores = self._validation.get("logits", self._validation["scores"])
        labels = self._validation["labels"]
        if skip_early and self._early:
            answered = self._validation["early_scores"] < self._early.rule.threshold
            scores, labels = scores[answered], labels[answered]
        levels, coverage, risks = metrics.risk_coverage(scores, labels)
        # A few right answers prove nothing, so n rows cannot show an error below 1 / n.
        shown = np.maximum(risks, 1 / np.rint(coverage * len(labels)))
        if not len(allowed := np.flatnonzero(shown <= max_error)):
            raise ConfigError(
                f"No threshold is shown to hold the error to {max_error:g} on the validation "
                f"rows; give at least {np.ceil(1000 * shown.min(initial=1)) / 1000:g}."
            )
        # The threshold is halfway to the next score, so rounding cannot move a row across it.
        return float(np.append(levels, np.inf)[allowed[-1] : allowed[-1] + 2].mean())

    @cached_property
    def _runners(self) -> "dict[bool, ModelRunner]":
        """The runners by `skip_early`: one answers every question, and one may skip some."""
        from probestack.engine.decoders.base import SkipEarly
        from probestack.engine.runner import ModelRunner, load_model

        recipe = self._manifest.recipe
        model = load_model(self._source, self._dtype or recipe.model.dtype, self._n_gpus)
        prompts = PromptBuilder(recipe.prompt, load_tokenizer(self._source))
        plain = ModelRunner.of(
            model, prompts, recipe.decoding, self._scorer.capture, engine_name=self._engine_name
        )
        if (early := self._early) is None:
            return {False: plain}
        capture = needed_capture([self._scorer, early])
        decoder = SkipEarly(
            lambda states: (
                early.rule.scores(early.values(states, capture.layers)) >= early.rule.threshold
            )
        )
        return {False: plain, True: ModelRunner(prompts, plain.engine.capturing(capture), decoder)}

    def _run(self, rows: pl.DataFrame, skip_early: bool) -> pl.DataFrame:
        with _MODEL_LOCK:
            return self._run_locked(rows, skip_early)

    def _run_locked(self, rows: pl.DataFrame, skip_early: bool) -> pl.DataFrame:
        runner, manifest = self._runners[skip_early], self._manifest
        require_fit(rows, runner.prompts, manifest.recipe, manifest.context_tokens)
        early = self._early if skip_early else None
        # Unless the rows share a context, cache only the prefix that the next call will share too.
        shared = len(rows) > 1 and rows["context"].n_unique() == 1 and rows["context"][0]
        runner.engine.longest_prefix = None if shared else runner.prompts.n_fixed_tokens
        try:
            parts = [
                _run_batch(runner, self._scorer, early, some)
                for some in rows.iter_slices(_ROWS_AT_ONCE)
            ]
        except FloatingPointError:
            raise ModelError(
                f"The model {self._source.name} gave infinite or undefined values; "
                "use a wider dtype, such as float32."
            ) from None
        return pl.concat([pl.DataFrame(schema=_RESULT_COLUMNS), *parts])


def describe_detector(detector: Detector) -> str:
    """Say which method and labels a detector's probabilities come from."""
    return f"Using '{detector.method}', for the labels '{detector._manifest.labels}'."


def _run_batch(
    runner: "ModelRunner", scorer: Scorer, early: Scorer | None, rows: pl.DataFrame
) -> pl.DataFrame:
    layers = runner.engine.spec.layers
    decoded = runner.generate([Request(*row) for row in runner.prompts.tokenize(rows)])
    values = scorer.values(decoded.activations, layers, decoded.answers)
    scores, ranking = scorer.rule.scores(values), scorer.rule.ranking(values)
    probabilities = scorer.rule.probabilities(scores)
    skipped = np.array([answer.finish_reason == "skipped" for answer in decoded.answers])
    if early and skipped.any():
        early_scores = early.rule.scores(early.values(decoded.activations, layers))
        probabilities = np.where(skipped, early_scores, probabilities)
    responses = [answer.text.strip() for answer in decoded.answers]
    return pl.DataFrame(
        [responses, scores, ranking, probabilities, skipped], _RESULT_COLUMNS, orient="col"
    )


def _find_model(
    manifest: DetectorManifest,
    location: str,
    given: str | PathLike[str] | None,
    options: LoadOptions,
) -> ModelSource:
    trained = manifest.recipe.model
    if given is None and ModelSource(trained.name, trained.revision).is_folder:
        given = manifest.model_folder and Path(location, manifest.model_folder)
        if not given or not Path(given).is_dir():
            raise ModelError(f"The detector's model {where_it_went(trained)} as the model.")
    settings = {"name": str(given or trained.name), "trust_remote_code": options.trust_remote_code}
    source = find_stored_model(ModelConfig.parse(settings), trained)
    trained.require_same(location, source.path, source.revision)
    return source
