"""Deployments on a real `prefect server`."""

import os
import signal

import polars as pl
import pytest
from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import LogFilter

from probestack import open_store
from probestack.cli import main
from probestack.config.experiment import Experiment
from probestack.flows.deployed import experiment_flow
from probestack.store.files import files_at
from probestack.store.heartbeat import heartbeat
from tests.support.processes import descendants, finish, fork, is_alive, wait_until
from tests.support.runs import STORE, assert_as_undisturbed, wait_for_work, with_cluster
from tests.support.servers import running
from tests.support.stores import LABELLED, contents, labelled_questions

SECRETS = {"HF_TOKEN": "hf_not_for_logs", "AWS_SECRET_ACCESS_KEY": "not-for-logs-either"}


@pytest.fixture
def client(prefect_url):
    with get_client(sync_client=True) as client:
        yield client


def deployment_named(client, name):
    return next((found for found in client.read_deployments() if found.name == name), None)


def ended(client, run, process):
    wait_until(lambda: client.read_flow_run(run.id).state.is_final(), process, pause=0.2)
    return client.read_flow_run(run.id)


def test_a_served_deployment_runs_to_its_report_and_can_be_cancelled(
    experiment_file, dask, client, prefect_url, undisturbed, tmp_path
):
    path = with_cluster(experiment_file, dask.settings)
    schedule = "--cron", "0 3 1 1 *", "--timezone", "Europe/London"
    settings = {"PREFECT_API_URL": prefect_url, "PREFECT_RUNNER_POLL_FREQUENCY": "1"} | SECRETS
    process = fork("deploy", path, "--name", "served", "--out", tmp_path, *schedule, **settings)
    try:
        wait_until(lambda: deployment_named(client, "served"), process, pause=0.1)
        deployment = deployment_named(client, "served")
        assert deployment.schedules[0].schedule.cron == "0 3 1 1 *"
        form = deployment.parameter_openapi_schema
        assert set(form["properties"]) == set(Experiment.model_fields)
        assert "limit" in form["definitions"]["DatasetConfig"]["properties"]

        run = ended(client, client.create_flow_run_from_deployment(deployment.id), process)
        assert run.state.is_completed(), run.state.message
        assert run.name.startswith("served 20")
        assert "tiny-llama on sums" in (tmp_path / "report.html").read_text()
        assert_as_undisturbed(tmp_path / STORE, undisturbed)
        logs = client.read_logs(LogFilter(flow_run_id={"any_": [run.id]}))
        assert any(log.message.startswith("The report is") for log in logs)
        told = f"{deployment!r} {run!r} {logs!r} {contents(tmp_path)}"
        assert not any(secret in told for secret in SECRETS.values())

        edited = {"out": str(tmp_path / "other"), "cluster": {"scheduler": "local", "workers": 1}}
        run = client.create_flow_run_from_deployment(deployment.id, parameters=edited)
        wait_for_work(process, tmp_path / "other" / STORE, "commits")
        family = descendants(process)
        with running(
            "prefect", "flow-run", "cancel", run.id, PREFECT_API_URL=prefect_url
        ) as cancel:
            cancel.wait()
        assert ended(client, run, process).state.is_cancelled()
        wait_until(lambda: not any(map(is_alive, family)), seconds=60)
    finally:
        os.killpg(process.pid, signal.SIGINT)
    finish(process)


def test_a_deployment_runs_through_a_work_pool(
    experiment_file, client, prefect_url, scheduler, tmp_path, monkeypatch
):
    from prefect.workers.process import ProcessWorker

    template = ProcessWorker.get_default_base_job_template()
    client.create_work_pool(WorkPoolCreate(name="pool", type="process", base_job_template=template))
    monkeypatch.chdir(tmp_path)
    main(["deploy", str(experiment_file), "--work-pool", "pool", "--scheduler", scheduler])
    deployment = deployment_named(client, "experiment")
    few = {"train": {"components": ["mlp"], "positions": ["last"]}}
    run = client.create_flow_run_from_deployment(deployment.id, parameters=few)
    with running(
        "prefect", "worker", "start", "--pool", "pool", PREFECT_API_URL=prefect_url
    ) as worker:
        assert ended(client, run, worker).state.is_completed()
    assert (tmp_path / "unused/report.html").exists()
    assert set(open_store(tmp_path / "unused" / STORE).sql("from probes")["component"]) == {
        "mlp",
        None,
    }


@pytest.fixture
def scheduled(experiment, tmp_path):
    """Calls the deployment's flow, over a question file of so many rows."""

    def run(n_rows, **changes):
        labelled_questions(n_rows).write_csv(tmp_path / "sums.csv")
        given = experiment | {"data": {"sums": {"path": str(tmp_path / "sums.csv"), **LABELLED}}}
        given["train"] = {"name": "nightly", "components": "mlp"}
        return experiment_flow(**given | changes, return_state=True)

    return run


def test_unchanged_input_does_no_work_and_grown_input_only_the_new(
    scheduled, tmp_path, no_scheduler
):
    assert scheduled(100).is_completed()
    out, store = tmp_path / "out", tmp_path / "out" / STORE
    before = {path: path.stat().st_mtime_ns for path in contents(out)}
    assert scheduled(100, cluster={"scheduler": no_scheduler}).is_completed()
    assert {path: path.stat().st_mtime_ns for path in contents(out)} == before

    kept = contents(store)
    assert scheduled(130).is_completed()
    assert kept.items() <= contents(store).items()
    (new,) = set(store.glob("shards/*/samples.parquet")) - set(kept)
    assert pl.read_parquet(new)["id"].to_list() == [f"q{n}" for n in range(100, 130)]
    runs = open_store(store).sql(
        "select run, count(distinct id) from predictions group by 1 order by 1"
    )
    (first, n_first), (second, n_second) = runs.rows()
    assert (first, second[:8], n_second - n_first) == ("nightly", "nightly-", 30)
    assert second in (out / "report.html").read_text()


def test_a_run_that_finds_another_at_work_skips(scheduled, tmp_path):
    with heartbeat([files_at(tmp_path / "out" / STORE)]):
        state = scheduled(100)
    assert (state.name, state.is_completed()) == ("Skipped", True)
    assert STORE in state.message
    assert not contents(tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cron", "nightly"], "Expected a schedule such as"),
        (["--cron", "0 3 * * *", "--timezone", "Mars"], "Expected a schedule such as"),
        (["--work-pool", "absent"], "no work pool 'absent'"),
        (["--name", "a/b"], "Cannot deploy as"),
        (["--out", "s3://key:hidden@bucket/x"], "must hold no user, password"),
        (["--scheduler", "slrum"], "expected local, in-process, slurm or an address"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_registered(
    experiment_file, client, capsys, flags, message
):
    before = client.read_deployments()
    with pytest.raises(SystemExit, match="1"):
        main(["deploy", str(experiment_file), *flags])
    assert message in (said := capsys.readouterr().err)
    assert "hidden" not in said
    assert len(client.read_deployments()) == len(before)
