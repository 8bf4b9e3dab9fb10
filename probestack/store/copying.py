"""Write some of a store's questions and sites as a whole store of their own.

The copy is planned first and its shards come last, so it is unfinished until it has everything.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import polars as pl

from probestack.config.copying import CopyConfig
from probestack.errors import StoreError, listed
from probestack.progress import note, progress_bar, size_text
from probestack.store import schema
from probestack.store.arrays import STORED_BYTES, ArrayEntry, lossless, write_arrays
from probestack.store.captures import (
    AddedCapture,
    PartCommit,
    Sites,
    capture_folders,
    piece_folder,
    spec_path,
    write_part,
)
from probestack.store.catalogue import describe_sites, spanning, without
from probestack.store.commits import (
    Attempt,
    commit,
    is_committed,
    record_path,
    remove_losing_attempts,
)
from probestack.store.derived import read_scores, write_score
from probestack.store.files import Files, files_at, path_from
from probestack.store.heartbeat import heartbeat
from probestack.store.labels import label_set_names, read_label_set, write_label_set
from probestack.store.manifest import Manifest, create_store, find_manifest, require_vacant
from probestack.store.outputs import require_outside_stores
from probestack.store.plans import Plan, PlannedShard, plan_path, read_plans
from probestack.store.recipe import CaptureRecipe
from probestack.store.run_choice import main_runs
from probestack.store.shards import (
    SAMPLES_FILE,
    ShardCommit,
    count_values,
    rows_digest,
    shard_stem,
    versions_of,
)
from probestack.store.snapshot import Snapshot
from probestack.store.subsets import LazyArrays, SubsetReader, chosen_questions, chosen_sites


def copy_store(source: Snapshot, out: str, config: CopyConfig) -> Snapshot:
    """Copy the chosen part of a store, or finish an interrupted copy. Return the new store."""
    source.manifest.require_recipe(source.manifest.recipe, source.files.location)
    sites, questions = chosen_sites(source, config), chosen_questions(source, config)
    reader, files = SubsetReader(source), files_at(out)
    copy = _Copy(reader, files, sites, questions, _manifest(source, files, sites))
    _require_free_place(copy)
    for sentence in _left_out(source):
        note(sentence)
    copy.begin()
    with heartbeat([files]), progress_bar("Copying", len(questions), "questions") as advance:
        copy.write_tables()
        for number, some in enumerate(copy.shards):
            copy.write_shard(number, some)
            advance(len(some))
        remove_losing_attempts(files, ["", "plans", "commits", "shards", *capture_folders(files)])
    return Snapshot.open(out)


def _manifest(source: Snapshot, files: Files, sites: Sites) -> Manifest:
    """Return the store's manifest, with the sites of the copy's shards and the way to the model."""
    manifest, folder = source.manifest, source.manifest.model_folder
    recipe = manifest.recipe.model_copy(update={"capture": _shard_sites(manifest, sites)})
    model = folder and path_from(files.location, Path(source.files.location, folder).resolve())
    kept = manifest.model_dump(exclude={"format_version", "fingerprint", "recipe", "model"})
    return Manifest.describe(recipe, manifest.model, **kept | {"model_folder": model})


def _shard_sites(manifest: Manifest, sites: Sites) -> CaptureRecipe:
    """Choose the sites that go in the shards, which hold every combination of what they name."""
    own = manifest.recipe.capture
    if not (lost := without(manifest.arrays, sites)):
        return own
    span = spanning(without(manifest.arrays, lost) or sites)
    if without(manifest.arrays_of(span), sites):
        span = spanning(dict([next(iter(sites.items()))]))
    return span.model_copy(update={"sample_activations": own.sample_activations})


@dataclass(frozen=True)
class _Copy:
    reader: SubsetReader
    files: Files
    sites: Sites
    questions: np.ndarray
    manifest: Manifest

    @cached_property
    def shards(self) -> list[np.ndarray]:
        return self.reader.shards(self.sites, self.questions)

    @cached_property
    def plan(self) -> Plan:
        keys = self.reader.snapshot.main_samples.select("id", "input_digest").collect()
        shards = (PlannedShard(rows=len(s), digest=rows_digest(keys[s])) for s in self.shards)
        return Plan(shards=tuple(shards), manifest=self.manifest)

    @cached_property
    def captures(self) -> list[AddedCapture]:
        """The one capture that holds the sites which the shards do not, if there are any."""
        added = without(self.sites, self.manifest.arrays)
        return [AddedCapture.of_sites(self.manifest, added)] if added else []

    def begin(self) -> None:
        create_store(self.files, self.manifest)
        if not self.plan.create(self.files, plan_path(0)):
            raise _taken(self.files)
        for capture in self.captures:
            capture.create(self.files, spec_path(capture.folder))

    def write_tables(self) -> None:
        """Copy the newest version of each label set and score, for the chosen answers alone."""
        source = self.reader.snapshot
        answers = source.samples.select(schema.ANSWER_KEY).collect()
        answers = answers.filter(np.isin(np.arange(len(answers)) // source.n_draws, self.questions))

        def own(table: pl.DataFrame) -> pl.DataFrame:
            return table.join(answers, schema.ANSWER_KEY, "semi", maintain_order="left")

        for name in label_set_names(source.files):
            labels = read_label_set(source.files, name)
            write_label_set(self.files, replace(labels, table=own(labels.table)), answers.lazy())
        for score in read_scores(source.files):
            if len(table := own(score.table)):
                write_score(self.files, replace(score, table=table))

    def write_shard(self, number: int, questions: np.ndarray) -> None:
        stem = shard_stem(number)
        if not is_committed(self.files, stem):
            commit(self.files, stem, partial(self._shard, questions))
        shard = ShardCommit.read(self.files, record_path(stem))
        for capture in self.captures:
            if not is_committed(self.files, capture.part_stem(number)):
                write = partial(self._part, capture, shard, questions)
                write_part(self.files, capture, number, write)

    def _shard(self, questions: np.ndarray, attempt: Attempt) -> ShardCommit:
        attempt.write_table(SAMPLES_FILE, samples := self.reader.samples(questions))
        main_answers = samples.filter(draw=0)
        return ShardCommit(
            rows=len(questions),
            digest=rows_digest(main_answers),
            fingerprint=self.manifest.fingerprint,
            counts=count_values(main_answers),
            arrays=self._arrays(attempt, self.manifest.arrays, questions),
            versions=self._versions,
        )

    def _part(
        self, capture: AddedCapture, shard: ShardCommit, questions: np.ndarray, attempt: Attempt
    ) -> PartCommit:
        piece = self._arrays(attempt, capture.sites, questions, piece_folder(0))
        return PartCommit(
            capture=capture, shard_folder=shard.folder, pieces=(piece,), versions=self._versions
        )

    def _arrays(
        self, attempt: Attempt, sites: Sites, questions: np.ndarray, folder: str = ""
    ) -> dict[str, ArrayEntry]:
        lengths = self.reader.snapshot.answer_lengths[self.reader.places("last", questions)]
        arrays = LazyArrays(self.reader, sites, questions)
        return write_arrays(attempt, arrays, lengths, folder, narrow=lossless)

    @property
    def _versions(self) -> dict[str, str]:
        """The libraries that ran the model, and those that write the copy."""
        return self.reader.snapshot.shards[0].versions | versions_of()


def _require_free_place(copy: _Copy) -> None:
    """Refuse any place but an empty one or this very copy's, and a disk that is too small."""
    files, source = copy.files, copy.reader.snapshot.files
    place, origin = (
        each.location if "://" in each.location else os.path.realpath(each.location)
        for each in (files, source)
    )
    if f"{place}/".startswith(f"{origin}/"):
        raise StoreError(f"{files.location} is in the store that is copied; write to a new folder.")
    if "://" not in place:
        require_outside_stores(Path(place).parent)
    if (manifest := find_manifest(files)) is None:
        require_vacant(files)
        files.require_atomic_create()
        _require_disk(copy)
    elif manifest != copy.manifest or not _is_interrupted(copy):
        raise _taken(files)


