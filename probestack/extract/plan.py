"""Plan an extraction: resolve its recipe, check its rows, and find those that the store needs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath

import polars as pl

from probestack.config.decoding import DECODERS, DEFAULT_DECODER
from probestack.config.experiment import StoreConfig
from probestack.data.questions import READER_VERSION, read_questions
from probestack.errors import DataError, listed
from probestack.extract.components import component_notes
from probestack.extract.decoder_probes import DecoderProbes, load_decoder_probes
from probestack.extract.labelling import extraction_label_sets
from probestack.extract.notes import (
    INPUT_KEY,
    control_token_notes,
    drift_notes,
    edited_column_notes,
    leading_space_notes,
    with_digests,
)
from probestack.extract.recipe import native_dtype_here, resolve_recipe
from probestack.extract.sizing import Sizing, estimate_sizes
from probestack.extract.worker import ExtractionJob
from probestack.models.info import read_model_info
from probestack.models.prompts import PromptBuilder, require_fit
from probestack.models.source import ModelSource, find_model, load_tokenizer
from probestack.store import schema
from probestack.store.files import Files, files_at, path_from
from probestack.store.manifest import Manifest, create_store, find_manifest, require_vacant
from probestack.store.plans import claim_shards
from probestack.store.recipe import Recipe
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
    probes: DecoderProbes | None

    @property
    def title(self) -> str:
        """The store's short name in messages, such as `SmolLM2-135M/facts`."""
        return f"{PurePosixPath(self.source.name).name}/{PurePosixPath(self.files.location).name}"

    @property
    def is_trained_on(self) -> bool:
        return "train" in (self.config.extract.splits or ["train"])

    @property
    def job(self) -> ExtractionJob:
        recipe, settings = self.manifest.recipe, self.config.extract
        probe_fields = self.probes.decoder_fields if self.probes else {}
        return ExtractionJob(
            self.files.location,
            self.source,
            recipe,
            settings.batch_size,
            probe_fields,
            engine=settings.engine or "auto",
        )

    def missing_rows(self, commits: dict[int, ShardCommit]) -> pl.DataFrame:
        """Return the rows that these commits do not hold."""
        return _missing_rows(self.rows, _stored_rows(Snapshot(self.files, self.manifest, commits)))

    def claim(self) -> list[Shard]:
        """Make the store if need be, and return the shards to extract, by number."""
        create_store(self.files, self.manifest)
        return claim_shards(self.files, self.manifest, self.missing_rows, self.sizing.shard_rows)


def plan_extraction(
    config: StoreConfig, default_dtype: Callable[[], str] = native_dtype_here
) -> ExtractionPlan:
    """Plan an extraction from the questions and the model's configuration.

    This neither loads the weights nor writes anything.
    """
    probes = load_decoder_probes(config)
    files = files_at(config.out)
    stored = find_manifest(files)
    if stored is None:
        require_vacant(files)
    earlier = stored.recipe if stored else None
    reader_version = stored.reader_version if stored else READER_VERSION
    questions = read_questions(config.data, as_release_1=reader_version == 1)
    model = config.model.model_copy(update={"trust_remote_code": config.extract.trust_remote_code})
    source = find_model(model, earlier.model if earlier else None)
    same_model = stored is not None and stored.recipe.model.revision == source.revision
    info = stored.model if stored and same_model else read_model_info(source)
    recipe = resolve_recipe(
        config,
        source,
        info,
        questions.rows,
        earlier,
        default_dtype,
        probes.digest if probes else None,
    )
    require_suitable(questions.rows, recipe)
    label_sets = extraction_label_sets(config.data, recipe, questions.rows)
    if stored:
        stored.require_recipe(recipe, files.location)
    manifest = stored or Manifest.describe(
        recipe,
        model=info,
        samples_schema={name: str(dtype) for name, dtype in schema.SAMPLES.items()},
        default_labels=label_sets[0],
        model_folder=path_from(files.location, source.path) if source.is_folder else None,
        reader_version=reader_version,
    )

    example_groups = [example.group for example in recipe.prompt.examples if example.group]
    rows = with_digests(questions.limited(without_groups=example_groups))
    if rows.is_empty():
        raise DataError("Every row serves as an example in the prompt; lower --shots.")
    rows = _of_splits(rows, config.extract.splits)
    if stored is None and (made := find_manifest(files)):
        # Another run has made the store while this one was planning.
        made.require_recipe(recipe, files.location)
    snapshot = Snapshot(files, manifest, read_commits(files))
    in_store = _stored_rows(snapshot)
    missing = _missing_rows(rows, in_store)
    notes = [*questions.notes, *drift_notes(in_store, rows, questions.rows["id"])]
    notes += edited_column_notes(snapshot, rows)
    if len(missing):
        prompts = PromptBuilder(recipe.prompt, load_tokenizer(source))
        require_fit(missing, prompts, recipe, info.context_tokens)
        notes += control_token_notes(missing, prompts)
    notes += component_notes(config.extract.components, recipe.capture, info)
    notes += leading_space_notes(rows, recipe)
    notes += probes.notes_for(recipe, rows) if probes else ()
    sizing = estimate_sizes(manifest, config.extract)
    return ExtractionPlan(
        config, files, manifest, source, rows, len(missing), label_sets, sizing, (*notes,), probes
    )


def _of_splits(rows: pl.DataFrame, splits: tuple[str, ...] | None) -> pl.DataFrame:
    if splits and (rows := rows.filter(pl.col("split").is_in(splits))).is_empty():
        raise DataError(f"No row is in the splits {listed(splits)}; raise any limit.")
    return rows


def _stored_rows(snapshot: Snapshot) -> pl.DataFrame:
    return snapshot.main_samples.select(INPUT_KEY).collect()


def _missing_rows(rows: pl.DataFrame, in_store: pl.DataFrame) -> pl.DataFrame:
    return rows.join(in_store, on="id", how="anti", maintain_order="left")


def require_suitable(rows: pl.DataFrame, recipe: Recipe) -> None:
    """Refuse rows that the recipe's decoder or samples cannot be used with."""
    name = recipe.decoding.decoder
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
