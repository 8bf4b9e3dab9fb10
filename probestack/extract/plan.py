"""Planning an extraction: all that can be settled, or refused, before any work or any write."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import polars as pl

from probestack.config.experiment import Cell
from probestack.errors import DataError, listed
from probestack.extract.draws import require_suitable
from probestack.extract.drift import INPUT_KEY, drift_notes, with_digests
from probestack.extract.guide import Guide
from probestack.extract.limits import require_fit
from probestack.extract.models import ModelSource, find_model, load_tokenizer, model_facts
from probestack.extract.own_labels import extraction_label_sets
from probestack.extract.prompts import Prompter
from probestack.extract.questions.read import read_questions
from probestack.extract.recipe import native_dtype_here, resolve_recipe
from probestack.extract.sizing import Sizing, size_up
from probestack.extract.worker import ExtractionJob
from probestack.store import schema
from probestack.store.files import Files, files_at, path_from
from probestack.store.manifest import Manifest, create_store, find_manifest, require_vacant
from probestack.store.plans import claim_shards
from probestack.store.shards import ShardCommit, read_commits
from probestack.store.snapshot import Snapshot


@dataclass(frozen=True)
class ExtractionPlan:
    cell: Cell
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
    guide: Guide | None

    @property
    def title(self) -> str:
        """Such as `SmolLM2-135M/facts`."""
        return f"{PurePosixPath(self.source.name).name}/{PurePosixPath(self.files.location).name}"

    @property
    def is_trained_on(self) -> bool:
        return "train" in (self.cell.extract.splits or ["train"])

    @property
    def job(self) -> ExtractionJob:
        recipe, batch_size = self.manifest.recipe, self.cell.extract.batch_size
        guide = self.guide and replace(self.guide, seen_groups=frozenset())
        return ExtractionJob(self.files.location, self.source, recipe, batch_size, guide)

    def lacking(self, commits: dict[int, ShardCommit]) -> pl.DataFrame:
        return _lacking(self.rows, _stored_rows(Snapshot(self.files, self.manifest, commits)))

    def claim(self) -> dict[int, pl.DataFrame]:
        """Make the store if need be, and return the shards to extract, by number."""
        create_store(self.files, self.manifest)
        return claim_shards(self.files, self.manifest, self.lacking, self.sizing.shard_rows)


def plan_extraction(
    cell: Cell, default_dtype: Callable[[], str] = native_dtype_here, guide: Guide | None = None
) -> ExtractionPlan:
    """Reads the questions and the model's settings; not its weights. Writes nothing."""
    files = files_at(cell.out)
    stored = find_manifest(files)
    if stored is None:
        require_vacant(files)
    earlier = stored.recipe if stored else None
    questions = read_questions(cell.data)
    source = find_model(cell.model, earlier.model if earlier else None)
    same_model = stored is not None and stored.recipe.model.revision == source.revision
    facts = stored.model if stored and same_model else model_facts(source)
    recipe = resolve_recipe(
        cell.extract, source, facts, questions.rows, earlier, default_dtype, guide
    )
    require_suitable(questions.rows, recipe)
    label_sets = extraction_label_sets(cell.data, recipe, questions.rows)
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
    rows = _of_splits(rows, cell.extract.splits)
    in_store = _stored_rows(Snapshot(files, manifest, read_commits(files)))
    lacking = _lacking(rows, in_store)
    if len(lacking):
        prompter = Prompter(recipe.prompt, load_tokenizer(source))
        require_fit(lacking, prompter, recipe, facts.context_tokens)
    notes = (*questions.notes, *drift_notes(in_store, rows, questions.rows["id"]))
    notes += guide.notes_for(recipe, rows) if guide else ()
    sizing = size_up(manifest, cell.extract)
    return ExtractionPlan(
        cell, files, manifest, source, rows, len(lacking), label_sets, sizing, notes, guide
    )


def _of_splits(rows: pl.DataFrame, splits: tuple[str, ...] | None) -> pl.DataFrame:
    if splits and (rows := rows.filter(pl.col("split").is_in(splits))).is_empty():
        raise DataError(f"No row is in the splits {listed(splits)}; raise any limit.")
    return rows


def _stored_rows(snapshot: Snapshot) -> pl.DataFrame:
    return snapshot.main_samples.select(INPUT_KEY).collect()


def _lacking(rows: pl.DataFrame, in_store: pl.DataFrame) -> pl.DataFrame:
    return rows.join(in_store, on="id", how="anti", maintain_order="left")
