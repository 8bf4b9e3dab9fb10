"""Faults that are injected into real workers."""

import errno
import shutil
import signal
from contextlib import contextmanager

import pytest
from distributed import Client
from prefect import get_client
from prefect.states import Cancelling

from probestack import open_store
from probestack.cli import main
from probestack.errors import ModelError, UnfinishedError
from probestack.flows import run_experiment
from tests.support.processes import descendants, finish, fork, is_alive, wait_until
from tests.support.runs import STORE, assert_as_undisturbed, flow_run_named, wait_for_work
from tests.support.stores import LABELLED, labelled_questions
from tests.support.tiny import save_tiny_model


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr("probestack.flows.tasks._FIRST_DELAY_SECONDS", 0.01)


@contextmanager
def on_workers(scheduler, target, before):
    """Every worker calls `before` with the arguments of `target`, and then `target` itself."""

    def patch(dask_worker):
        import pkgutil
        from unittest import mock

        original = pkgutil.resolve_name(target)
        dask_worker.patch = mock.patch(target, lambda *a, **k: (before(*a), original(*a, **k))[1])
        dask_worker.patch.start()

    client = Client(scheduler, set_as_default=False)
    client.run(patch)
    try:
        yield client
    finally:
        client.run(lambda dask_worker: dask_worker.patch.stop())
        client.close()


def failing(log, error, times=1000, only=""):
    """For `LocalFiles.write`: so many writes of paths that start with `only` fail."""

    def before(files, path, data):
        if path.startswith(only):
            with log.open("a") as file:
                print(path, file=file)
            if len(log.read_text().splitlines()) <= times:
                raise error

    return "probestack.store.files.LocalFiles.write", before


@pytest.mark.parametrize(("only", "task"), [("shards/00001", "extract"), ("probes/", "train")])
def test_a_transient_error_is_retried(
    complete, undisturbed, scheduler, tmp_path, capsys, only, task
):
    fault = failing(tmp_path / "log", OSError(errno.ESTALE, "Stale file handle"), 2, only)
    with on_workers(scheduler, *fault):
        complete(tmp_path / "out")
    assert_as_undisturbed(tmp_path / "out" / STORE, undisturbed)
    notes = [line for line in capsys.readouterr().err.splitlines() if "Stale file handle" in line]
    assert notes[0].startswith(f"Trying to {task} {STORE}")
    assert task == "train" or ["again in 0.01 s" in notes[0], "in 0.03 s" in notes[1]] == [True] * 2


def test_a_mistake_is_not_retried(dask_experiment, scheduler, tmp_path):
    fault = failing(tmp_path / "log", ModelError("A mistake."), only="shards/00000")
    with on_workers(scheduler, *fault), pytest.raises(ModelError, match="A mistake"):
        run_experiment(dask_experiment)
    assert len((tmp_path / "log").read_text().splitlines()) == 1


def test_a_shard_that_keeps_failing_is_named_with_the_command_that_resumes(
    experiment_file, undisturbed, scheduler, tmp_path, capsys
):
    command = [
        "run",
        str(experiment_file),
        "--out",
        str(tmp_path / "out"),
        "--scheduler",
        scheduler,
    ]
    fault = failing(tmp_path / "log", RuntimeError("CUDA error"), only="shards/00002")
    with on_workers(scheduler, *fault), pytest.raises(SystemExit, match="1"):
        main(command)
    message = capsys.readouterr().err.splitlines()[-1]
    assert f"{STORE}, the shard 00002 kept failing: RuntimeError: CUDA error" in message
    assert message.endswith(f"to resume, run: probestack {' '.join(command)}")
    assert len((tmp_path / "log").read_text().splitlines()) == 1 + 3
    assert (
        len(list(tmp_path.glob("out/*/*/commits/*")))
        == len(list(undisturbed.glob("commits/*"))) - 1
    )
    main(command)
    assert_as_undisturbed(tmp_path / "out" / STORE, undisturbed)


def test_a_store_that_fails_does_not_stop_the_rest(experiment, tiny_model, tmp_path):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UnfinishedError, match=r"1 of 2 stores failed.*broken/sums: Cannot load"):
        run_experiment(experiment | {"models": [broken, tiny_model]})
    assert len(open_store(tmp_path / "out" / STORE).sql("from probes")) > 10
    assert "tiny-llama on sums" in (tmp_path / "out/report.html").read_text()


@pytest.fixture
def alive():
    """For a worker: how many models it has."""

    def count():
        import gc

        from transformers import PreTrainedModel

        return sum(issubclass(type(thing), PreTrainedModel) for thing in gc.get_objects())

    return count


def test_an_error_does_not_keep_its_model_in_memory(dask_experiment, scheduler, alive):
    def fail(*_, **__):
        raise MemoryError

    # One shard, so that no other is still at work when the run ends.
    dask_experiment["extract"]["shard_size"] = 1000
    with on_workers(scheduler, "probestack.engine.reading.run_step", fail) as client:
        with pytest.raises(ModelError, match="Even one row"):
            run_experiment(dask_experiment)
        assert set(client.run(alive).values()) == {0}


def test_a_worker_loads_each_model_once_and_holds_one_at_a_time(
    dask_experiment, scheduler, alive, tmp_path
):
    def record(source, *_):
        import os

        with (tmp_path / "log").open("a") as file:
            print(os.getpid(), source.name, alive(), file=file)

    dask_experiment["models"].append(save_tiny_model(tmp_path / "other", seed=1))
    dask_experiment["data"]["more"] = {"path": labelled_questions(90), "shots": 1, **LABELLED}
    dask_experiment["train"] = {"components": "mlp", "layers": 0}
    with on_workers(scheduler, "probestack.engine.runner.load_model", record) as client:
        run_experiment(dask_experiment)
        assert set(client.run(alive).values()) == {0}
    loads = [tuple(line.split()) for line in (tmp_path / "log").read_text().splitlines()]
    assert len(set(loads)) == len(loads)
    assert {load[1:] for load in loads} == {("tiny-llama", "0"), ("other", "0")}


def test_a_run_that_is_cancelled_in_prefect_leaves_no_process(
    experiment_file, prefect_url, tmp_path
):
    flags = "--out", tmp_path, "--scheduler", "local", "--workers", 1
    process = fork("run", experiment_file, *flags, PREFECT_API_URL=prefect_url)
    wait_for_work(process, tmp_path / STORE, "commits")
    family = descendants(process)
    # Frozen, so that the run cannot end by itself first.
    for worker in family:
        worker.send_signal(signal.SIGSTOP)
    with get_client(sync_client=True) as client:
        client.set_flow_run_state(flow_run_named(tmp_path).id, Cancelling())
    wait_until(lambda: not list((tmp_path / STORE).glob(".running*")), seconds=60)
    for worker in filter(is_alive, family):
        worker.send_signal(signal.SIGCONT)
    finish(process, 130)
    wait_until(lambda: not any(map(is_alive, family)), seconds=30)
    assert flow_run_named(tmp_path).state.is_cancelled()


def test_a_bug_on_a_worker_fails_at_once_with_its_traceback(dask_experiment, scheduler, tmp_path):
    fault = failing(tmp_path / "log", KeyError("a bug"), only="shards/00000")
    with on_workers(scheduler, *fault), pytest.raises(KeyError) as raised:
        run_experiment(dask_experiment)
    assert len((tmp_path / "log").read_text().splitlines()) == 1
    assert raised.traceback[-1].name == "before"
