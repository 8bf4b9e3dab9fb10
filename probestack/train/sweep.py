"""Train a probe run, with one task for each block. Workers read the activations themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from uuid import uuid4

from probestack.cluster.factory import open_cluster
from probestack.cluster.resources import RUNTIME_BYTES, ResourceRequest
from probestack.cluster.worker_state import compute, release
from probestack.cluster.workers import Cluster, ReportProgress, SharedFile, Task, Workers
from probestack.config.cluster import ClusterConfig
from probestack.config.train import TrainConfig
from probestack.errors import TransientError, describe, is_transient, is_worker_death
from probestack.methods.features import batches, layer_bytes
from probestack.progress import note, progress_bar
from probestack.store.commits import remove_losing_attempts
from probestack.store.heartbeat import heartbeat
from probestack.store.manifest import MANIFEST, Manifest
from probestack.store.reader import StoreLike, snapshots_of
from probestack.store.run_choice import finished_run
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.store.span_runs import is_span_run
from probestack.train.forerunners import find_original, forerunners
from probestack.train.kinds import resolve_kinds
from probestack.train.plan import begin_runs, count_probes

# A worker holds a layer as it was read, its training rows, a standardised copy, and temporaries.
_COPIES_OF_A_LAYER = 5
# The multinomial solver holds several arrays with a value for each C, class and row.
_BYTES_FOR_CLASSES = 2**29
# A span run holds one buffer of tokens and a shard's layer, however many tokens there are.
_BYTES_FOR_TOKENS = 3 * 2**29


def train_probes(
    store: StoreLike | Sequence[StoreLike],
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    **settings: Any,
) -> str:
    """Train a probe at each site of a store. An interrupted run resumes; a finished one is kept.

    Args:
        store: A store, or its path or URL. Given a list of stores of one model, the run is kept
            and tested in the first, and the others add their training and validation rows.
        workers: The number of local workers or Slurm jobs. By default there is a local worker for
            each GPU or core. With 1 and no scheduler, the work runs in the calling process.
        scheduler: "local", "in-process", "slurm", or the address of a running Dask scheduler.
        settings: The keys of an experiment file's `[train]` table, such as `name`, `labels`,
            `target`, `components`, `positions`, `probe`, `where` and `test_where`. `probe` also
            takes an estimator.

    Returns:
        The run's name.
    """
    where = ClusterConfig.parse({"workers": workers, "scheduler": scheduler}, "train_probes")
    snapshots, config = snapshots_of(store), TrainConfig.parse(settings, "train_probes")
    with open_cluster(where) as cluster, heartbeat([snapshots[0].files]):
        return train_run(snapshots, config, cluster)


def train_run(
    snapshots: Sequence[Snapshot], config: TrainConfig, cluster: Cluster, may_grow: bool = False
) -> str:
    """Train the blocks that the run and its companions lack, and return the run's name."""
    runs = begin_runs(snapshots, config, may_grow)
    note(f"The probe run '{runs[0].name}' uses {runs[0].spec.describe_labels()}.")
    earlier = {run.name: forerunners(snapshots[0], config, run) for run in runs}
    interrupted = {r.name: r for found in earlier.values() for r in found if r.open_blocks()}
    for name in interrupted:
        note(f"Also finishing the probe run '{name}', which began before sites were added.")
    # Those come first, so that their blocks are there to be copied.
    work = [*interrupted.values(), *runs]
    if tasks := _open_tasks(snapshots, work, earlier, resolve_kinds(config.probe)):
        snapshots[0].files.require_atomic_create()
        _run_tasks(snapshots, runs[0], tasks, cluster)
    else:
        note(f"The probe run '{runs[0].name}' is already trained.")
    _note_if_not_default(runs[0])
    if n_unconverged := len(runs[0].metrics().filter(converged=False)):
        note(
            f"{n_unconverged:,} probes did not converge; `converged` in the table `probes` "
            "says which."
        )
    remove_losing_attempts(snapshots[0].files, [run.folder for run in work])
    return runs[0].name


