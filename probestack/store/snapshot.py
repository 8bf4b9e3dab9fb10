"""Read a store as it was at one moment. The stages and the public reader all work from this."""

import warnings
from collections import Counter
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
from probestack.store.labels import (
    LABELS_FILE,
    LabelsCommit,
    find_labels_commit,
    label_set_names,
    read_labels_commit,
    verdicts_digest,
)
from probestack.store.manifest import MANIFEST, Manifest, find_manifest
from probestack.store.outline import OUTLINE_FILE, scan_outlined
from probestack.store.plans import PlannedShard, read_plans, shards_of
from probestack.store.records import digest_of
from probestack.store.runs import ProbeRun
from probestack.store.samples import scan_samples
from probestack.store.shards import SAMPLES_FILE, ShardCommit, read_commits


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
        return list(self._numbered_shards.values())

    @cached_property
    def _numbered_shards(self) -> dict[int, ShardCommit]:
        return {n: shard for n, shard in self.commits.items() if not shard.is_withdrawal}

    @cached_property
    def shards_digest(self) -> str:
        """A hash that changes whenever the samples do, or their order."""
        return digest_of([shard.files[SAMPLES_FILE]["sha256"] for shard in self.shards])

    @cached_property
    def catalogue(self) -> Catalogue:
        """The sites that the shards hold, and where each one is."""
        return Catalogue(self.files, self.manifest, self._numbered_shards)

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
    def _scan(self) -> pl.LazyFrame:
        """The rows of every shard, of which some may be repeats."""
        return scan_samples(self.files, self.shards)

    @cached_property
    def _answers(self) -> pl.DataFrame:
        """The keys of all answers. Reading them refuses a store in which a row is repeated."""
        keys = self._scan.select(schema.ANSWER_KEY).collect()
        lengths = [self.n_draws * shard.rows for shard in self.shards]
        numbers = np.array(list(self._numbered_shards), np.int64).repeat(lengths)
        for error in repeating_shards(self.files, keys.with_columns(shard=numbers)):
            raise error
        return keys

    @property
    def samples(self) -> pl.LazyFrame:
        """The rows of every shard. Reading them refuses a store in which a row is repeated."""
        _ = self._answers
        return self._scan

    @property
    def main_samples(self) -> pl.LazyFrame:
        return self.samples.filter(draw=0)

    def counts(self, column: str) -> Counter[str]:
        """Count the main answers that have each value of one of the `COUNTED` columns."""
        if not all(column in shard.counts for shard in self.shards):
            found = self.main_samples.drop_nulls(column).group_by(column).len().collect()
            return Counter(dict(found.rows()))
        self._refuse_mixture()
        total = Counter[str]()
        for shard in self.shards:
            total.update(shard.counts[column])
        return total

    def labelled(self, labels: str | None) -> pl.LazyFrame:
        """Return the samples with a label set's verdicts. The default set need not exist yet."""
        return self._with_verdicts(self._find_labels(labels))

    def labelled_on_demand(self, labels: str | None) -> pl.LazyFrame:
        """Return the same as `labelled`, but read the shards only when a query needs them.

        A damaged shard then shows as a failure of that query.
        """
        found = self._find_labels(labels)
        if not (found and self._lines_up(found) and OUTLINE_FILE in found.files):
            return self._with_verdicts(found)
        samples = scan_outlined(found.scan_table(self.files, OUTLINE_FILE), lambda: self._scan)
        return pl.concat([samples, self._verdicts(found)], how="horizontal")

    def _lines_up(self, labels: LabelsCommit) -> bool:
        return labels.shards_digest == self.shards_digest

    def _find_labels(self, labels: str | None) -> LabelsCommit | None:
        if labels is not None:
            return read_labels_commit(self.files, labels)
        found = find_labels_commit(self.files, self.manifest.default_labels)
        if found is None and self.shards:
            warnings.warn(
                f"The store's default labels, '{self.manifest.default_labels}', are not there, "
                "so no row has a verdict; run `probestack label`, or finish the extraction.",
                ProbestackWarning,
                stacklevel=4,
            )
        return found

    def labelled_for_run(self, labels: str) -> pl.LazyFrame:
        """Return the samples with the verdicts that a run reads. An empty name gives none."""
        return self.labelled(labels) if labels else self._with_verdicts(None)

    def main_verdicts(self, labels: str) -> pl.LazyFrame:
        """Return the columns that a label set adds to the main answers."""
        return self._verdicts(read_labels_commit(self.files, labels)).gather_every(self.n_draws)

    def _with_verdicts(self, labels: LabelsCommit | None) -> pl.LazyFrame:
        return pl.concat([self._scan, self._verdicts(labels)], how="horizontal")

    def _verdicts(self, labels: LabelsCommit | None) -> pl.LazyFrame:
        """Return the columns that a version of a label set adds to the samples, row for row."""
        if labels is None:
            table = pl.LazyFrame(schema=schema.LABELS)
        else:
            table = labels.scan_table(self.files, LABELS_FILE)
        if labels and self._lines_up(labels):
            # The labeller read these very shards, and so no row of them is repeated either.
            table = table.head(self.n_rows)
        else:
            table = self._answers.lazy().join(
                table, schema.ANSWER_KEY, "left", maintain_order="left"
            )
        return table.select(schema.VERDICT_COLUMNS)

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
        found = find_labels_commit(self.files, labels) if labels else None
        if found and self._lines_up(found):
            return found.source_digest
        return verdicts_digest(self.labelled_for_run(labels))

    def is_stale(self, run: ProbeRun) -> bool:
        """Return whether the answers or labels have changed since a run was trained."""
        gone = bool(run.spec.labels) and find_labels_commit(self.files, run.spec.labels) is None
        return gone or self.source_digest(run.spec.labels) != run.spec.source_digest

    def places_of(self, rows: pl.DataFrame) -> np.ndarray:
        """Return the indices of these rows in the store, matched by key and never by order."""
        index = self._answers.with_row_index("place")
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
        keep_half: bool = False,
    ) -> np.ndarray:
        """Read the rows at these indices as float32 of shape (row or token, layer, *features).

        The features are `ModelInfo.shapes`, to which a narrower layer is padded with zeros. With
        `keep_half`, values that are stored as float16 stay so.
        """
        rows = self._array_rows(rows)
        if position == TOKENS and rows is not None:
            rows = self._tokens_of(np.unique(rows).astype(np.int64))
        return self._read(component, position, layers, heads, rows, keep_half)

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

    def _refuse_mixture(self) -> None:
        if self._may_be_mixed:
            # Repeated rows show only in the samples, and reading those checks for them.
            _ = self.samples

    def _read(
        self,
        component: str,
        position: str,
        layers: list[int],
        heads: list[int] | None,
        rows: np.ndarray | None,
        keep_half: bool = False,
    ) -> np.ndarray:
        self._refuse_mixture()
        array = ArrayName(component, position)
        if rows is None:
            rows = np.arange(self.array_lengths(position).sum())
        chunks = [self.catalogue.chunks(array, layer) for layer in layers]
        shape = self.manifest.model.shapes[component]
        return read_slice(self.files, chunks, shape, rows, heads, keep_half)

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
