"""Start an experiment. Its server gets ready while the stages are imported."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from probestack.cluster.factory import open_cluster
from probestack.config.base import expand_home
from probestack.config.experiment import Experiment
from probestack.errors import ConfigError
from probestack.flows.server import prefect_server

if TYPE_CHECKING:
    from probestack.evaluate.evaluation import AnyEvaluation


def run_experiment(
    config: str | PathLike[str] | Mapping[str, Any] | Experiment, *, dry_run: bool = False
) -> "list[AnyEvaluation]":
    """Run an experiment as a Prefect flow. Whatever is already in its stores is not redone.

    A store that fails does not stop the others. The error comes at the end, after their report.

    Args:
        config: An experiment file, or a dictionary with the same keys.
        dry_run: Only print what the run would do and take.

    Returns:
        One evaluation for each model and data set that has training rows; none after a dry run.
    """
    experiment = _as_experiment(config)
    if dry_run:
        from probestack.flows.experiment import plan_experiment

        plan_experiment(experiment, print)
        return []
    with prefect_server(), open_cluster(experiment.cluster) as cluster:
        from probestack.flows.experiment import run_as_flow

        return run_as_flow(experiment, cluster)


def _as_experiment(config: str | PathLike[str] | Mapping[str, Any] | Experiment) -> Experiment:
    if isinstance(config, Experiment):
        return config
    if isinstance(config, Mapping):
        return Experiment.parse(config, where="The experiment")
    if isinstance(config, str | PathLike) and isinstance(fspath(config), str):
        return Experiment.read(expand_home(config))
    raise ConfigError(
        "`config` must be the path of an experiment file, or a dictionary with the same keys, "
        f"not {type(config).__name__}."
    )