def _note_if_not_default(run: ProbeRun) -> None:
    if run.spec.target is None and (default := finished_run(run.files, None).name) != run.name:
        note(f"Other commands take the newer run '{default}', unless you pass --run {run.name}.")


@dataclass(frozen=True)
class BlockTask(Task[None]):
    """The task of training and committing one block of a run. It reports its probes at the end."""

    locations: tuple[str, ...]
    """The run's own store, followed by the other stores that it trains on."""
    run_name: str
    number: int
    call_id: str
    """The id of this sweep. A worker keeps the stores open for the tasks of one sweep."""
    n_probes: int
    is_fusion: bool
    estimator: Any = None
    """The scikit-learn classifier, if the block's kind is one."""
    original: tuple[str, int] | None = None
    """The run and the number of an equal block to copy, if sites were added since that run."""

    slow_import = "probestack.train.worker"

    @property
    def name(self) -> str:
        return f"block-{self.number}"

    def run(self, report: ReportProgress) -> None:
        # These are imported on the worker, because the driver does not need the solvers.
        import torch

        from probestack.train.worker import train_block

        release()
        arguments = self.locations, self.run_name, self.call_id, self.number
        if torch.get_num_threads() > 1:
            compute(train_block, *arguments, self.estimator, self.original)
        else:
            # A user's worker may have a thread for each core, and train several blocks at once.
            train_block(*arguments, self.estimator, self.original)
        report(self.n_probes)


def _open_tasks(
    snapshots: Sequence[Snapshot],
    runs: Sequence[ProbeRun],
    earlier: Mapping[str, Sequence[ProbeRun]],
    estimators: Mapping[str, Any],
) -> list[BlockTask]:
    locations, call_id = tuple(each.files.location for each in snapshots), uuid4().hex
    return [
        BlockTask(
            locations,
            run.name,
            number,
            call_id,
            n_probes=count_probes(snapshots[0].manifest, [run.spec.blocks[number]]),
            is_fusion=number in run.spec.fusion_blocks,
            estimator=estimators.get(run.spec.blocks[number].kind),
            original=find_original(run, number, earlier.get(run.name, ())),
        )
        for run in runs
        for number in run.open_blocks()
    ]


def _run_tasks(
    snapshots: Sequence[Snapshot], run: ProbeRun, tasks: Sequence[BlockTask], cluster: Cluster
) -> None:
    own, *others = snapshots
    request = ResourceRequest("train", len(tasks), _worker_bytes(own.manifest, run))
    shared = [SharedFile(own.files.location, run.spec_path)]
    shared += [SharedFile(other.files.location, MANIFEST) for other in others]
    n_probes = sum(task.n_probes for task in tasks)
    with (
        cluster.workers(request, shared) as workers,
        progress_bar(f"Training '{run.name}'", n_probes, "probes") as workers.on_progress,
    ):
        # A run's fused detectors come after its probes, since they read what those committed.
        for _, stage in groupby(tasks, lambda task: (task.run_name, task.is_fusion)):
            _run_stage(workers, list(stage))


def _worker_bytes(manifest: Manifest, run: ProbeRun) -> int:
    if is_span_run(run):
        return RUNTIME_BYTES + _BYTES_FOR_TOKENS
    n_rows = len(run.rows)
    largest_batch = max(
        len(batches(manifest, block, n_rows)[0].layers) * layer_bytes(manifest, block, n_rows)
        for block in run.spec.probe_blocks.values()
    )
    by_class = _BYTES_FOR_CLASSES if run.target_type == "multiclass" else 0
    return RUNTIME_BYTES + _COPIES_OF_A_LAYER * largest_batch + by_class


def _run_stage(workers: Workers, tasks: Sequence[BlockTask]) -> None:
    """Raise a permanent error at once, and a transient one when the other blocks are done."""
    errors = []
    for error in workers.run_all(tasks):
        if not is_transient(error):
            raise error
        errors.append(error)
    if errors and is_worker_death(errors[0]):
        raise TransientError(f"A block of probes cannot be trained: {describe(errors[0])}.")
    if errors:
        raise errors[0]
