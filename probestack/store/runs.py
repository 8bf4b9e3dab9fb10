"""Store probe runs. A run is a spec with its rows, and blocks of probes committed one by one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import safetensors.numpy

from probestack.config.train import TargetType
from probestack.errors import StoreError
from probestack.store import schema
from probestack.store.commits import Attempt, Commit, check_name, commit, is_committed, record_path
from probestack.store.files import Files
from probestack.store.records import numbered_records
from probestack.store.run_specs import RunSpec
from probestack.store.strays import own_names, require_own

ROWS_FILE = "rows.parquet"
METRICS_FILE = "metrics.parquet"
PREDICTIONS_FILE = "predictions.parquet"
OUT_OF_FOLD_FILE = "out_of_fold.parquet"
WEIGHTS_FILE = "weights.safetensors"
RULE_FILE = "rule.json"


def label_column(rows: pl.DataFrame) -> str:
    """Return the name of the column that a run with these rows predicts."""
    return "target_value" if "target_value" in rows.columns else "hallucinated"


def by_store(rows: pl.DataFrame, n_stores: int) -> list[pl.DataFrame]:
    """Divide a run's rows among its stores, of which its own is the first."""
    return [rows.filter(pl.col("store").eq_missing(n)) for n in (None, *range(n_stores - 1))]


@dataclass(frozen=True)
class ProbeRun:
    """A run in a store, which may be unfinished."""

    files: Files
    name: str
    spec: RunSpec

    @property
    def folder(self) -> str:
        return f"probes/{self.name}"

    @property
    def spec_path(self) -> str:
        return record_path(_spec_stem(self.name))

    @property
    def kinds(self) -> list[str]:
        """The kinds of probe that were asked for."""
        return self.spec.settings["probe"].split(",")

    def open_blocks(self) -> list[int]:
        """Return the numbers of the blocks that are not committed yet."""
        done = set(numbered_records(self.files, self.folder))
        return [number for number in range(len(self.spec.blocks)) if number not in done]

    @cached_property
    def all_rows(self) -> pl.DataFrame:
        """The rows that met the run's condition, with the splits and labels that it saw."""
        stored = self.spec.scan_table(self.files, ROWS_FILE)
        return pl.concat([pl.LazyFrame(schema=schema.RUN_ROWS), stored], how="diagonal").collect()

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The rows that the run uses: those with a label, in the order of the scores."""
        return self.all_rows.drop_nulls(label_column(self.all_rows))

    @property
    def target_type(self) -> TargetType:
        return self.spec.target.type if self.spec.target else "binary"

    @cached_property
    def labels(self) -> np.ndarray:
        """The label of each of `rows`: a boolean, the index of a class, or a number."""
        values = self.rows[label_column(self.rows)].to_numpy()
        return values.astype(bool) if self.target_type == "binary" else values

    def block_numbers(self, **wanted: str) -> list[int]:
        """List the committed blocks with the given `kind`, `component` or `position`."""
        return [
            number
            for number in numbered_records(self.files, self.folder)
            if number < len(self.spec.blocks)
            and all(getattr(self.spec.blocks[number], key, None) == wanted[key] for key in wanted)
        ]

    def places_in(self, split: str) -> np.ndarray:
        """Return the indices in `rows` of one split's rows."""
        return np.flatnonzero(self.rows["split"] == split)

    def _commit(self, number: int) -> Commit:
        return Commit.read(self.files, record_path(f"{self.folder}/{number:05d}"))

    def _table(self, name: str, columns: pl.Schema, numbers: Iterable[int]) -> pl.DataFrame:
        parts = [self._commit(number).scan_table(self.files, name) for number in numbers]
        return pl.concat([pl.LazyFrame(schema=columns), *parts], how="diagonal").collect()

    def metrics(self, **wanted: str) -> pl.DataFrame:
        """Read the metrics of the blocks with the given `kind`, `component` or `position`."""
        return self._table(METRICS_FILE, schema.METRICS, self.block_numbers(**wanted))

    def predictions(self) -> pl.DataFrame:
        """Read the predictions, with one row for each probe, in the order of `metrics`."""
        return self._table(PREDICTIONS_FILE, schema.PREDICTIONS, self.block_numbers())

    def block_metrics(self, number: int) -> pl.DataFrame:
        return self._table(METRICS_FILE, schema.METRICS, [number])

    def block_scores(self, number: int, file: str = PREDICTIONS_FILE) -> pl.DataFrame:
        return self._table(file, schema.PREDICTIONS, [number])

    def read_table(self, number: int, name: str) -> pl.DataFrame:
        return self._commit(number).scan_table(self.files, name).collect()

    def read_file(self, number: int, name: str) -> bytes:
        return self._commit(number).read_file(self.files, name)

    def weights(self, number: int) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self.read_file(number, WEIGHTS_FILE))

    def write_block(
        self, number: int, probes: pl.DataFrame, files: Mapping[str, bytes | pl.DataFrame]
    ) -> bool:
        """Commit a block, and return False if it was committed already.

        `probes` has the columns of the metrics and predictions, and may have the scores
        `out_of_fold`. `files` holds the block's other files by name.
        """

        def write(attempt: Attempt) -> Commit:
            attempt.write_table(METRICS_FILE, schema.conform(probes, schema.METRICS))
            attempt.write_table(PREDICTIONS_FILE, schema.conform(probes, schema.PREDICTIONS))
            if "out_of_fold" in probes:
                out_of_fold = probes.with_columns(scores="out_of_fold", logits=None)
                attempt.write_table(
                    OUT_OF_FOLD_FILE, schema.conform(out_of_fold, schema.PREDICTIONS)
                )
            for name, data in files.items():
                if isinstance(data, pl.DataFrame):
                    attempt.write_table(name, data)
                else:
                    attempt.write(name, data)
            return Commit()

        return commit(self.files, f"{self.folder}/{number:05d}", write)


