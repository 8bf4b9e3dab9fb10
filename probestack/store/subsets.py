"""Choose some of a store's questions and sites, and read them a new shard at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod

import numpy as np
import polars as pl

from probestack.config.copying import CopyConfig
from probestack.config.extract import layer_numbers
from probestack.errors import ConfigError, StoreError
from probestack.sites import TOKENS, ArrayName, as_stored
from probestack.store import schema
from probestack.store.arrays import Chunk, read_slice
from probestack.store.captures import Sites
from probestack.store.catalogue import describe_layers, describe_sites
from probestack.store.shards import SAMPLES_FILE
from probestack.store.snapshot import Snapshot
from probestack.store.sql import matching_rows

_MAX_SHARD_ROWS = 256
_MAX_ARRAY_VALUES = 2**26
"""The most values in one array of a new shard, unless one question has more."""


def chosen_questions(snapshot: Snapshot, config: CopyConfig) -> np.ndarray:
    """Return the indices of the questions whose main answer meets the condition."""
    questions = np.arange(snapshot.n_rows // snapshot.n_draws)
    if config.where is not None:
        found = matching_rows(snapshot.labelled(config.labels).filter(draw=0), config.where)
        questions = questions[found]
    elif config.labels:
        raise ConfigError("Every label set is copied, and --labels only serves --where; omit it.")
    if not len(questions):
        condition = f" that meets the condition {config.where!r}" if config.where else ""
        raise StoreError(f"The store {snapshot.files.location} has no question{condition}.")
    return questions


def chosen_sites(snapshot: Snapshot, config: CopyConfig) -> Sites:
    """Return the store's sites among those named. Refuse a name that selects none of them."""
    span, n_layers = snapshot.catalogue.span, snapshot.manifest.model.n_layers
    layers = layer_numbers(config.layers or range(n_layers), n_layers)
    positions = as_stored(config.positions or span.positions)
    sites = {
        array: kept
        for array, held in snapshot.arrays.items()
        if array.component in (config.components or span.components)
        and array.position in positions
        and (kept := tuple(layer for layer in held if layer in layers))
    }
    found = {name for array in sites for name in array}
    named = *(config.components or ()), *(positions if config.positions else ())
    absent = [f"'{name}'" for name in named if name not in found]
    if config.layers and (others := set(layers).difference(*sites.values())):
        absent.insert(0, describe_layers(others))
    if absent:
        raise StoreError(
            f"The store {snapshot.files.location} lacks {absent[0]} among the chosen sites; it "
            f"has {describe_sites(snapshot.arrays)}."
        )
    return sites


class SubsetReader:
    """Reads the samples and arrays of any questions, given as ascending indices."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.chunks = cache(self._chunks)

    def _chunks(self, array: ArrayName, layer: int) -> tuple[list[Chunk], np.ndarray]:
        """Return a layer's chunks, and the first row or token of each."""
        chunks = self.snapshot.catalogue.chunks(array, layer)
        return chunks, np.cumsum([0, *(chunk.n_rows for chunk in chunks)])

    @cached_property
    def _shard_starts(self) -> np.ndarray:
        return np.cumsum([0, *(shard.rows for shard in self.snapshot.shards)])

    @cached_property
    def _starts(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each question begins in an array of rows, and in an array of tokens."""
        lengths = self.snapshot.answer_lengths
        step = self.snapshot.n_draws // self.snapshot.array_stride
        return np.arange(0, len(lengths) + 1, step), np.append(0, lengths.cumsum())[::step]

    def sizes(self, position: str, questions: np.ndarray) -> np.ndarray:
        """Return how many rows, or for `tokens` how many tokens, each question has in an array."""
        starts = self._starts[position == TOKENS]
        return starts[questions + 1] - starts[questions]

    def places(self, position: str, questions: np.ndarray) -> np.ndarray:
        """Return the indices of those rows or tokens."""
        sizes, starts = self.sizes(position, questions), self._starts[position == TOKENS]
        return np.arange(sizes.sum()) + (starts[questions] - sizes.cumsum() + sizes).repeat(sizes)

    def values(self, sites: Sites, questions: np.ndarray) -> list[np.ndarray]:
        """Return for each array the number of values that each question has in it."""
        shapes = self.snapshot.manifest.model.shapes
        return [
            self.sizes(position, questions) * len(layers) * prod(shapes[component])
            for (component, position), layers in sites.items()
        ]

    def shards(self, sites: Sites, questions: np.ndarray) -> list[np.ndarray]:
        """Divide questions into shards, each of whose arrays fits in memory."""
        starts, total = [0], 0
        for index, size in enumerate(np.max(self.values(sites, questions), axis=0).tolist()):
            n_rows = index - starts[-1]
            if n_rows == _MAX_SHARD_ROWS or (n_rows and total + size > _MAX_ARRAY_VALUES):
                starts.append(index)
                total = 0
            total += size
        return np.split(questions, starts[1:])

    def samples(self, questions: np.ndarray) -> pl.DataFrame:
        """Return every draw of the questions, with all the columns that their shards have."""
        snapshot, parts = self.snapshot, [pl.DataFrame(schema=schema.SAMPLES)]
        owners = np.searchsorted(self._shard_starts, questions, side="right") - 1
        for owner in np.unique(owners):
            first = snapshot.n_draws * (questions[owners == owner] - self._shard_starts[owner])
            table = snapshot.shards[owner].scan_table(snapshot.files, SAMPLES_FILE).collect()
            parts.append(table[np.add.outer(first, np.arange(snapshot.n_draws)).flatten()])
        return pl.concat(parts, how="diagonal_relaxed")


@dataclass(frozen=True)
class LazyArrays(Mapping[ArrayName, np.ndarray]):
    """The arrays of some questions. Each is read when it is asked for, and is not kept."""

    reader: SubsetReader
    sites: Sites
    questions: np.ndarray

    def __iter__(self) -> Iterator[ArrayName]:
        return iter(self.sites)

    def __len__(self) -> int:
        return len(self.sites)

    def __getitem__(self, array: ArrayName) -> np.ndarray:
        snapshot, layers = self.reader.snapshot, self.sites[array]
        shape = snapshot.manifest.model.shapes[array.component]
        places = self.reader.places(array.position, self.questions)
        values = np.empty((len(places), len(layers), *shape), np.float32)
        for index, layer in enumerate(layers if len(places) else ()):
            chunks, starts = self.reader.chunks(array, layer)
            first, last = np.searchsorted(starts, places[[0, -1]], side="right") - 1
            some, rows = chunks[first : last + 1], places - starts[first]
            values[:, index] = read_slice(snapshot.files, [some], shape, rows)[:, 0]
        return values
