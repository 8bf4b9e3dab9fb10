"""Making and comparing small stores."""

import random

import numpy as np
import polars as pl

from probestack import open_store
from probestack.config.capture import CaptureConfig
from probestack.config.experiment import DatasetConfig, StoreConfig
from probestack.config.extract import ExtractConfig, ModelConfig
from probestack.extract.capture_plan import open_captures, replay_job, wanted_sites
from probestack.extract.labelling import label_extraction
from probestack.extract.plan import plan_extraction
from probestack.extract.replay import ReplayTask
from probestack.extract.worker import ShardTask
from probestack.labels.label_sets import store_verdicts
from probestack.store.snapshot import Snapshot

LABELLED = {"response_column": "said", "label_column": "wrong", "label_means": "hallucinated"}


def questions(n):
    """Make sums as questions. The first rows are the same whatever `n` is."""
    numbers = range(n)
    return pl.DataFrame(
        {
            "id": [f"q{i}" for i in numbers],
            "question": [f"What is {i} + {i * i % 17}?" for i in numbers],
            "answer": [str(i + i * i % 17) for i in numbers],
            "topic": ["even" if i % 2 == 0 else "odd" for i in numbers],
        }
    )


def labelled_questions(n):
    """Add given answers whose last letter mostly tells their label, so that probes can learn it."""
    draw, said, wrong = random.Random(0), [], []
    for _ in range(n):
        said.append("".join(draw.choices("abcdef", k=draw.randint(1, 5))))
        wrong.append((said[-1][-1] in "abc") != (draw.random() < 0.15))
    return questions(n).with_columns(said=pl.Series(said), wrong=pl.Series(wrong))


def store_config(model, data, out, shard_size=None, reading=None, **settings):
    if isinstance(data, pl.DataFrame) and "said" in data.columns:
        reading = LABELLED | (reading or {})
    extract = {"dtype": "float32", "max_new_tokens": 6, "shard_size": shard_size} | settings
    return StoreConfig(
        ModelConfig(name=str(model)),
        DatasetConfig(path=data, **reading or {}),
        ExtractConfig(**extract),
        str(out),
    )


def extract_here(*arguments, only=None, **settings):
    """Extract and label in this process, without Prefect or Dask. `only` picks the shards to do."""
    plan = plan_extraction(store_config(*arguments, **settings))
    for shard in plan.claim():
        if only is None or shard.number in only:
            ShardTask(plan.job, shard).run(id)
    for name in plan.label_sets:
        label_extraction(Snapshot.open(plan.config.out), name, plan.config.data, plan.rows)
    return plan


def capture_here(store, only=None, piece_values=2**29, **settings):
    """Add sites in this process, without Prefect or Dask. `only` picks the shards to do."""
    snapshot, config = Snapshot.open(store), CaptureConfig(**settings)
    job = replay_job(snapshot, config)
    for capture in open_captures(snapshot, wanted_sites(snapshot, config)):
        for number in capture.missing:
            if only is None or number in only:
                shard = snapshot.commits[number]
                ReplayTask(job, snapshot.manifest, capture.spec, number, shard, piece_values).run(
                    id
                )


def assert_same_rows(location, expected_location, exactly=True):
    """Other batches round differently, so `exactly` holds only between equal shards."""
    store, expected = open_store(location), open_store(expected_location)
    floats = [] if exactly else ["token_logprobs", "token_entropies"]
    assert store.samples().drop(floats).equals(expected.samples().drop(floats))
    for site in Snapshot.open(expected_location).arrays:
        tolerance = 0 if exactly else 2e-3
        np.testing.assert_allclose(
            store.activations(*site), expected.activations(*site), rtol=tolerance, atol=tolerance
        )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(location, expected_location):
    """Compare every probe's metrics and every prediction, to the last bit."""
    for query in "from probes order by all", "from predictions order by all":
        found, expected = (open_store(store).sql(query) for store in (location, expected_location))
        assert len(expected)
        assert found.equals(expected)


def write_experiment(folder, model, text, n_rows=245):
    """Write the file with its `sums.csv`, in which about half of the model's answers are right."""
    rows = questions(n_rows)
    extract_here(model, rows, folder / "answers", components=["mlp"], layers=[0])
    answers = open_store(folder / "answers").samples().select("id", "response")
    echoed = (pl.col("topic") == "odd") & pl.col("response").str.contains(r"\w")
    rows = rows.join(answers, "id", how="left", maintain_order="left")
    rows = rows.with_columns(answer=pl.when(echoed).then("response").otherwise("answer"))
    rows.drop("response").write_csv(folder / "sums.csv")
    (folder / "experiment.toml").write_text(text.format(model=model))
    return folder / "experiment.toml"


def saved_scores(store, name):
    """Return the scores of a probe such as `linear/mlp/last/1`, in the samples' order."""
    site = "concat_ws('/', kind, component, position, layer, head)"
    saved = store.sql(f"select id, score from predictions where {site} = '{name}'")
    return store.samples().join(saved, "id", maintain_order="left")["score"].to_numpy()


def relabel(store, name, change):
    store_verdicts(Snapshot.open(store), change(open_store(store).samples()), name)
