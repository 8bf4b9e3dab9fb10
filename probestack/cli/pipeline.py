"""The commands that add to a store."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from probestack.cli.flags import (
    ClusterFlags,
    ExtractFlags,
    LabelFlags,
    ReadFlags,
    SchedulerFlags,
    ScoreFlags,
    Switch,
    TrainFlags,
    with_new_lines,
)
from probestack.config.cluster import ClusterConfig, SchedulerConfig, WorkerConfig
from probestack.config.data import ReadOptions
from probestack.config.experiment import DatasetConfig, Experiment, StoreConfig
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.config.labels import LabelConfig, UncertaintyConfig
from probestack.config.train import TrainConfig
from probestack.errors import ConfigError
from probestack.progress import note


def run(
    experiment: Path,
    /,
    *,
    out: str | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    dry_run: Switch = False,
) -> None:
    """Extract, label, train and evaluate each model on each data set, and write a report.

    Args:
        experiment: An experiment file, in TOML.
        out: Folder or s3:// URL for the stores, in place of the file's.
        scheduler: local, slurm, or the address of a Dask scheduler, in place of the file's.
        workers: Local workers or Slurm jobs, in place of the file's.
        dry_run: Only say what the run would do, and what it would take.
    """
    config = _read(experiment, out, scheduler, workers)
    from probestack.flows.experiment import run_experiment

    for evaluation in run_experiment(config, dry_run=dry_run):
        print(f"\n{evaluation}")


def deploy(
    experiment: Path,
    /,
    *,
    cron: str | None = None,
    timezone: str | None = None,
    name: str | None = None,
    work_pool: str | None = None,
    out: str | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
) -> None:
    """Register an experiment with your Prefect server, to run on a schedule or on demand.

    Args:
        experiment: An experiment file, in TOML. After changing it, deploy again.
        cron: A schedule, such as "0 3 * * *". Without one, it runs only on demand.
        timezone: Of the schedule, such as Europe/London. By default UTC.
        name: Of the deployment. By default the file's.
        work_pool: The pool whose workers start its runs. Without one, this command stays and does.
        out: Folder or s3:// URL for the stores, in place of the file's.
        scheduler: local, slurm, or the address of a Dask scheduler, in place of the file's.
        workers: Local workers or Slurm jobs, in place of the file's.
    """
    config = _read(experiment, out, scheduler, workers)
    from probestack.flows.deploy import deploy_experiment

    deploy_experiment(config, name or experiment.stem, cron, timezone, work_pool)


def _read(path: Path, out: str | None, scheduler: str | None, workers: int | None) -> Experiment:
    experiment = Experiment.read(path, **({"out": out} if out else {}))
    return experiment.with_cluster(scheduler=scheduler, workers=workers)


def extract(
    *,
    model: str,
    data: str,
    out: str,
    limit: int | None = None,
    revision: str | None = None,
    dry_run: Switch = False,
    settings: ExtractFlags = ExtractConfig(),
    reading: ReadFlags = ReadOptions(),
    labelling: LabelFlags = LabelConfig(),
    cluster: ClusterFlags = WorkerConfig(),
) -> None:
    """Run a model over questions, and store its answers, activations and labels.

    Args:
        model: A hub id or a folder.
        data: A file, a hub id, or a preset: triviaqa, nq or strategyqa.
        out: The store: a folder or an s3:// URL. Rows that it has are not redone.
        limit: Use only the first rows.
        revision: A hub branch, tag or commit of the model.
        dry_run: Only say what the extraction would do, and what it would take.
    """
    questions = {"path": data, "limit": limit, **reading.model_dump(), **labelling.model_dump()}
    chosen = ModelConfig.parse({"name": model, "revision": revision})
    cell = StoreConfig(chosen, DatasetConfig.parse(questions), with_new_lines(settings), out)
    from probestack.flows.extraction import run_extraction

    run_extraction(cell, ClusterConfig.of(cluster), dry_run)


def label(
    store: str,
    /,
    *,
    file: Annotated[Path | None, Parameter(name="--from")] = None,
    encoding: str | None = None,
    name: str | None = None,
    labelling: LabelFlags = LabelConfig(),
) -> None:
    """Add a label set to a store, without its model.

    Args:
        store: A folder or an s3:// URL.
        file: In place of a labeller: a table of verdicts, with the columns id and hallucinated.
        encoding: That file's encoding, if it is not UTF-8.
        name: Name of the label set. By default the labeller's, or the file's.
    """
    from probestack.labels.label_sets import apply_to_store, import_verdicts
    from probestack.store.labels import describe_labels
    from probestack.store.reader import open_store, snapshot_of

    snapshot = snapshot_of(open_store(store))
    if labelling.labeller and not file:
        labels = apply_to_store(snapshot, labelling.labeller, name, labelling)
    elif file and labelling == LabelConfig():
        labels = import_verdicts(snapshot, file, name, encoding)
    else:
        raise ConfigError("Give either --labeller NAME or --from FILE.")
    print(describe_labels(labels, snapshot.samples))


def score(store: str, /, *, settings: ScoreFlags = UncertaintyConfig()) -> None:
    """Score each question by its sampled answers: semantic entropy, SAR, SelfCheckGPT and more.

    Args:
        store: A folder or an s3:// URL, extracted with --samples.
    """
    from probestack.store.derived import describe_score
    from probestack.store.reader import open_store, snapshot_of
    from probestack.uncertainty.scoring import score_store

    for each in score_store(snapshot_of(open_store(store)), settings):
        print(describe_score(each))
    if settings == UncertaintyConfig():
        note("The other scores need helper models: name those, or pass --scores all.")


def train(
    store: str,
    /,
    *other_stores: str,
    settings: TrainFlags = TrainConfig(),
    cluster: SchedulerFlags = SchedulerConfig(),
) -> None:
    """Train a probe at each site of a store, without the model, and print the run's name.

    Args:
        store: A folder or an s3:// URL. The run is kept and tested there.
        other_stores: Stores of the same model, which add their training and validation rows.
    """
    from probestack.cluster.factory import open_cluster
    from probestack.store.reader import snapshots_of
    from probestack.train.sweep import train_run

    with open_cluster(ClusterConfig.of(cluster)) as workers:
        print(train_run(snapshots_of([store, *other_stores]), settings, workers))


COMMANDS = (run, deploy, extract, label, score, train)
