import shutil

import polars as pl
import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter

from probestack import ProbestackError, open_store
from probestack.errors import ClusterError, ModelError, StoreError
from probestack.flows import run_experiment
from probestack.store.files import LocalFiles
from tests.support.processes import wait_until
from tests.support.runs import flow_run_named
from tests.support.stores import LABELLED, contents, labelled_questions
from tests.support.tiny import save_tiny_model


def task_runs_under(out):
    with get_client(sync_client=True) as client:
        of_run = FlowRunFilter(id={"any_": [flow_run_named(out).id]})
        runs = client.read_task_runs(flow_run_filter=of_run)
    # The server lists a task run before it has recorded its state.
    return [run.name for run in runs if run.state and run.state.is_completed()]


def test_models_by_data_sets_as_one_flow(experiment, tmp_path):
    other = save_tiny_model(tmp_path / "other", "gpt2")
    experiment["models"].append({"name": str(other), "components": ["residual"]})
    rows = labelled_questions(130)
    experiment["data"]["split"] = {
        "train": rows[:90],
        "test": {"path": rows[90:], "limit": 30},
        **LABELLED,
    }
    evaluations = run_experiment(experiment)

    stores = [f"{model}/{data}" for model in ("tiny-llama", "other") for data in ("sums", "split")]
    assert [evaluation.store for evaluation in evaluations] == [
        f"{tmp_path}/out/{c}" for c in stores
    ]
    assert [len(evaluation.sites) for evaluation in evaluations] == [3, 3, 1, 1]
    assert evaluations[1].statistics.filter(split="test")["rows"].item() == 30
    assert {"MA", "fused"} <= set(evaluations[3].methods["method"])
    wait_until(
        lambda: len(task_runs_under(tmp_path / "out")) == 10 + 4 * 5 + 1, seconds=60, pause=0.2
    )
    names = {"extract other/split shard 00002", "label other/sums by given", "train other/sums"}
    assert names <= set(task_runs_under(tmp_path / "out"))


def test_the_report_is_written_and_its_summary_attached_to_the_run(experiment, tmp_path):
    (evaluation,) = run_experiment(experiment)
    auroc = f"{evaluation.methods.filter(method='fused')['auroc'].item():.3f}"
    assert f"has an AUROC of {auroc}" in (tmp_path / "out/report.html").read_text()
    with get_client(sync_client=True) as client:
        run = flow_run_named(tmp_path / "out")
        (summary,) = (found for found in client.read_artifacts() if found.flow_run_id == run.id)
    assert f"| fused | {auroc} |" in summary.data


def test_a_second_run_needs_no_worker_and_writes_nothing(experiment, tmp_path, no_scheduler):
    (first,) = run_experiment(experiment)
    before = contents(tmp_path)
    (second,) = run_experiment(experiment | {"cluster": {"scheduler": no_scheduler}})
    assert str(second) == str(first)
    assert contents(tmp_path) == before


def test_a_dry_run_says_what_it_takes_and_writes_nothing(experiment, tmp_path, capsys):
    assert run_experiment(experiment, dry_run=True) == []
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"to extract 100 rows, in 2 shards", "probes 19"} <= set(lines)
    assert [line.split()[1] for line in lines if line.startswith(("disk", "memory"))] == [
        "about"
    ] * 2
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_disk_that_is_too_small_is_refused(experiment, tmp_path, monkeypatch, dry_run):
    monkeypatch.setattr(LocalFiles, "free_bytes", lambda _: 50_000)
    with pytest.raises(StoreError, match=r"needs about \d+ kB of disk, and only 50 kB is free"):
        run_experiment(experiment, dry_run=dry_run)
    assert not (tmp_path / "out").exists()


def test_a_mistake_in_the_last_store_is_found_before_the_first_is_run(experiment, tmp_path):
    experiment["models"].append(tmp_path / "typo")
    with pytest.raises(ModelError, match="no model folder"):
        run_experiment(experiment)
    assert not (tmp_path / "out").exists()


def test_a_workers_error_comes_back_as_it_was_raised(dask_experiment, tiny_model, tmp_path):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ModelError, match="Cannot load the weights"):
        run_experiment(dask_experiment | {"models": [broken]})


def test_a_scheduler_that_is_not_there(experiment, monkeypatch, no_scheduler):
    monkeypatch.setattr("probestack.cluster.dask._CONNECT_SECONDS", 0.2)
    with pytest.raises(ClusterError, match="No Dask scheduler answers"):
        run_experiment(experiment | {"cluster": {"scheduler": no_scheduler}})


def test_a_verdict_outlives_its_rows_removal_from_the_input(experiment, tmp_path):
    run_experiment(experiment)
    experiment["data"]["sums"]["path"] = labelled_questions(100)[1:]
    (evaluation,) = run_experiment(experiment)
    assert open_store(evaluation.store).samples(pl.col("hallucinated").is_null()).is_empty()


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"labels": "rogue1"}, "no label set"),
        ({"where": "topc = 1"}, "topc"),
        ({"where": "score > 0"}, "score"),
    ],
)
def test_a_mistake_in_the_training_settings_is_found_by_a_dry_run(experiment, train, message):
    with pytest.raises(ProbestackError, match=message):
        run_experiment(experiment | {"train": train}, dry_run=True)
    run_experiment(experiment | {"train": {"where": "input.topic = 'odd'"}}, dry_run=True)


@pytest.mark.parametrize("config", [None, 3, b"experiment.toml", ["experiment.toml"], object()])
def test_a_config_of_the_wrong_type_is_named(config):
    with pytest.raises(ProbestackError, match=f"`config` must be .* not {type(config).__name__}"):
        run_experiment(config)


def test_a_path_in_an_unknown_users_home_is_refused():
    with pytest.raises(ProbestackError, match="unknown user"):
        run_experiment("~nobody-here/experiment.toml")
