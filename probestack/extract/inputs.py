"""Define what an extraction is planned from, and the usual case of it: a question set."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from probestack.config.decoding import DECODERS, DEFAULT_DECODER
from probestack.config.experiment import StoreConfig
from probestack.config.extract import LONG_FORM
from probestack.data.long_rows import by_source
from probestack.data.questions import READER_VERSION, read_questions
from probestack.errors import DataError
from probestack.extract.choices import require_choices
from probestack.extract.components import component_notes, missing_context_notes
from probestack.extract.decoder_probes import DecoderProbes, load_decoder_probes
from probestack.extract.drift import with_digests
from probestack.extract.known_answers import AnswerSource, cached_prompts
from probestack.extract.labelling import UNLABELLED_NOTE, extraction_label_sets, preset_label_notes
from probestack.extract.notes import (
    control_token_notes,
    hidden_choice_notes,
    leading_space_notes,
    system_notes,
)
from probestack.extract.recipe import resolve_recipe
from probestack.extract.server_answers import ServerAnswers, declared_end_ids
from probestack.extract.sizing import AnswerLengths, answer_tokens
from probestack.extract.tasks import InferredTask, infer_task
from probestack.extract.thinking import thinking_notes
from probestack.labels.registry import SPAN_LABELLER
from probestack.models.context_limit import require_fit
from probestack.models.prompts import PromptBuilder
from probestack.models.source import ModelSource
from probestack.store.manifest import Manifest
from probestack.store.recipe import ModelInfo, Recipe
from probestack.store.snapshot import Snapshot


@dataclass(frozen=True)
class InputRows:
    """The rows that an input gives a store, and the label sets that come with them."""

    rows: pl.DataFrame
    """The rows within the limit, each with its `input_digest`."""
    all_ids: pl.Series
    """The ids of those rows, and of the rows beyond the limit."""
    label_sets: tuple[str, ...]
    default_labels: str
    notes: tuple[str, ...]


@dataclass(frozen=True)
class RowSurvey:
    """What the model's tokenizer shows about the rows that are still to be extracted."""

    answer_tokens: tuple[AnswerLengths, ...] | None = None
    """The number of tokens in each draw. One that is yet to be generated counts in full."""
    notes: tuple[str, ...] = ()


class ExtractionInput(ABC):
    """The rows' origin. Making one reads it, so that bad input shows before the model is sought."""

    reader_version: int
    probes: DecoderProbes | None = None
    inferred_task: InferredTask | None = None
    """The task that the rows suggest, unless the settings or another store decide it."""

    @abstractmethod
    def recipe(
        self, source: ModelSource, info: ModelInfo, default_dtype: Callable[[], str]
    ) -> Recipe:
        """Return the recipe that the settings ask for, with every default filled in."""

    @abstractmethod
    def rows(self, recipe: Recipe) -> InputRows:
        """Return the rows, or refuse those that the recipe cannot be used with."""

    @abstractmethod
    def survey(
        self, missing: pl.DataFrame, prompts: PromptBuilder, manifest: Manifest
    ) -> RowSurvey:
        """Measure the rows that are to be extracted, and refuse those that do not fit."""

    @abstractmethod
    def answers(self, source: ModelSource, recipe: Recipe) -> AnswerSource | None:
        """Return where workers get the answers, or None if their model generates them."""

    @abstractmethod
    def notes_on(self, rows: pl.DataFrame, store: Snapshot) -> list[str]:
        """Say what a user should know about these rows in this store."""


