"""What an extraction will take of disk and memory, calculated from the model's sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import PurePosixPath

import polars as pl

from probestack.cluster.resources import RUNTIME_BYTES
from probestack.config.decoding import DECODERS, DEFAULT_DECODER
from probestack.config.experiment import StoreConfig
from probestack.config.extract import ExtractConfig
from probestack.data.questions import read_questions
from probestack.engine.requests import Budget
from probestack.errors import DataError, listed
from probestack.extract.decoder_probes import DecoderProbes, load_decoder_probes
from probestack.extract.drift import INPUT_KEY, drift_notes, with_digests
from probestack.extract.labelling import extraction_label_sets
from probestack.extract.recipe import native_dtype_here, resolve_recipe
from probestack.extract.worker import ExtractionJob
from probestack.models.prompts import PromptBuilder, require_fit
from probestack.models.source import ModelSource, find_model, load_tokenizer, read_model_info
from probestack.sites import TOKENS
from probestack.store import schema
from probestack.store.files import Files, files_at, path_from
from probestack.store.manifest import Manifest, create_store, find_manifest, require_vacant
from probestack.store.plans import claim_shards
from probestack.store.recipe import Recipe
from probestack.store.shards import Shard, ShardCommit, read_commits
from probestack.store.snapshot import Snapshot

_STORED_BYTES = 2
_MOST_SHARD_ROWS = 256
_MOST_SHARD_BYTES = 2**30
_TYPICAL_QUESTION_TOKENS = 64


@dataclass(frozen=True)
class Sizing:
    row_bytes: int
    """On disk, for a question. An upper bound with the `tokens` position."""
    shard_rows: int
    worker_bytes: int


def size_up(manifest: Manifest, settings: ExtractConfig) -> Sizing:
    recipe, facts = manifest.recipe, manifest.model
    capture, max_new_tokens = recipe.capture, recipe.decoding.max_new_tokens
    state = len(capture.layers) * sum(prod(facts.shapes[name]) for name in capture.components)
    states_per_row = sum(max_new_tokens if name == TOKENS else 1 for name in capture.positions)
    n_answers = 1 + recipe.decoding.samples
    row_bytes = (
        _STORED_BYTES * state * states_per_row * (n_answers if capture.sample_activations else 1)
    )
    shard_rows = settings.shard_size or max(
        1, min(_MOST_SHARD_ROWS, _MOST_SHARD_BYTES // row_bytes)
    )

    itemsize = 4 if recipe.model.dtype == "float32" else 2
    batch_rows = min(shard_rows * n_answers, settings.batch_size or Budget.rows)
    tokens = batch_rows * (_TYPICAL_QUESTION_TOKENS + max_new_tokens)
    cache = tokens * facts.cache_values_per_token * itemsize
    slots = min(Budget.slot_bytes, cache + batch_rows * (len(capture.positions) + 3) * state * 4)
    # Two shards in float32: one is written while the next is decoded.
    shards = 2 * 2 * shard_rows * row_bytes
    worker_bytes = facts.n_parameters * itemsize + slots + shards
    return Sizing(row_bytes, shard_rows, worker_bytes + RUNTIME_BYTES)


@dataclass(frozen=True)
class ExtractionPlan:
    config: StoreConfig
    files: Files
    manifest: Manifest
    source: ModelSource
    rows: pl.DataFrame
    """The rows that the store should hold, in input order."""
    n_lacking: int
    label_sets: tuple[str, ...]
    """The first is the one to train on."""
    sizing: Sizing
    notes: tuple[str, ...]
    probes: DecoderProbes | None

    @property
    def title(self) -> str:
        """Such as `SmolLM2-135M/facts`."""
        return f"{PurePosixPath(self.source.name).name}/{PurePosixPath(self.files.location).name}"

    @property
    def is_trained_on(self) -> bool:
        return "train" in (self.config.extract.splits or ["train"])

    @property
    def job(self) -> ExtractionJob:
        recipe, batch_size = self.manifest.recipe, self.config.extract.batch_size
        probe_fields = self.probes.decoder_fields if self.probes else {}
        return ExtractionJob(self.files.location, self.source, recipe, batch_size, probe_fields)

    def lacking(self, commits: dict[int, ShardCommit]) -> pl.DataFrame:
        return _lacking(self.rows, _stored_rows(Snapshot(self.files, self.manifest, commits)))

    def claim(self) -> list[Shard]:
        """Make the store if need be, and return the shards to extract, by number."""
        create_store(self.files, self.manifest)
        return claim_shards(self.files, self.manifest, self.lacking, self.sizing.shard_rows)


def plan_extraction(
    config: StoreConfig, default_dtype: Callable[[], str] = native_dtype_here
) -> ExtractionPlan:
    """Reads the questions and the model's settings; not its weights. Writes nothing."""
    probes = load_decoder_probes(config)
    files = files_at(config.out)
    stored = find_manifest(files)
    if stored is None:
        require_vacant(files)
    earlier = stored.recipe if stored else None
    questions = read_questions(config.data)
    source = find_model(config.model, earlier.model if earlier else None)
    same_model = stored is not None and stored.recipe.model.revision == source.revision
    facts = stored.model if stored and same_model else read_model_info(source)
    recipe = resolve_recipe(
        config,
        source,
        facts,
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
        model=facts,
        samples_schema={name: str(dtype) for name, dtype in schema.SAMPLES.items()},
        default_labels=label_sets[0],
        model_folder=path_from(files.location, source.path) if source.is_folder else None,
    )

    example_groups = [example.group for example in recipe.prompt.examples if example.group]
    rows = with_digests(questions.limited(without_groups=example_groups))
    if rows.is_empty():
        raise DataError("Every row serves as an example in the prompt; lower --shots.")
    rows = _of_splits(rows, config.extract.splits)
    in_store = _stored_rows(Snapshot(files, manifest, read_commits(files)))
    lacking = _lacking(rows, in_store)
    if len(lacking):
        prompter = PromptBuilder(recipe.prompt, load_tokenizer(source))
        require_fit(lacking, prompter, recipe, facts.context_tokens)
    notes = (*questions.notes, *drift_notes(in_store, rows, questions.rows["id"]))
    notes += probes.notes_for(recipe, rows) if probes else ()
    sizing = size_up(manifest, config.extract)
    return ExtractionPlan(
        config, files, manifest, source, rows, len(lacking), label_sets, sizing, notes, probes
    )


def _of_splits(rows: pl.DataFrame, splits: tuple[str, ...] | None) -> pl.DataFrame:
    if splits and (rows := rows.filter(pl.col("split").is_in(splits))).is_empty():
        raise DataError(f"No row is in the splits {listed(splits)}; raise any limit.")
    return rows


def _stored_rows(snapshot: Snapshot) -> pl.DataFrame:
    return snapshot.main_samples.select(INPUT_KEY).collect()


def _lacking(rows: pl.DataFrame, in_store: pl.DataFrame) -> pl.DataFrame:
    return rows.join(in_store, on="id", how="anti", maintain_order="left")


def require_suitable(rows: pl.DataFrame, recipe: Recipe) -> None:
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
