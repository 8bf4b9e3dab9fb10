"""Plan an extraction: resolve its recipe, check its rows, and find those that the store needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import polars as pl

from probestack.config.experiment import StoreConfig
from probestack.config.extract import ModelConfig
from probestack.errors import DataError, listed
from probestack.extract.drift import INPUT_KEY, drift_notes, edited_column_notes
from probestack.extract.engine_needs import require_suitable_engine
from probestack.extract.from_store import StoreInput
from probestack.extract.inputs import ExtractionInput, QuestionInput, RowSurvey
from probestack.extract.known_answers import AnswerSource, cached_prompts
from probestack.extract.recipe import native_dtype_here
from probestack.extract.sizing import Sizing, estimate_sizes
from probestack.extract.vocabulary import vocabulary_of
from probestack.extract.worker import ExtractionJob
from probestack.models.info import read_model_info
from probestack.models.source import ModelSource
from probestack.models.stored import find_stored_model
from probestack.store import schema
from probestack.store.files import Files, files_at, path_from
from probestack.store.manifest import Manifest, create_store, find_manifest, require_vacant
from probestack.store.plans import claim_shards
from probestack.store.recipe import ModelRecipe
from probestack.store.shards import Shard, ShardCommit, read_commits
from probestack.store.snapshot import Snapshot


@dataclass(frozen=True)
class ExtractionPlan:
    """Everything that is known about an extraction before any weights are loaded."""

    config: StoreConfig
    files: Files
    manifest: Manifest
    source: ModelSource
    rows: pl.DataFrame
    """The rows that the store should hold, in input order."""
    n_missing: int
    """The number of those rows that the store does not hold yet."""
    label_sets: tuple[str, ...]
    """The names of the label sets to make. The first is the one to train on."""
    sizing: Sizing
    notes: tuple[str, ...]
    origin: ExtractionInput

    @property
    def title(self) -> str:
        """The store's short name in messages, such as `SmolLM2-135M/facts`."""
        return f"{PurePosixPath(self.source.name).name}/{PurePosixPath(self.files.location).name}"

    @property
    def is_trained_on(self) -> bool:
        return "train" in (self.config.extract.splits or ["train"])

    @property
    def training_labels(self) -> str:
        """The label set to train on. Where extraction makes none, `label` may have made it."""
        return (*self.label_sets, self.manifest.default_labels)[0]

    @property
    def labellers(self) -> tuple[str, ...]:
        """The label sets that are made here, and not copied from another store."""
        return () if self.config.data.from_store else self.label_sets

    @cached_property
    def answers(self) -> AnswerSource | None:
        """Where the answers come from, if the model does not generate them."""
        return self.origin.answers(self.source, self.manifest.recipe)

    @property
    def job(self) -> ExtractionJob:
        recipe, settings = self.manifest.recipe, self.config.extract
        probe_fields = self.origin.probes.decoder_fields if self.origin.probes else {}
        return ExtractionJob(
            self.files.location,
            self.source,
            recipe,
            settings.batch_size,
            probe_fields,
            engine=settings.engine or "auto",
            answers=self.answers,
        )

    def missing_rows(self, commits: dict[int, ShardCommit]) -> pl.DataFrame:
        """Return the rows that these commits do not hold."""
        return _missing_rows(self.rows, _stored_rows(Snapshot(self.files, self.manifest, commits)))

    def claim(self) -> list[Shard]:
        """Make the store if need be, and return the shards to extract, by number."""
        create_store(self.files, self.manifest)
        return claim_shards(self.files, self.manifest, self.missing_rows, self.sizing.shard_rows)


def plan_extraction(
    config: StoreConfig,
    default_dtype: Callable[[], str] = native_dtype_here,
    find_model: Callable[[ModelConfig, ModelRecipe | None], ModelSource] = find_stored_model,
) -> ExtractionPlan:
    """Plan an extraction from its input and the model's configuration.

    This neither loads the weights nor writes anything.
    """
    files = files_at(config.out)
    stored = find_manifest(files)
    if stored is None:
        require_vacant(files)
    origin = (StoreInput if config.data.from_store else QuestionInput)(config, stored)
    model = config.model.model_copy(update={"trust_remote_code": config.extract.trust_remote_code})
    source = find_model(model, stored.recipe.model if stored else None)
    same_model = stored is not None and stored.recipe.model.revision == source.revision
    info = stored.model if stored and same_model else read_model_info(source)
    recipe = origin.recipe(source, info, default_dtype)
    if stored:
        stored.require_recipe(recipe, files.location)
    given = origin.rows(recipe)
    manifest = stored or Manifest.describe(
        recipe,
        model=info.model_copy(
            update={"vocabulary": vocabulary_of(cached_prompts(source, recipe.prompt).tokenizer)}
        ),
        samples_schema={name: str(dtype) for name, dtype in schema.SAMPLES.items()},
        default_labels=given.default_labels,
        model_folder=path_from(files.location, source.path) if source.is_saved_here else None,
        reader_version=origin.reader_version,
    )

    rows = _of_splits(given.rows, config.extract.splits)
    if stored is None and (made := find_manifest(files)):
        # Another run has made the store while this one was planning.
        made.require_recipe(recipe, files.location)
    snapshot = Snapshot(files, manifest, read_commits(files))
    in_store = _stored_rows(snapshot)
    missing = _missing_rows(rows, in_store)
    notes = [*given.notes, *drift_notes(in_store, rows, given.all_ids)]
    notes += edited_column_notes(snapshot, rows)
    survey = RowSurvey()
    if len(missing):
        require_suitable_engine(source, recipe, config.extract.engine)
        survey = origin.survey(missing, cached_prompts(source, recipe.prompt), manifest)
    notes += survey.notes
    notes += origin.notes_on(rows, snapshot)
    return ExtractionPlan(
        config,
        files,
        manifest,
        source,
        rows,
        len(missing),
        given.label_sets,
        estimate_sizes(manifest, config.extract, survey.answer_tokens),
        (*notes,),
        origin,
    )


def _of_splits(rows: pl.DataFrame, splits: tuple[str, ...] | None) -> pl.DataFrame:
    if splits and (rows := rows.filter(pl.col("split").is_in(splits))).is_empty():
        raise DataError(f"No row is in the splits {listed(splits)}; raise any limit.")
    return rows


def _stored_rows(snapshot: Snapshot) -> pl.DataFrame:
    return snapshot.main_samples.select(INPUT_KEY).collect()


def _missing_rows(rows: pl.DataFrame, in_store: pl.DataFrame) -> pl.DataFrame:
    return rows.join(in_store, on="id", how="anti", maintain_order="left")