class QuestionInput(ExtractionInput):
    """Questions that the model or a server answers, or that come with their answers."""

    def __init__(self, config: StoreConfig, stored: Manifest | None) -> None:
        self.probes = load_decoder_probes(config)
        self.reader_version = stored.reader_version if stored else READER_VERSION
        self._config = config
        self._earlier = stored.recipe if stored else None
        self._questions = read_questions(
            config.data,
            as_release_1=self.reader_version == 1,
            long_form=_is_long_form(config, self._earlier),
        )
        inferred = infer_task(self._questions)
        self._task = config.extract.task or inferred.name
        is_settled = config.extract.task or _is_long_form(config, self._earlier)
        self.inferred_task = None if is_settled else inferred

    def recipe(
        self, source: ModelSource, info: ModelInfo, default_dtype: Callable[[], str]
    ) -> Recipe:
        rows, digest = self._questions.rows, self.probes.digest if self.probes else None
        recipe = resolve_recipe(
            self._config, source, info, rows, self._task, self._earlier, default_dtype, digest
        )
        require_suitable(rows, recipe)
        return recipe

    def rows(self, recipe: Recipe) -> InputRows:
        questions = self._questions
        label_sets = extraction_label_sets(self._config.data, recipe, questions.rows)
        example_groups = [example.group for example in recipe.prompt.examples if example.group]
        rows = with_digests(questions.limited(without_groups=example_groups))
        if rows.is_empty():
            raise DataError("Every row serves as an example in the prompt; lower --shots.")
        rows = by_source(rows) if questions.long_form else rows
        default_labels = label_sets[0] if label_sets else SPAN_LABELLER
        notes = *questions.notes, *preset_label_notes(self._config.data, default_labels)
        notes += () if label_sets else (UNLABELLED_NOTE,)
        return InputRows(rows, questions.rows["id"], label_sets, default_labels, notes)

    def survey(
        self, missing: pl.DataFrame, prompts: PromptBuilder, manifest: Manifest
    ) -> RowSurvey:
        recipe = manifest.recipe
        require_fit(missing, prompts, recipe, manifest.model.context_tokens)
        limit = recipe.decoding.max_new_tokens
        lengths = answer_tokens(missing, prompts, limit), *[limit] * recipe.decoding.samples
        notes = *control_token_notes(missing, prompts), *system_notes(missing, prompts)
        return RowSurvey(lengths, notes)

    def answers(self, source: ModelSource, recipe: Recipe) -> AnswerSource | None:
        settings = self._config.extract
        if not settings.generator:
            return None
        name = settings.generator_model or self._config.model.name
        end_ids = declared_end_ids(source, cached_prompts(source, recipe.prompt))
        return ServerAnswers(settings.generator, name, end_ids, settings.batch_size)

    def notes_on(self, rows: pl.DataFrame, store: Snapshot) -> list[str]:
        recipe = store.manifest.recipe
        of_probes = self.probes.notes_for(recipe, rows) if self.probes else ()
        named = self._config.extract.components
        of_components = component_notes(named, recipe, store.manifest.model)
        of_components += missing_context_notes(rows, recipe.capture)
        of_prompts = *hidden_choice_notes(rows, recipe), *leading_space_notes(rows, recipe)
        of_thinking = thinking_notes(recipe, store.manifest.model)
        return [*of_components, *of_thinking, *of_prompts, *of_probes]


def _is_long_form(config: StoreConfig, stored: Recipe | None) -> bool | None:
    """Return whether the task is `long_form`, or None if the rows are to decide.

    A store stays as it began, since that task groups its rows and keeps its responses otherwise.
    """
    if task := config.extract.task or (stored and stored.prompt.task):
        return task == LONG_FORM
    return config.data.labeller == SPAN_LABELLER or None


def require_suitable(rows: pl.DataFrame, recipe: Recipe) -> None:
    """Refuse rows that the recipe's task, decoder or samples cannot be used with."""
    name = recipe.decoding.decoder
    require_choices(rows, recipe.prompt)
    if recipe.prompt.task == "statement" and recipe.decoding.samples:
        raise DataError("Statements have no question to sample answers to; leave out 'samples'.")
    if name != DEFAULT_DECODER and (n_given := rows["response"].count()):
        raise DataError(
            f"{n_given:,} rows come with an answer, which leaves the decoder '{name}' nothing to "
            "do; use questions alone."
        )
    if DECODERS[name].compares_contexts and not rows["context"].fill_null("").ne("").any():
        raise DataError(
            f"The decoder '{name}' compares a prompt with and without its context, and no row has "
            "one; name its column with --context-column."
        )