def _is_interrupted(copy: _Copy) -> bool:
    begun, own = Snapshot.open(copy.files.location), [each.folder for each in copy.captures]
    plans: Sequence[Plan] = list(read_plans(copy.files).values())
    found = [each.spec.folder for each in begun.catalogue.captures]
    is_same = plans in ([], [copy.plan]) and (found == own or not (found or begun.commits))
    return is_same and bool(begun.unfinished or begun.catalogue.unfinished)


def _taken(files: Files) -> StoreError:
    return StoreError(f"There is a store at {files.location} already; write to a new folder.")


def _require_disk(copy: _Copy) -> None:
    needed = STORED_BYTES * int(np.sum(copy.reader.values(copy.sites, copy.questions)))
    if (free := copy.files.free_bytes()) is not None and needed > free:
        raise StoreError(
            f"The copy needs about {size_text(needed)} of disk, and only {size_text(free)} is free "
            f"at {copy.files.location}; free some, or choose fewer rows or sites."
        )


def _left_out(source: Snapshot) -> Iterator[str]:
    """Say what no copy holds, and what it holds of rows that were not chosen."""
    if runs := main_runs(source.files):
        yield f"Probe runs are not copied ({listed(run.name for run in runs)}); train on the copy."
    for capture in source.catalogue.captures:
        if not capture.spec.sites:
            yield f"{capture.spec.folder} is of a kind that cannot be read, and is not copied."
        elif capture.missing:
            yield f"The unfinished capture of {describe_sites(capture.spec.sites)} is not copied."
    if n_examples := sum(bool(each.group) for each in source.manifest.recipe.prompt.examples):
        yield f"The copy's prompts hold their {n_examples} examples from the training rows."
