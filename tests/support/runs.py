"""One small experiment, which many tests disturb in their own ways."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import torch
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter

from probestack.store.files import files_at
from probestack.store.verify import find_faults
from probestack.train import train_probes
from tests.support.processes import wait_until
from tests.support.stores import assert_same_rows, assert_same_run

EXPERIMENT = """
out = "unused"
models = ["{model}"]
extract = {{ dtype = "float32", max_new_tokens = 6, shard_size = 20 }}
cluster = {{ workers = 2 }}
data.sums = {{ path = "sums.csv" }}
"""
STORE = "tiny-llama/sums"


def with_cluster(path, settings):
    """Write a copy of the experiment file beside it, with these cluster settings."""

    def inline(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        return "{" + ", ".join(f"{key} = {inline(item)}" for key, item in value.items()) + "}"

    copy = path.with_stem(uuid4().hex)
    copy.write_text(path.read_text().replace("{ workers = 2 }", inline(settings)))
    return copy


def flow_run_named(name):
    with get_client(sync_client=True) as client:
        (run,) = client.read_flow_runs(flow_run_filter=FlowRunFilter(name={"any_": [str(name)]}))
    return run


def n_committed(store, folder):
    return len(list(store.glob(f"{folder}/[0-9]*.json")))


def wait_for_work(process, store, folder, n_commits=0):
    """Wait until there are that many commits, and a new attempt shows that workers are busy."""
    attempts = "shards/*" if folder == "commits" else "probes/*/[0-9]*-*"
    before = set(store.glob(attempts))
    wait_until(
        lambda: n_committed(store, folder) >= n_commits and set(store.glob(attempts)) - before,
        process,
    )


def trained_afresh(store, folder):
    """Copy a store without its only run, and train that run again, undisturbed, on one thread."""
    (run,) = store.glob("probes/*/")
    copy = shutil.copytree(store, Path(folder, "store"), ignore=shutil.ignore_patterns("probes"))
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        train_probes(copy, name=run.name, workers=1)
    finally:
        torch.set_num_threads(n_threads)
    return copy


def assert_as_undisturbed(store, undisturbed):
    assert find_faults(files_at(store)) == []
    # Two shards share a batch for as long as their threads overlap, which changes the rounding.
    assert_same_rows(store, undisturbed, exactly=False)
    with TemporaryDirectory() as folder:
        assert_same_run(store, trained_afresh(store, folder))
    assert len(list(store.glob("shards/*"))) == n_committed(store, "commits")
    assert not list(store.rglob("*.tmp"))