def weights_file(weights: Mapping[str, np.ndarray]) -> bytes:
    """Serialise named arrays in the safetensors format."""
    return safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in weights.items()})


def _spec_stem(name: str) -> str:
    return f"probes/{check_name(name, 'probe run')}/spec"


def find_run(files: Files, name: str) -> ProbeRun | None:
    """Read the run of this name, or return None if the store has none."""
    stem = _spec_stem(name)
    # Blocks without a spec mean that it was deleted, which reading it reports.
    if not is_committed(files, stem) and not numbered_records(files, f"probes/{name}"):
        return None
    require_own(files, "probes", name)
    return ProbeRun(files, name, RunSpec.read(files, record_path(stem)))


def all_runs(files: Files) -> list[ProbeRun]:
    """Return all runs, oldest first."""
    runs = filter(None, (find_run(files, name) for name in own_names(files, "probes")))
    return sorted(runs, key=lambda run: run.spec.created)


def begin_run(files: Files, name: str, spec: RunSpec, rows: pl.DataFrame) -> ProbeRun:
    """Commit a run's spec, or join the run of that name if it is the same work."""

    def write(attempt: Attempt) -> RunSpec:
        columns = {**schema.RUN_ROWS, **(schema.TARGET_ROWS if spec.target else {})}
        columns |= {"spans": schema.SPANS} if "spans" in rows.columns else {}
        attempt.write_table(ROWS_FILE, schema.conform(rows, pl.Schema(columns)))
        return spec

    if find_run(files, name) is None:
        commit(files, _spec_stem(name), write)
    run = ProbeRun(files, name, RunSpec.read(files, record_path(_spec_stem(name))))
    if run.spec.digest != spec.digest:
        changed = "other settings" if run.spec.settings != spec.settings else "other rows or labels"
        raise StoreError(
            f"The probe run '{name}' exists in {files.location} with {changed}, and runs are "
            "never overwritten; give another name, or none."
        )
    return run
