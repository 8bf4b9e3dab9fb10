"""Add a capture's sites to one shard on a worker, by having the model read the stored tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import ClassVar

import numpy as np
import polars as pl

from probestack.cluster.worker_state import call_releasing_locals, compute
from probestack.cluster.workers import ReportProgress, Task
from probestack.config.decoding import DECODERS
from probestack.engine.requests import Request
from probestack.errors import ModelError
from probestack.extract.worker import ExtractionJob, ShardTask, runner_for
from probestack.models.prompts import PROMPT_COLUMNS
from probestack.sites import TOKENS, Activations
from probestack.store.arrays import write_arrays
from probestack.store.captures import AddedCapture, PartCommit, Sites, piece_folder, write_part
from probestack.store.catalogue import spanning
from probestack.store.commits import Attempt, is_committed
from probestack.store.files import files_at
from probestack.store.manifest import Manifest
from probestack.store.recipe import DecodingRecipe, ModelInfo, Recipe
from probestack.store.shards import SAMPLES_FILE, ShardCommit, versions_of

_TOKEN_COLUMNS = "prompt_ids", "response_ids", "token_logprobs"
_PIECE_VALUES = 2**29
"""The most values that are held at once, unless one row has more. They take 1 GiB on disk."""


def is_steered(recipe: Recipe) -> bool:
    """Return whether the store's decoder changed the model's states."""
    return DECODERS[recipe.decoding.for_engine.decoder].steers


def replay_recipe(recipe: Recipe, sites: Sites) -> Recipe:
    """Return the recipe under which reading a store's tokens captures these sites.

    A decoder that only chose the tokens plays no part, so its probes and back end are not needed.
    """
    decoding = recipe.decoding
    if not is_steered(recipe):
        decoding = DecodingRecipe(max_new_tokens=decoding.max_new_tokens, stop=decoding.stop)
    return recipe.model_copy(update={"decoding": decoding, "capture": spanning(sites)})


def values_in_rows(model: ModelInfo, sites: Sites, answer_lengths: np.ndarray) -> np.ndarray:
    """Return how many values these sites have in each row, given its number of answer tokens."""
    counts = np.zeros(len(answer_lengths), np.int64)
    for (component, position), layers in sites.items():
        n_states = answer_lengths.astype(np.int64) if position == TOKENS else 1
        counts += n_states * len(layers) * prod(model.shapes[component])
    return counts


@dataclass(frozen=True)
class ReplayTask(Task[None]):
    """The task of committing one capture's part for one shard. It reports each row as it ends."""

    job: ExtractionJob
    manifest: Manifest
    capture: AddedCapture
    number: int
    shard: ShardCommit
    piece_values: int = _PIECE_VALUES

    slow_import: ClassVar[str] = ShardTask.slow_import

    @property
    def name(self) -> str:
        return f"capture-{self.number:05d}"

    def run(self, report: ReportProgress) -> None:
        files = files_at(self.job.location)
        rows = self.shard.scan_table(files, SAMPLES_FILE)
        if not self.manifest.recipe.capture.sample_activations:
            rows = rows.filter(draw=0)
        texts = pl.selectors.by_name(PROMPT_COLUMNS, require_all=False)
        tokens = rows.select(*_TOKEN_COLUMNS, texts).collect()
        if is_committed(files, self.capture.part_stem(self.number)):
            report(len(tokens))
            return
        job = replace(self.job, recipe=replay_recipe(self.manifest.recipe, self.capture.sites))
        # A commit would take an error in reading the weights for one in writing the store.
        for note in compute(_load, job):
            report(note)
        try:
            write_part(files, self.capture, self.number, partial(self._write, job, tokens, report))
        except FloatingPointError:
            raise ModelError(
                f"The model {job.source.name} gave infinite or undefined values in "
                f"{job.recipe.model.dtype} (shard {self.number:05d}); capture other sites, or "
                "extract to a new store with a wider --dtype."
            ) from None

    def _write(
        self, job: ExtractionJob, rows: pl.DataFrame, report: ReportProgress, attempt: Attempt
    ) -> PartCommit:
        lengths, pieces, drift = rows["response_ids"].list.len().to_numpy(), [], 0.0
        captured = self.manifest.arrays_of(job.recipe.capture)
        sizes = values_in_rows(self.manifest.model, captured, lengths)
        for number, span in enumerate(_runs_within(sizes, self.piece_values)):
            activations, piece_drift = call_releasing_locals(_read, job, rows[span], report)
            wanted = self._select(activations, captured)
            pieces.append(write_arrays(attempt, wanted, lengths[span], piece_folder(number)))
            drift += piece_drift
            # Otherwise this piece would stay in memory while the next is read.
            del activations, wanted
        return PartCommit(
            capture=self.capture,
            shard_folder=self.shard.folder,
            pieces=tuple(pieces),
            logprob_drift=drift / max(1, int(lengths.sum())),
            versions=versions_of("torch", "transformers"),
        )

    def _select(self, activations: Activations, captured: Sites) -> Activations:
        """Keep the capture's own sites. The engine gives every combination, stored ones too."""
        wanted = {}
        for array, layers in self.capture.sites.items():
            values, held = activations[array], captured[array]
            expected = (len(held), *self.manifest.model.shapes[array.component])
            if values.shape[1:] != expected:
                raise ModelError(
                    f"The model {self.job.source.name} now gives '{array.component}' the shape "
                    f"{values.shape[1:]}, and its store expects {expected}; use the version of "
                    "transformers that made the store."
                )
            wanted[array] = values if layers == held else values[:, [*map(held.index, layers)]]
        return wanted


def _runs_within(sizes: np.ndarray, limit: int) -> Iterator[slice]:
    """Split rows into runs whose sizes add up to at most `limit`, or that have just one row."""
    start, total = 0, 0
    for row, size in enumerate(sizes.tolist()):
        if row > start and total + size > limit:
            yield slice(start, row)
            start, total = row, 0
        total += size
    yield slice(start, len(sizes))


def _load(job: ExtractionJob) -> tuple[str, ...]:
    """Load the model, and return any notes on its speed."""
    return runner_for(job).notes


def _read(
    job: ExtractionJob, rows: pl.DataFrame, report: ReportProgress
) -> tuple[Activations, float]:
    """Return the rows' activations, and how far all their log-probabilities have moved in sum."""
    tokens, runner = rows.select(_TOKEN_COLUMNS).rows(), compute(runner_for, job)
    requests = [Request(prompt, ids, given_logprobs=stored) for prompt, ids, stored in tokens]
    generation = runner.generate(compute(runner.with_contexts, requests, rows), report)
    pairs = zip(generation.answers, rows["token_logprobs"].to_list(), strict=True)
    drift = sum(np.abs(np.subtract(answer.logprobs, stored)).sum() for answer, stored in pairs)
    if not np.isfinite(drift):
        raise FloatingPointError("log-probabilities are not finite")
    return generation.activations, float(drift)
