"""A probe run: every block as a Dask task. Only names travel; workers read the store themselves."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any
from uuid import uuid4

from distributed import Future, KilledWorker, as_completed

from probestack.cluster.demand import RUNTIME_BYTES, Demand
from probestack.cluster.factory import Cluster
from probestack.cluster.on_worker import compute, import_for_good, release
from probestack.config.cluster import ClusterConfig
from probestack.config.train import TrainConfig
from probestack.errors import PassingError, describe, may_pass
from probestack.progress import note, progress_bar
from probestack.store.commits import sweep
from probestack.store.manifest import MANIFEST
from probestack.store.reader import StoreLike, snapshots_of
from probestack.store.runs import ProbeRun
from probestack.store.snapshot import Snapshot
from probestack.train.features import batches, layer_bytes
from probestack.train.kinds import resolve_kinds
from probestack.train.sites import count_probes
from probestack.train.specs import begin_runs

# The layers as read, their training rows, their standardised copy, and temporaries.
_COPIES_OF_A_LAYER = 5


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
        workers: Local workers, by default one per GPU or core; or Slurm jobs.
        scheduler: "slurm", or the address of a running Dask scheduler, in place of local workers.
        settings: The keys of an experiment file's `[train]` table, such as `name`, `labels`,
            `components`, `positions`, `probe` and `where`. `probe` also takes an estimator.

    Returns:
        The run's name.
    """
    where = ClusterConfig.parse({"workers": workers, "scheduler": scheduler}, "train_probes")
    with Cluster(where) as cluster:
        return train_run(snapshots_of(store), TrainConfig.parse(settings, "train_probes"), cluster)


def train_run(
    snapshots: Sequence[Snapshot], config: TrainConfig, cluster: Cluster, may_grow: bool = False
) -> str:
    runs = begin_runs(snapshots, config, may_grow)
    if tasks := [(run, number) for run in runs for number in run.open_blocks()]:
        _train_blocks(snapshots, tasks, resolve_kinds(config.probe), cluster)
    else:
        note(f"The probe run '{runs[0].name}' is already trained.")
    if n_short := len(runs[0].metrics().filter(converged=False)):
        note(f"{n_short:,} probes did not converge; `converged` in the table `probes` says which.")
    sweep(snapshots[0].files, [run.folder for run in runs])
    return runs[0].name


def _train_blocks(
    snapshots: Sequence[Snapshot],
    tasks: Sequence[tuple[ProbeRun, int]],
    estimators: Mapping[str, Any],
    cluster: Cluster,
) -> None:
    manifest, sweep_id, (first, _) = snapshots[0].manifest, uuid4().hex, tasks[0]
    locations = tuple(snapshot.files.location for snapshot in snapshots)
    blocks = [run.spec.blocks[number] for run, number in tasks]
    n_rows = len(first.rows)
    largest = max(
        len(batches(manifest, block, n_rows)[0].layers) * layer_bytes(manifest, block, n_rows)
        for block in first.spec.blocks
        if block.layers
    )
    title, n_probes = f"Training '{first.name}'", count_probes(manifest, blocks)
    demand = Demand("train", len(tasks), RUNTIME_BYTES + _COPIES_OF_A_LAYER * largest)
    reading = [(locations[0], first.spec_path), *((other, MANIFEST) for other in locations[1:])]
    with (
        cluster.workers(demand, reading) as workers,
        progress_bar(title, n_probes, "probes") as advance,
    ):
        # A run's fused detectors come after its probes, since they read what those committed.
        for _, stage in groupby(enumerate(tasks), lambda task: _stage(*task[1])):
            futures = {
                workers.submit(
                    _train_block,
                    *(locations, run.name, sweep_id, number, estimators.get(blocks[index].kind)),
                    key=f"block-{index}-{sweep_id}",
                    priority=-index,
                ): blocks[index]
                for index, (run, number) in stage
            }
            for future in _finished(futures, workers.client.loop):
                advance(count_probes(manifest, [futures[future]]))


def _finished(futures: Iterable[Future[None]], loop: Any) -> Iterator[Future[None]]:
    """A mistake is raised at once; another fault when the other blocks are done."""
    faults: list[Exception] = []
    for future in as_completed(futures, loop=loop):
        try:
            future.result()
        except KilledWorker as error:
            faults.append(PassingError(f"A block of probes cannot be trained: {describe(error)}."))
        except Exception as error:
            if not may_pass(error):
                raise
            faults.append(error)
        else:
            yield future
    if faults:
        raise faults[0]


def _stage(run: ProbeRun, number: int) -> tuple[str, bool]:
    return run.name, bool(run.spec.blocks[number].layers)


def _train_block(*arguments: Any) -> None:
    # Imported on the worker: the driver has no use for the solvers.
    compute(import_for_good, "probestack.train.blocks")
    import torch

    from probestack.train.blocks import train_block

    release()
    if torch.get_num_threads() > 1:
        compute(train_block, *arguments)
    else:
        # A user's worker may have a thread for each core instead.
        train_block(*arguments)
