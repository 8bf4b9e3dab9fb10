"""The function and the flags that lead to one extraction."""

import os

import pytest

import probestack
from probestack.cli import main
from probestack.errors import ConfigError
from tests.support.completions import scripted_server
from tests.support.kernels import NO_COMPILER
from tests.support.stores import questions


def test_a_servers_answers_are_read_on_workers_and_then_by_another_command(
    tiny_model, tmp_path, prefect_url, scheduler
):
    extract = probestack.extract.extract_activations
    settings = {"dtype": "float32", "shots": 0, "positions": "last", "limit": 6, "shard_size": 2}
    with scripted_server() as server, pytest.warns(probestack.ProbestackWarning, match="unlike"):
        store = extract(
            tiny_model,
            questions(9),
            tmp_path / "a",
            generator=server.url,
            scheduler=scheduler,
            **settings,
        )
    assert store.samples()["response"].to_list() == ["ok"] * 6
    assert store.samples()["hallucinated"].all()

    part = extract(tiny_model, store, tmp_path / "b", dtype="float32", limit=2, workers=1)
    assert len(part) == 2
    paths = "--model", tiny_model, "--from", tmp_path / "a", "--out", tmp_path / "b"
    main(["extract", *map(str, paths), "--workers", "1"])
    read = probestack.open_store(tmp_path / "b")
    assert read.samples()["id", "hallucinated"].equals(store.samples()["id", "hallucinated"])
    expected = store.activations("mlp", "last")
    assert read.activations("mlp", "last") == pytest.approx(expected, rel=2e-3, abs=2e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layer": 1}, "'layer' is not a known setting"),
        ({"generator": "localhost:8000"}, "expected a URL"),
        ({"path": "other.csv"}, "either `data` or `path`"),
        ({"from_store": "runs/a"}, "omit 'path'"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        probestack.extract.extract_activations("a/b", questions(3), tmp_path, **settings)


def test_the_flags_of_run_reach_the_workers_job(tiny_model, tmp_path, monkeypatch):
    plans = []
    monkeypatch.setattr("probestack.flows.experiment.preview", lambda made, *_: plans.extend(made))
    questions(9).write_csv(tmp_path / "q.csv")
    (tmp_path / "e.toml").write_text(
        f'out = "{tmp_path}/out"\nmodels = [{{name = "{tiny_model}", engine = "packed"}}]\n'
        'data.q.path = "q.csv"\nextract.dtype = "float32"'
    )
    for flags in [], ["--engine", "stock", "--trust-remote-code"]:
        main(["run", str(tmp_path / "e.toml"), "--dry-run", *flags])
    found = [(plan.job.engine, plan.config.extract.trust_remote_code) for plan in plans]
    assert found == [("packed", None), ("stock", True)]


@pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")
@pytest.mark.parametrize("compiler", ["c++", NO_COMPILER], indirect=True)
def test_a_missing_compiler_is_mentioned_once(compiler, tiny_model, tmp_path, capsys):
    probestack.extract.extract_activations(
        tiny_model, questions(4), tmp_path, shots=0, shard_size=2, workers=1
    )
    n_notes = capsys.readouterr().err.count("The CPU kernels cannot be built")
    assert n_notes == (os.environ["CXX"] == NO_COMPILER)
