"""Have a model read the answers of another store, whose rows it keeps as they are."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from probestack.config.experiment import StoreConfig
from probestack.config.extract import (
    DEFAULT_COMPONENTS,
    READING_SETTINGS,
    ExtractConfig,
    layer_numbers,
)
from probestack.config.labels import LabelConfig
from probestack.errors import ConfigError, DataError, ModelError, StoreError, listed
from probestack.extract.components import (
    choose_capture,
    component_notes,
    missing_context_notes,
    usual_capture,
)
from probestack.extract.drift import INPUT_KEY, note_on_rows
from probestack.extract.inputs import ExtractionInput, InputRows, RowSurvey
from probestack.extract.known_answers import AnswerSource, KnownAnswer, cached_prompts
from probestack.extract.sizing import answer_tokens
from probestack.extract.tasks import TASKS
from probestack.extract.vocabulary import has_vocabulary, vocabulary_of
from probestack.models.context_limit import require_fit, usable_context
from probestack.models.prompts import PromptBuilder
from probestack.models.source import ModelSource, load_tokenizer
from probestack.store.labels import label_set_names
from probestack.store.manifest import Manifest
from probestack.store.recipe import (
    USUAL_THINKING_SWITCH,
    CaptureRecipe,
    ModelInfo,
    PromptRecipe,
    Recipe,
    Vocabulary,
)
from probestack.store.schema import OPTIONAL_INPUTS, with_optional_inputs
from probestack.store.snapshot import Snapshot
from probestack.store.sql import matching_rows

_DRAWS = "draws"
"""The column that holds each row's answers, as a list with one struct for each draw."""

_ROW_COLUMNS = [
    *("id", "question", "context", "references", "response", "split", "group"),
    *("input_digest", "answer_digest", "input"),
]
_DRAW_COLUMNS = "prompt_ids", "response_ids", "response", "finish_reason", "retokenized"
_LAYER_FIELDS = {"layers", "component_layers"}
_N_ANSWER_TOKENS = pl.col("response_ids").list.len()


