"""The flow that a deployment runs. Its parameters are the tables of an experiment file."""

import shlex
from typing import Any

from prefect import State, flow
from prefect.runtime import deployment, flow_run
from prefect.states import Completed

from probestack.cluster.factory import open_cluster
from probestack.config.cluster import ClusterConfig
from probestack.config.experiment import DatasetConfig, Experiment
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.config.labels import UncertaintyConfig
from probestack.config.train import TrainConfig
from probestack.errors import UnfinishedError, listed
from probestack.flows.experiment import FLOW_NAME, plan_experiment, run_plans
from probestack.flows.tasks import notes_in_the_log
from probestack.progress import note
from probestack.store.files import files_at
from probestack.store.heartbeat import heartbeat


def _run_name() -> str:
    return f"{deployment.name} {flow_run.scheduled_start_time:%Y-%m-%d %H:%M}"


# The annotations make the form in Prefect's UI. `Experiment.parse` checks the values.
@flow(name=FLOW_NAME, flow_run_name=_run_name, validate_parameters=False, persist_result=False)
def experiment_flow(
    out: str,
    models: list[ModelConfig],
    data: dict[str, DatasetConfig],
    extract: ExtractConfig | None = None,
    uncertainty: UncertaintyConfig | None = None,
    train: TrainConfig | None = None,
    cluster: ClusterConfig | None = None,
) -> State[Any] | None:
    """Extract what the stores lack, train on them, and write the report.

    Args:
        out: Folder or s3:// URL. Each store goes to <out>/<model>/<data set>.
        models: Hub ids or folders.
        data: The question sets, by name.
        extract: Prompt, decoding and capture.
        uncertainty: Which scores come from sampled answers.
        train: Which probes are trained.
        cluster: Where the work runs.
    """
    optional = {"extract": extract, "uncertainty": uncertainty, "train": train, "cluster": cluster}
    values = {"out": out, "models": models, "data": data} | {k: v for k, v in optional.items() if v}
    experiment = Experiment.parse(values, "The run's parameters")
    stores = [files_at(cell.out) for cell in experiment.stores()]
    with notes_in_the_log(), heartbeat(stores) as busy:
        if busy:
            note(message := f"Another run is at work on {listed(busy)}.")
            return Completed(name="Skipped", message=message)
        try:
            run_plans(
                experiment, plan_experiment(experiment, note), open_cluster(experiment.cluster)
            )
        except UnfinishedError as error:
            again = shlex.join(["prefect", "deployment", "run", f"{FLOW_NAME}/{deployment.name}"])
            raise UnfinishedError(error.resumed_by(again)) from error
    return None
