"""Register an experiment with the user's Prefect server."""

import shlex
from typing import Any

from probestack.config.experiment import Experiment
from probestack.errors import ClusterError, ConfigError, first_line, listed
from probestack.flows.experiment import FLOW_NAME, plan_experiment
from probestack.flows.server import quiet_prefect, require_server, user_settings
from probestack.progress import note


def deploy_experiment(
    experiment: Experiment, name: str, cron: str | None, timezone: str | None, work_pool: str | None
) -> None:
    """Register a deployment. Without a work pool, serve it here until interrupted."""
    quiet_prefect()
    if not user_settings().api.url:
        raise ClusterError(
            "A deployment needs a long-running Prefect server; start one with "
            "`prefect server start`, and set PREFECT_API_URL to its address."
        )
    from prefect import serve
    from prefect.types.entrypoint import EntrypointType

    from probestack.flows.deployed import experiment_flow

    require_server()
    if work_pool:
        _require_pool(work_pool)
    experiment = experiment.anchored()
    try:
        deployment: Any = experiment_flow.to_deployment(
            name=name,
            schedule=_schedule(cron, timezone),
            parameters=_parameters(experiment),
            work_pool_name=work_pool,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
    except ValueError as error:
        raise ConfigError(f"Cannot deploy as {name!r}: {first_line(error)}.") from None
    # Planning shows a mistake now, and not when the first scheduled run starts.
    plan_experiment(experiment, note)
    deployment.apply()
    start = shlex.join(["prefect", "deployment", "run", f"{FLOW_NAME}/{name}"])
    note(f"Deployed {FLOW_NAME}/{name}. To start a run now: {start}")
    if work_pool:
        worker = shlex.join(["prefect", "worker", "start", "--pool", work_pool])
        note(f"Its runs need a worker: {worker}")
        return
    note("Serving it until Ctrl-C.")
    serve(deployment, print_starting_message=False)


def _parameters(experiment: Experiment) -> dict[str, Any]:
    """Return every table of the experiment, for the UI to show, with only the keys that are set."""
    given = experiment.model_dump(mode="json", exclude_defaults=True)
    return {key: given.get(key, {}) for key in Experiment.model_fields}


def _schedule(cron: str | None, timezone: str | None) -> Any:
    from prefect.client.schemas.schedules import CronSchedule
    from prefect.schedules import Cron

    if cron is None:
        if timezone:
            raise ConfigError("A time zone is for a schedule; give --cron too.")
        return None
    try:
        CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise ConfigError(
            'Expected a schedule such as --cron "0 3 * * *" --timezone Europe/London, '
            f"not {cron!r} in {timezone or 'UTC'}."
        ) from None
    return Cron(cron, timezone=timezone)


def _require_pool(name: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        pools = [pool.name for pool in client.read_work_pools()]
    if name not in pools:
        create = shlex.join(["prefect", "work-pool", "create", "--type", "process", name])
        raise ClusterError(
            f"The server has no work pool '{name}' (it has: {listed(pools)}); run: {create}"
        )