class StoreInput(ExtractionInput):
    """The rows and answers that another store had committed when it was opened."""

    def __init__(self, config: StoreConfig, stored: Manifest | None) -> None:
        _refuse_answer_settings(config)
        self._config = config
        self._earlier = stored.recipe if stored else None
        self._origin = Snapshot.open(str(config.data.from_store))
        self.reader_version = self._origin.manifest.reader_version
        if not self._origin.shards:
            raise StoreError(
                f"The store {self._origin.files.location} has no rows yet; finish its extraction."
            )

    def recipe(
        self, source: ModelSource, info: ModelInfo, default_dtype: Callable[[], str]
    ) -> Recipe:
        origin, earlier = self._origin.manifest, self._earlier
        # In the source's dtype, the two stores differ by their models alone.
        dtype = self._config.extract.dtype or (earlier or origin.recipe).model.dtype
        retokenize = earlier.decoding.retokenize if earlier else not self._shares_tokens(source)
        changes = {"answers_from": origin.fingerprint, "retokenize": retokenize}
        return Recipe(
            model=source.recipe(dtype),
            prompt=_prompt_for(origin.recipe.prompt, info, retokenize),
            decoding=origin.recipe.decoding.model_copy(update=changes),
            capture=self._capture(info),
        )

    def _shares_tokens(self, source: ModelSource) -> bool:
        if source.revision == self._origin.manifest.recipe.model.revision:
            return True
        theirs = _stored_vocabulary(self._origin)
        return theirs is not None and has_vocabulary(load_tokenizer(source), theirs)

    def _capture(self, info: ModelInfo) -> CaptureRecipe:
        """Capture the other store's sites by default, so that its probes can be applied.

        A store that has begun keeps its own, even if the other has gained some since.
        """
        settings, origin, earlier = self._config.extract, self._origin.manifest, self._earlier
        theirs = earlier.capture if earlier else self._origin.catalogue.span
        if not earlier and info.n_layers != origin.model.n_layers:
            usual = usual_capture(origin.recipe.prompt.task, info)
            theirs = theirs.model_copy(update=usual.model_dump(include=_LAYER_FIELDS))
        layers = layer_numbers(settings.layers or theirs.layers, info.n_layers)
        if not any(info.layers_with(name, layers) for name in theirs.components):
            theirs = theirs.model_copy(update={"components": DEFAULT_COMPONENTS})
        has_samples = origin.recipe.decoding.samples > 0
        if (with_samples := dict(settings)["sample_activations"]) is None:
            with_samples = (earlier or origin.recipe).capture.sample_activations
        capture = choose_capture(settings, theirs, info)
        return capture.model_copy(update={"sample_activations": has_samples and with_samples})

    def rows(self, recipe: Recipe) -> InputRows:
        origin, data = self._origin, self._config.data
        all_ids = origin.main_samples.select("id").collect()["id"]
        samples = origin.labelled(None).filter(draw=0) if data.where else origin.main_samples
        matching = matching_rows(samples, data.where)
        if (wanted := all_ids if matching is None else all_ids.gather(matching)).is_empty():
            raise DataError(f"No row of {origin.files.location} meets the condition.")
        default, names = origin.manifest.default_labels, label_set_names(origin.files)
        label_sets = tuple(sorted(names, key=lambda name: name != default))
        rows = _rows_with_draws(origin, wanted[: data.limit])
        notes = self._reading_notes(recipe)
        default = label_sets[0] if label_sets else default
        return InputRows(rows, all_ids, label_sets, default, tuple(notes))

    def _reading_notes(self, recipe: Recipe) -> list[str]:
        origin = self._origin
        location, name = origin.files.location, origin.manifest.recipe.model.name
        notes = [f"The model reads the prompts and answers of {location}, token for token."]
        if recipe.decoding.retokenize:
            notes = [
                f"The prompts and answers of {location} are tokenised again, because the model "
                f"is not known to have the tokenizer of {name}."
            ]
        if origin.unfinished:
            notes.append(f"{origin.unfinished}; run this command again when it has more.")
        return notes

    def survey(
        self, missing: pl.DataFrame, prompts: PromptBuilder, manifest: Manifest
    ) -> RowSurvey:
        recipe, context_tokens = manifest.recipe, manifest.model.context_tokens
        draws, n_draws = _one_row_a_draw(missing), 1 + recipe.decoding.samples
        by_draw = [draws.gather_every(n_draws, draw) for draw in range(n_draws)]
        if recipe.decoding.retokenize:
            # No room is needed for samples to be generated, since every draw is given.
            only_given = recipe.model_copy(update={"decoding": recipe.decoding.for_engine})
            require_fit(draws, prompts, only_given, context_tokens)
            lengths = [answer_tokens(rows, prompts, 0) for rows in by_draw]
        else:
            _require_tokens_fit(draws, prompts, recipe, context_tokens)
            lengths = [rows["response_ids"].list.len().to_numpy() for rows in by_draw]
        return RowSurvey((*lengths,))

    def answers(self, source: ModelSource, recipe: Recipe) -> AnswerSource:
        return StoredAnswers()

    def notes_on(self, rows: pl.DataFrame, store: Snapshot) -> list[str]:
        stored = store.main_samples.select(*INPUT_KEY, before="answer_digest").collect()
        both = stored.join(
            rows.select(*INPUT_KEY, "answer_digest"), INPUT_KEY, maintain_order="left"
        )
        changed = both.filter(pl.col("before") != pl.col("answer_digest"))["id"]
        what = f"have another answer in {self._origin.files.location} now"
        recipe = store.manifest.recipe
        notes = component_notes(self._config.extract.components, recipe, store.manifest.model)
        notes += missing_context_notes(rows, recipe.capture)
        return [*notes, note_on_rows(changed, what)] if len(changed) else notes


@dataclass(frozen=True)
class StoredAnswers(AnswerSource):
    """The answers that a shard's rows have brought along from the other store."""

    def fetch(self, rows: pl.DataFrame, model: ModelSource, recipe: Recipe) -> list[KnownAnswer]:
        draws = _one_row_a_draw(rows)
        known = [KnownAnswer(*draw) for draw in draws.select(_DRAW_COLUMNS).iter_rows()]
        if not recipe.decoding.retokenize:
            return known
        prompts = cached_prompts(model, recipe.prompt)
        return [
            replace(each, prompt_ids=prompt_ids, response_ids=ids, retokenized=True)
            for each, (prompt_ids, ids) in zip(known, _tokenize(draws, prompts), strict=True)
        ]


