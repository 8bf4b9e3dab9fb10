"""Define the flow that a deployment runs. Its parameters are the tables of an experiment file."""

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
from probestack.flows.preview import check_before_extraction
from probestack.flows.tasks import logging_notes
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
    """Extract the rows that are missing from the stores, train on them, and write the report.

    Args:
        out: A folder or an s3:// URL. Each store goes to <out>/<model>/<data set>.
        models: The models, as hub ids or folders.
        data: The question sets, by name.
        extract: The settings for the prompt, decoding and capture.
        uncertainty: Which scores come from sampled answers.
        train: Which probes are trained.
        cluster: Where the work runs.
    """
    optional = {"extract": extract, "uncertainty": uncertainty, "train": train, "cluster": cluster}
    values = {"out": out, "models": models, "data": data} | {k: v for k, v in optional.items() if v}
    experiment = Experiment.parse(values, "The run's parameters")
    stores = [files_at(store.out) for store in experiment.stores()]
    with logging_notes(), heartbeat(stores) as busy:
        if busy:
            note(message := f"Another run is writing to {listed(busy)}.")
            return Completed(name="Skipped", message=message)
        plans = plan_experiment(experiment, note)
        check_before_extraction(plans)
        try:
            run_plans(experiment, plans, open_cluster(experiment.cluster))
        except UnfinishedError as error:
            command = shlex.join(["prefect", "deployment", "run", f"{FLOW_NAME}/{deployment.name}"])
            raise UnfinishedError(error.resumed_by(command)) from error
    return None
