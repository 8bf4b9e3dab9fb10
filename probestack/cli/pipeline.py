"""Define the commands that add to a store."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from probestack.cli.flags import (
    IMPORTED_LABELS,
    LABELS,
    ClusterFlags,
    DecodingFlags,
    GeneratorFlags,
    HelperFlags,
    LabelFlags,
    PromptFlags,
    ReadFlags,
    SchedulerFlags,
    ScoreFlags,
    Switch,
    TrainFlags,
    with_new_lines,
)
from probestack.config.cluster import (
    ClusterConfig,
    ModelWorkerConfig,
    SchedulerConfig,
    WorkerConfig,
)
from probestack.config.data import OffsetFormat, ReadOptions
from probestack.config.decoding import DecodingConfig
from probestack.config.experiment import DatasetConfig, Experiment, StoreConfig
from probestack.config.extract import (
    EngineName,
    ExtractConfig,
    GeneratorConfig,
    ModelConfig,
    PromptAndCaptureConfig,
)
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
    engine: EngineName | None = None,
    trust_remote_code: bool | None = None,
    dry_run: Switch = False,
) -> None:
    """Extract, label, train and evaluate each model on each data set, and write a report.

    Example:

    ```sh
    probestack run experiment.toml --dry-run
    probestack run experiment.toml --out runs/study
    ```

    Args:
        experiment: The experiment file, in TOML.
        out: Write the stores under this folder or s3:// URL, instead of the file's.
        scheduler: Override the file's scheduler with local, in-process, slurm or a Dask address.
        workers: Use this many local workers or Slurm jobs, instead of the file's number.
        engine: Run every model with this back end, instead of the file's.
        trust_remote_code: Run the Python code that comes with each model. Read that code first.
        dry_run: Only print what the run would do, and the disk and memory that it would need.
    """
    config = _read(experiment, out, scheduler, workers)
    config = config.with_extraction(engine=engine, trust_remote_code=trust_remote_code)
    from probestack.flows.run import run_experiment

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

    Example:

    ```sh
    probestack deploy experiment.toml --cron "0 3 * * *"
    ```

    Args:
        experiment: The experiment file, in TOML. After changing it, deploy again.
        cron: Run on this schedule, such as `0 3 * * *`. Without one, it runs only on demand.
        timezone: Read the schedule in this time zone, such as Europe/London. The default is UTC.
        name: Give the deployment this name. The default is the file's name.
        work_pool: Have this pool's workers start the runs. Without a pool, this command keeps
            running and starts them itself.
        out: Write the stores under this folder or s3:// URL, instead of the file's.
        scheduler: Override the file's scheduler with local, in-process, slurm or a Dask address.
        workers: Use this many local workers or Slurm jobs, instead of the file's number.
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
    data: str | None = None,
    out: str,
    limit: int | None = None,
    dry_run: Switch = False,
    revision: str | None = None,
    from_store: Annotated[str | None, Parameter(name="--from")] = None,
    prompting: PromptFlags = PromptAndCaptureConfig(),
    reading: ReadFlags = ReadOptions(),
    labelling: LabelFlags = LabelConfig(),
    server: GeneratorFlags = GeneratorConfig(),
    cluster: ClusterFlags = WorkerConfig(),
    decoding: DecodingFlags = DecodingConfig(),
) -> None:
    """Run a model over questions, and store its answers, activations and labels.

    Example:

    ```sh
    probestack extract --model HuggingFaceTB/SmolLM2-135M \\
        --data questions.csv --out runs/first --limit 500
    probestack extract --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --from runs/first --out runs/tuned
    ```

    Args:
        model: Load the model from this hub id or folder.
        data: Read the questions from this file, hub id or preset (triviaqa, nq or strategyqa).
        out: Write the store to this folder or s3:// URL. Rows that it already has are kept.
        limit: Use only this many rows, from the start.
        dry_run: Only print what would be done, and the disk and memory that it would need.
        revision: Load this hub branch, tag or commit of the model.
        from_store: In place of --data, have the model read the answers of this store, and keep its
            rows and its label sets.
    """
    if (data is None) == (from_store is None):
        raise ConfigError("Give either --data with the questions, or --from with a store.")
    questions = {"path": data, "from_store": from_store, "limit": limit}
    questions |= reading.model_dump() | labelling.model_dump()
    chosen = ModelConfig.parse({"name": model, "revision": revision})
    given = prompting.model_dump() | server.model_dump() | decoding.model_dump()
    settings = with_new_lines(ExtractConfig.parse(given))
    config = StoreConfig(chosen, DatasetConfig.parse(questions), settings, out)
    from probestack.flows.extraction import run_extraction

    run_extraction(config, ClusterConfig.of(cluster), dry_run)


def label(
    store: str,
    /,
    *,
    labelling: LabelFlags = LabelConfig(),
    name: Annotated[str | None, Parameter(group=LABELS)] = None,
    file: Annotated[Path | None, Parameter(name="--from", group=IMPORTED_LABELS)] = None,
    encoding: Annotated[str | None, Parameter(group=IMPORTED_LABELS)] = None,
    spans_column: Annotated[str | None, Parameter(group=IMPORTED_LABELS)] = None,
    offset_format: Annotated[OffsetFormat | None, Parameter(group=IMPORTED_LABELS)] = None,
    cluster: HelperFlags = ModelWorkerConfig(),
) -> None:
    """Add a label set to a store, without loading its model.

    Example:

    ```sh
    probestack label runs/first --labeller rouge1
    probestack label runs/first --from verdicts.csv --name mine
    ```

    Args:
        store: The store's folder or s3:// URL.
        name: Give the label set this name. The default is the name of the labeller or the file.
        file: Instead of running a labeller, read a table with the columns id and hallucinated, or
            id and spans.
        encoding: Read that file in this encoding. The default is UTF-8.
        spans_column: Read that file's spans from this column, as offsets or quotes; "" means none.
        offset_format: Say how those offsets were counted, such as utf-16 for a tool in JavaScript.
    """
    from probestack.cluster.factory import open_cluster
    from probestack.labels.importing import import_verdicts
    from probestack.labels.label_sets import apply_to_store
    from probestack.store.heartbeat import heartbeat
    from probestack.store.labels import describe_labels
    from probestack.store.reader import open_store, snapshot_of

    snapshot = snapshot_of(open_store(store))
    if labelling.labeller and not file and spans_column is None and offset_format is None:
        with open_cluster(ClusterConfig.of(cluster)) as workers, heartbeat([snapshot.files]):
            labels = apply_to_store(snapshot, labelling.labeller, name, labelling, workers)
    elif file and labelling == LabelConfig():
        with heartbeat([snapshot.files]):
            labels = import_verdicts(snapshot, file, name, encoding, spans_column, offset_format)
    else:
        raise ConfigError("Give either --labeller NAME or --from FILE.")
    print(describe_labels(labels, snapshot.samples))


def score(
    store: str,
    /,
    *,
    settings: ScoreFlags = UncertaintyConfig(),
    cluster: HelperFlags = ModelWorkerConfig(),
) -> None:
    """Score each question by its sampled answers: semantic entropy, SAR, SelfCheckGPT and more.

    Example:

    ```sh
    probestack score runs/sampled --scores MC-entropy,self-consistency
    ```

    Args:
        store: The folder or s3:// URL of a store that was extracted with --samples.
    """
    from probestack.cluster.factory import open_cluster
    from probestack.store.derived import describe_score
    from probestack.store.reader import open_store, snapshot_of
    from probestack.uncertainty.scoring import score_store

    with open_cluster(ClusterConfig.of(cluster)) as workers:
        scores = score_store(snapshot_of(open_store(store)), settings, workers)
    for each in scores:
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

    Example:

    ```sh
    probestack train runs/first --name late --positions last --layers 20-29
    probestack train runs/first --target topic --test-where "language = 'fr'"
    ```

    Args:
        store: The store's folder or s3:// URL. The run is saved and tested there.
        other_stores: Also use the training and validation rows of these stores of the same model.
    """
    from probestack.cluster.factory import open_cluster
    from probestack.store.heartbeat import heartbeat
    from probestack.store.reader import snapshots_of
    from probestack.train.sweep import train_run

    snapshots = snapshots_of([store, *other_stores])
    with open_cluster(ClusterConfig.of(cluster)) as workers, heartbeat([snapshots[0].files]):
        print(train_run(snapshots, settings, workers))


COMMANDS = (run, deploy, extract, label, score, train)
