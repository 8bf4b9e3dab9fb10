"""Find a detector's model and run it on rows: it answers a question, or reads a given answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from probestack.config.extract import ModelConfig
from probestack.detector.inputs import LoadOptions
from probestack.engine.requests import Answer, Request
from probestack.errors import ModelError
from probestack.methods.detector_folder import DetectorManifest
from probestack.models.prompts import PromptBuilder
from probestack.models.source import ModelSource, load_tokenizer
from probestack.models.stored import find_stored_model, where_it_went
from probestack.sites import Activations
from probestack.store.recipe import CaptureRecipe, Recipe

if TYPE_CHECKING:
    from probestack.engine.results import Generation
    from probestack.engine.runner import ModelRunner


@dataclass(frozen=True)
class Answered:
    """Rows with their finished answers, and the activations that were captured for them."""

    rows: pl.DataFrame
    """The rows that were run. Where `response` was null, it now holds the model's answer."""
    answers: Sequence[Answer]
    activations: Activations
    layers: Sequence[int]
    """The layers that were captured."""


@dataclass(frozen=True)
class DetectorModel:
    """A loaded model with a detector's prompt and capture. It serves one call at a time."""

    name: str
    runner: "ModelRunner"

    @classmethod
    def load(
        cls, source: ModelSource, recipe: Recipe, capture: CaptureRecipe, options: LoadOptions
    ) -> "DetectorModel":
        from probestack.engine.runner import ModelRunner, load_model

        model = load_model(source, options.dtype or recipe.model.dtype, options.gpus)
        prompts = PromptBuilder(recipe.prompt, load_tokenizer(source))
        runner = ModelRunner.of(
            model, prompts, recipe.decoding, capture, engine_name=options.engine
        )
        return cls(source.name, runner)

    @property
    def prompts(self) -> PromptBuilder:
        return self.runner.prompts

    def capturing(self, capture: CaptureRecipe) -> "DetectorModel":
        """Return the same model, capturing other activations."""
        engine = self.runner.engine.capturing(capture)
        engine.longest_prefix = self.runner.engine.longest_prefix
        return replace(self, runner=replace(self.runner, engine=engine))

    def skipping(
        self, should_skip: Callable[[Activations, Sequence[int]], np.ndarray]
    ) -> "DetectorModel":
        """Return the same model, leaving unanswered the prompts that `should_skip` picks.

        It is called with the prompts' last states, and the layers that they were captured at.
        """
        from probestack.engine.decoders.base import SkipEarly

        layers = self.runner.engine.spec.layers
        decoder = SkipEarly(lambda states: should_skip(states, layers))
        return replace(self, runner=replace(self.runner, decoder=decoder))

    def run(self, rows: pl.DataFrame) -> Answered:
        """Answer the rows whose `response` is null, and read the responses of the others."""
        return self.answered(rows, self.runner.generate(self.requests(rows)))

    def requests(self, rows: pl.DataFrame) -> list[Request]:
        """Tokenise rows for the engine. Any thread may do this while the model runs."""
        requests = [Request(*row) for row in self.prompts.tokenize(rows)] if len(rows) else []
        return self.runner.with_contexts(requests, rows)

    def answered(self, rows: pl.DataFrame, generation: "Generation") -> Answered:
        """Put rows together with what the engine has made of their requests."""
        texts = pl.Series([answer.text.strip() for answer in generation.answers], dtype=pl.String)
        rows = rows.with_columns(pl.col("response").fill_null(texts))
        layers = self.runner.engine.spec.layers
        return Answered(rows, generation.answers, generation.activations, layers)


def find_model(
    manifest: DetectorManifest,
    location: str,
    given: str | PathLike[str] | None,
    options: LoadOptions,
) -> ModelSource:
    """Find the model that the detector at `location` was trained on, and refuse any other."""
    trained = manifest.recipe.model
    if given is None and ModelSource(trained.name, trained.revision).is_folder:
        given = manifest.model_folder and Path(location, manifest.model_folder)
        if not given or not Path(given).is_dir():
            raise ModelError(f"The detector's model {where_it_went(trained)} as the model.")
    settings = {"name": str(given or trained.name), "trust_remote_code": options.trust_remote_code}
    source = find_stored_model(ModelConfig.parse(settings), trained)
    trained.require_same(location, source.path, source.revision)
    return source
