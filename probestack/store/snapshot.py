"""Read a store as it was at one moment. The stages and the public reader all work from this."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike

import numpy as np
import polars as pl

from probestack.errors import ProbestackWarning, StoreError, listed
from probestack.sites import TOKENS, ArrayName
from probestack.store import schema
from probestack.store.arrays import read_slice
from probestack.store.catalogue import Catalogue
from probestack.store.consistency import foreign_records, has_replaced_commits, repeating_shards
from probestack.store.files import Files, files_at
from probestack.store.labels import LabelSet, find_label_set, label_set_names, read_label_set
from probestack.store.manifest import MANIFEST, Manifest, find_manifest
from probestack.store.plans import PlannedShard, read_plans, shards_of
from probestack.store.runs import ProbeRun
from probestack.store.shards import SAMPLES_FILE, ShardCommit, read_commits, table_digest


@dataclass(frozen=True)
class Snapshot:
    """A store's manifest and the shards that were committed when it was opened.

    Shards that are committed later are not seen, so samples and activations always line up.
    """

    files: Files
    manifest: Manifest
    commits: dict[int, ShardCommit]
    planned: dict[int, PlannedShard] = field(init=False)

    def __post_init__(self) -> None:
        """Read the plans, and refuse a store that has been mixed with another."""
        plans = read_plans(self.files)
        for error in foreign_records(self.files, self.manifest, plans, self.commits):
            raise error
        object.__setattr__(self, "planned", shards_of(plans))

    @classmethod
    def open(cls, location: str | PathLike[str]) -> "Snapshot":
        files = files_at(location)
        if (manifest := find_manifest(files)) is None:
            raise no_store(files)
        return cls(files, manifest, read_commits(files))

    def reopened(self) -> "Snapshot":
        """Return a snapshot of the same store as it is now."""
        return Snapshot(self.files, self.manifest, read_commits(self.files))

    @cached_property
    def shards(self) -> list[ShardCommit]:
        """The committed shards that hold rows, in order."""
        return [shard for shard in self.commits.values() if not shard.is_withdrawal]

    @cached_property
    def catalogue(self) -> Catalogue:
        """The sites that the shards hold, and where each one is."""
        shards = {n: shard for n, shard in self.commits.items() if not shard.is_withdrawal}
        return Catalogue(self.files, self.manifest, shards)

    @property
    def arrays(self) -> dict[ArrayName, tuple[int, ...]]:
        """The arrays that the store holds for every row, each with its layers in order."""
        return self.catalogue.arrays

    @property
    def n_rows(self) -> int:
        return self.n_draws * sum(shard.rows for shard in self.shards)

    @property
    def n_draws(self) -> int:
        """The number of consecutive rows for each question: its main answer and its samples."""
        return 1 + self.manifest.recipe.decoding.samples

    @property
    def array_stride(self) -> int:
        """The step between rows with activations. It is 1 if sampled answers have them too."""
        return 1 if self.manifest.recipe.capture.sample_activations else self.n_draws

    @cached_property
    def unfinished(self) -> str | None:
        """A sentence that says what is missing, or None if every planned shard is committed."""
        missing = {n: shard.rows for n, shard in self.planned.items() if n not in self.commits}
        if self.commits and not missing:
            return None
        return (
            f"The store {self.files.location} is unfinished: it has {self.n_rows:,} of "
            f"{self.n_rows + self.n_draws * sum(missing.values()):,} rows "
            f"(shards missing: {listed(f'{number:05d}' for number in missing)})"
        )

    @cached_property
    def samples(self) -> pl.LazyFrame:
        """The rows of every shard. Reading them refuses a store in which a row is repeated."""
        with ThreadPoolExecutor() as pool:
            parts = list(pool.map(lambda s: s.scan_table(self.files, SAMPLES_FILE), self.shards))
        numbers = [number for number, shard in self.commits.items() if not shard.is_withdrawal]
        for error in repeating_shards(self.files, dict(zip(numbers, parts, strict=True))):
            raise error
        empty = pl.LazyFrame(schema={**schema.SAMPLES, "input": pl.Null})
        # The schemas may differ, because a growing question file may gain columns under `input`.
        return pl.concat([empty, *parts], how="diagonal_relaxed")

    @property
    def main_samples(self) -> pl.LazyFrame:
        return self.samples.filter(draw=0)

    def labelled(self, labels: str | None) -> pl.LazyFrame:
        """Return the samples with a label set's verdicts. The default set need not exist yet."""
        if labels is None:
            found = find_label_set(self.files, self.manifest.default_labels)
            if found is None and self.shards:
                warnings.warn(
                    f"The store's default labels, '{self.manifest.default_labels}', are not there, "
                    "so no row has a verdict; run `probestack label`, or finish the extraction.",
                    ProbestackWarning,
                    stacklevel=3,
                )
        else:
            found = read_label_set(self.files, labels)
        return self._with_verdicts(found)

    def labelled_for_run(self, labels: str) -> pl.LazyFrame:
        """Return the samples with the verdicts that a run reads. An empty name gives none."""
        return self.labelled(labels) if labels else self._with_verdicts(None)

    def _with_verdicts(self, labels: LabelSet | None) -> pl.LazyFrame:
        verdicts = labels.table if labels else pl.DataFrame(schema=schema.LABELS)
        joined = (name for name in schema.JOINED_VERDICT if name in verdicts.columns)
        return self.samples.join(
            verdicts.lazy().select(*schema.ANSWER_KEY, *joined),
            on=schema.ANSWER_KEY,
            how="left",
            maintain_order="left",
        )

    def labels_like(self, name: str) -> str:
        """Return `name` if the store has that label set, and otherwise the name of its default."""
        return name if name in label_set_names(self.files) else self.manifest.default_labels

    def require_model_of(self, other: "Snapshot") -> None:
        """Refuse to use the probes of `other` on this store if the models differ."""
        ours = self.manifest.recipe.model
        other.manifest.recipe.model.require_same(
            other.files.location, self.files.location, ours.revision
        )

    def source_digest(self, labels: str) -> str:
        """Return a hash that changes whenever an answer or its label does."""
        rows = self.labelled_for_run(labels)
        used = rows.select(*schema.ANSWER_KEY, "hallucinated", "^spans$")
        return table_digest(used.sort(schema.KEY).collect())

    def is_stale(self, run: ProbeRun) -> bool:
        """Return whether the answers or labels have changed since a run was trained."""
        gone = bool(run.spec.labels) and find_label_set(self.files, run.spec.labels) is None
        return gone or self.source_digest(run.spec.labels) != run.spec.source_digest

    def places_of(self, rows: pl.DataFrame) -> np.ndarray:
        """Return the indices of these rows in the store, matched by key and never by order."""
        index = self.samples.select(schema.ANSWER_KEY).with_row_index("place").collect()
        places = rows.join(index, on=schema.ANSWER_KEY, how="left", maintain_order="left")["place"]
        if places.has_nulls():
            raise StoreError(
                f"The store {self.files.location} no longer has {places.null_count():,} of the "
                "answers that this probe run uses; finish the extraction, or train again."
            )
        return places.to_numpy()

    def read(
        self,
        component: str,
        position: str,
        layers: list[int],
        heads: list[int] | None = None,
        rows: np.ndarray | None = None,
    ) -> np.ndarray:
        """Read the rows at these indices as float32 of shape (row or token, layer, *features).

        The features are `ModelInfo.shapes`, to which a narrower layer is padded with zeros.
        """
        rows = self._array_rows(rows)
        if position == TOKENS and rows is not None:
            rows = self._tokens_of(np.unique(rows).astype(np.int64))
        return self._read(component, position, layers, heads, rows)

    def _tokens_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices of these rows' tokens, at a cost that other rows do not add to."""
        lengths = self.answer_lengths[rows]
        n_skipped = self._answer_ends[rows] - lengths.cumsum()
        return np.arange(lengths.sum()) + n_skipped.repeat(lengths)

    @cached_property
    def _answer_ends(self) -> np.ndarray:
        return self.answer_lengths.cumsum()

    def read_after(
        self, component: str, n_tokens: int, layers: list[int], rows: np.ndarray
    ) -> np.ndarray:
        """Read each row's state after `n_tokens` answer tokens.

        A shorter answer gives the state after its last token, and an empty answer gives zeros.
        """
        lengths, rows = self.answer_lengths, rows // self.array_stride
        answered = lengths[rows] > 0
        tokens = (self._answer_ends - lengths + np.minimum(lengths, n_tokens) - 1)[rows[answered]]
        found = self._read(component, TOKENS, layers, None, tokens)
        values = np.zeros((len(rows), *found.shape[1:]), np.float32)
        values[answered] = found
        return values

    def _array_rows(self, rows: np.ndarray | None) -> np.ndarray | None:
        if self.array_stride == 1:
            return rows
        if rows is None or (rows % self.array_stride).any():
            raise StoreError(
                f"The sampled answers of {self.files.location} have no activations; choose the "
                'main answers with the condition "draw = 0", or extract with --sample-activations.'
            )
        return rows // self.array_stride

    @cached_property
    def _may_be_mixed(self) -> bool:
        """Whether a commit was overwritten, which copying one store over another always does."""
        return has_replaced_commits(self.files, self.commits)

    def _read(
        self,
        component: str,
        position: str,
        layers: list[int],
        heads: list[int] | None,
        rows: np.ndarray | None,
    ) -> np.ndarray:
        if self._may_be_mixed:
            # Repeated rows show only in the samples, and reading those checks for them.
            _ = self.samples
        array = ArrayName(component, position)
        if rows is None:
            rows = np.arange(self.array_lengths(position).sum())
        chunks = [self.catalogue.chunks(array, layer) for layer in layers]
        return read_slice(self.files, chunks, self.manifest.model.shapes[component], rows, heads)

    def array_lengths(self, position: str) -> np.ndarray:
        """Return how many rows, or for `tokens` how many tokens, each shard has in an array."""
        draws = self.n_draws // self.array_stride
        rows = np.array([draws * shard.rows for shard in self.shards], np.int64)
        if position != TOKENS or not len(rows):
            return rows
        return np.add.reduceat(self.answer_lengths, rows.cumsum() - rows)

    @cached_property
    def answer_lengths(self) -> np.ndarray:
        """The number of answer tokens in each row that has activations."""
        lengths = self.samples.select(pl.col("response_ids").list.len()).collect()
        return lengths.to_series().to_numpy()[:: self.array_stride].astype(np.int64)


def no_store(files: Files) -> StoreError:
    """Build the error for a location without a store, naming any stores inside it.

    It looks two folders down, which is where an experiment's stores lie below its `out`.
    """
    below = files.names("")[:20]
    below += [f"{name}/{inner}" for name in below for inner in files.names(name)[:20]]
    inside = [name for name in below if MANIFEST in files.names(name)]
    hint = f"the stores inside it are {listed(inside)}" if inside else "check the path"
    if "detector.json" in below:
        hint = "it is a detector, which `probestack ask` takes"
    return StoreError(f"There is no store at {files.location}; {hint}.")
