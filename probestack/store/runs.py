"""Store probe runs. A run is a spec with its rows, and blocks of probes committed one by one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import polars as pl
import safetensors.numpy
from pydantic import BeforeValidator, model_serializer

from probestack.config.train import TargetType
from probestack.errors import StoreError, listed
from probestack.sites import ArrayName
from probestack.store import schema
from probestack.store.commits import Attempt, Commit, check_name, commit, is_committed, record_path
from probestack.store.files import Files
from probestack.store.records import StoredFields, numbered_records
from probestack.store.strays import own_names, require_own

ROWS_FILE = "rows.parquet"
METRICS_FILE = "metrics.parquet"
PREDICTIONS_FILE = "predictions.parquet"
OUT_OF_FOLD_FILE = "out_of_fold.parquet"
WEIGHTS_FILE = "weights.safetensors"
RULE_FILE = "rule.json"


class ProbeBlock(StoredFields):
    """The probes of one kind at some layers of one array. A block is one task and one commit."""

    kind: str
    component: str
    position: str
    layers: tuple[int, ...]

    @property
    def array(self) -> ArrayName:
        return ArrayName(self.component, self.position)

    def at_layers(self, layers: Iterable[int]) -> "ProbeBlock":
        return self.model_copy(update={"layers": tuple(layers)})


class FusionBlock(StoredFields):
    """A fused detector, which is fitted to the scores that the run's probe blocks committed."""

    kind: str

    @model_serializer
    def _with_empty_site(self) -> dict[str, Any]:
        # The format gives every block the same keys, and a run's digest covers them.
        return {"kind": self.kind, "component": "", "position": "", "layers": []}


def _typed_block(block: Any) -> Any:
    """Parse a block of a stored spec, in which a block without layers is a fused detector."""
    if not isinstance(block, dict):
        return block
    return (ProbeBlock if block["layers"] else FusionBlock).model_validate(block)


Block = Annotated[ProbeBlock | FusionBlock, BeforeValidator(_typed_block)]


class Target(StoredFields):
    """What a run's probes predict, if that is not whether an answer is hallucinated."""

    name: str
    """The column, the SQL expression or the label set, as the user wrote it."""
    type: TargetType
    classes: tuple[str, ...] = ()
    """The classes that the training rows have. Of two, the second is the positive one."""

    def describe(self) -> str:
        """Name the target and its type, as in `the target 'topic' (4 classes)`."""
        form = {
            "binary": f"binary, {' against '.join(map(repr, reversed(self.classes)))}",
            "multiclass": f"multiclass, {len(self.classes)} classes",
            "number": "a number",
        }
        return f"the target '{self.name}' ({form[self.type]})"


def label_column(rows: pl.DataFrame) -> str:
    """Return the name of the column that a run with these rows predicts."""
    return "target_value" if "target_value" in rows.columns else "hallucinated"


class RunSpec(Commit):
    """The record that starts a run, and says what it will train."""

    digest: str
    """A hash of the settings, blocks, rows and labels. Equal digests mean the same work."""
    created: datetime
    labels: str
    """The label set that the run depends on. It is empty if a target's run reads none."""
    source_digest: str
    """A hash of the store's answers and their labels when the run began."""
    settings: dict[str, Any]
    blocks: tuple[Block, ...]
    other_stores: tuple[str, ...] = ()
    """The names of the stores that gave further training and validation rows."""
    companion_of: str | None = None
    """The name of the run that this one repeats on other splits, or on shuffled labels."""
    target: Target | None = None

    def describe_labels(self) -> str:
        """Say what the run predicts, and which label set it reads."""
        labels = f"the labels '{self.labels}'"
        if self.target is None:
            return labels
        return self.target.describe() + f" with {labels}" * bool(self.labels)

    @property
    def probe_blocks(self) -> dict[int, ProbeBlock]:
        """The blocks of probes, by their number in the run."""
        return {n: block for n, block in enumerate(self.blocks) if isinstance(block, ProbeBlock)}

    @property
    def fusion_blocks(self) -> dict[int, FusionBlock]:
        """The fused detectors, by their number in the run."""
        return {n: block for n, block in enumerate(self.blocks) if isinstance(block, FusionBlock)}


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

    def read_file(self, number: int, name: str) -> bytes:
        return self._commit(number).read_file(self.files, name)

    def weights(self, number: int) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self.read_file(number, WEIGHTS_FILE))

    def write_block(self, number: int, probes: pl.DataFrame, files: Mapping[str, bytes]) -> bool:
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


def main_runs(files: Files) -> list[ProbeRun]:
    """Return the runs that are not repeats or shuffles of another, oldest first."""
    return [run for run in all_runs(files) if run.spec.companion_of is None]


def detection_runs(files: Files) -> list[ProbeRun]:
    """Return the main runs that have no target, oldest first. Only these are ever a default."""
    return [run for run in main_runs(files) if run.spec.target is None]


def require_detection_run(run: ProbeRun, user: str) -> ProbeRun:
    """Return the run, unless it has a target. `user` names what needs the run."""
    if run.spec.target:
        raise StoreError(
            f"The probe run '{run.name}' predicts {run.spec.target.describe()}, and {user} needs "
            "one that was trained without --target, to detect hallucinations; name such a run. "
            "`Store.probe_weights` returns this run's linear probes."
        )
    return run


def finished_run(files: Files, name: str | None) -> ProbeRun:
    """Return the named run, or by default the newest finished one. Refuse an unfinished run."""
    if name is None:
        runs = detection_runs(files)
        run = next((run for run in reversed(runs) if not run.open_blocks()), None)
        run = run or next(reversed(runs), None)
    else:
        run = find_run(files, name)
    if run is None and name is None:
        # The store's only run may have been renamed, and training again is not the remedy then.
        for folder in files.names("probes"):
            require_own(files, "probes", folder)
        if targeted := main_runs(files):
            raise StoreError(
                f"The store {files.location} has only probe runs with a target, which are never "
                f"the default; name one of {listed(run.name for run in targeted)} with --run, or "
                "train one without --target."
            )
    if run is None:
        wanted = "probe runs" if name is None else f"probe run '{name}'"
        others = f" (it has: {listed(run.name for run in main_runs(files))})" if name else ""
        raise StoreError(
            f"The store {files.location} has no {wanted}{others}; `probestack train` makes one."
        )
    if n_open := len(run.open_blocks()):
        raise StoreError(
            f"The probe run '{run.name}' lacks {n_open} of its {len(run.spec.blocks)} blocks; "
            "run the same training command again to finish it."
        )
    return run


def begin_run(files: Files, name: str, spec: RunSpec, rows: pl.DataFrame) -> ProbeRun:
    """Commit a run's spec, or join the run of that name if it is the same work."""

    def write(attempt: Attempt) -> RunSpec:
        columns = {**schema.RUN_ROWS, **(schema.TARGET_ROWS if spec.target else {})}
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