def _tokenize(draws: pl.DataFrame, prompts: PromptBuilder) -> list[tuple[list[int], list[int]]]:
    """Tokenise each draw as a given answer, except that a model's own tags stay tokens."""
    tokenized = prompts.tokenize(draws)
    unescaped = replace(
        prompts, recipe=prompts.recipe.model_copy(update={"escape_control_tokens": False})
    )
    generated = draws["finish_reason"] != "given"
    answers = unescaped.tokenize(draws) if unescaped != prompts else tokenized
    return [
        (row.prompt_ids, (answer if is_generated else row).given_ids or [])
        for row, answer, is_generated in zip(tokenized, answers, generated, strict=True)
    ]


def _rows_with_draws(origin: Snapshot, ids: pl.Series) -> pl.DataFrame:
    samples = origin.samples.filter(pl.col("id").is_in(ids.implode()))
    has_flag = "retokenized" in samples.collect_schema()
    samples = samples.with_columns(retokenized=pl.col("retokenized") if has_flag else False)
    draws = samples.group_by("id").agg(pl.struct(_DRAW_COLUMNS).alias(_DRAWS))
    optional = pl.selectors.by_name(OPTIONAL_INPUTS, require_all=False)
    rows = samples.filter(draw=0).select(*_ROW_COLUMNS, optional)
    return with_optional_inputs(rows.join(draws, "id", maintain_order="left").collect())


def _one_row_a_draw(rows: pl.DataFrame) -> pl.DataFrame:
    columns = "id", "question", "context", *OPTIONAL_INPUTS, _DRAWS
    return rows.select(columns).explode(_DRAWS).unnest(_DRAWS)


def _require_tokens_fit(
    draws: pl.DataFrame, prompts: PromptBuilder, recipe: Recipe, context_tokens: int
) -> None:
    context_tokens = usable_context(prompts, recipe, context_tokens)
    length = pl.col("prompt_ids").list.len() + _N_ANSWER_TOKENS
    if len(too_long := draws.filter(length > context_tokens)["id"].unique(maintain_order=True)):
        raise DataError(
            f"The model's context holds {context_tokens:,} tokens, too few for the prompt and "
            f"answer of these rows: {listed(too_long, 5)}; leave them out with --where."
        )


def _refuse_answer_settings(config: StoreConfig) -> None:
    """Refuse the settings that would decide a prompt, an answer or a label."""
    unwanted = [key for key in ExtractConfig.model_fields if key not in READING_SETTINGS]
    given = [key for key in unwanted if getattr(config.extract, key) is not None]
    given += [key for key in LabelConfig.model_fields if getattr(config.data, key) is not None]
    if given:
        raise ConfigError(
            f"The prompts, answers and labels are those of {config.data.from_store}, so "
            f"'{given[0]}' would have no effect; leave it out."
        )


def _prompt_for(prompt: PromptRecipe, info: ModelInfo, retokenize: bool) -> PromptRecipe:
    """Return the other store's prompt, as plain text if this model has no chat template."""
    if retokenize:
        # This model's template writes the prompt, and may open a thinking that an answer lacks.
        switch = info.thinking_switch or USUAL_THINKING_SWITCH
        prompt = prompt.model_copy(update={"thinking_switch": switch, "close_thinking": True})
    if not prompt.chat or info.has_chat_template:
        return prompt
    task = TASKS[prompt.task]
    is_default = task.chat is not None and prompt.template == task.chat.template
    plain = {"chat": False, "thinking": False, "escape_control_tokens": False}
    template = task.base.template if is_default else prompt.template
    return prompt.model_copy(update={**plain, "template": template})


def _stored_vocabulary(store: Snapshot) -> Vocabulary | None:
    """Return the vocabulary of a store's model. For an older store, its tokenizer has to tell."""
    manifest = store.manifest
    if manifest.model.vocabulary:
        return manifest.model.vocabulary
    model, folder = manifest.recipe.model, manifest.model_folder
    path = str(Path(store.files.location, folder).resolve()) if folder else model.name
    try:
        return vocabulary_of(load_tokenizer(ModelSource(path, model.revision)))
    except (ModelError, OSError):
        return None
