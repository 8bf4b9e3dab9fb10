"""Each command that writes is killed at random moments, and in the end nothing is lost.

`pytest tests/flows/test_kills.py --kills 200` is the long form.
"""

import random
import shutil
import signal

import numpy as np
import pytest
import safetensors.numpy

from probestack import Detector, open_store
from probestack.store.files import files_at
from probestack.store.snapshot import Snapshot
from probestack.store.verify import find_faults
from tests.support.forking import fork_server
from tests.support.killing import run_command
from tests.support.runs import n_committed
from tests.support.stores import assert_same_rows, assert_same_run, contents, labelled_questions

COMMANDS = {
    "extract": (
        "extract --model {model} --data {data} --out store --dtype float32 --shard-size 20 "
        "--positions last,prompt_last --layers 1 --response-column said --label-column wrong "
        "--label-means hallucinated --workers 1"
    ),
    "capture": "capture store --positions last,max --layers 0,1 --model {model} --workers 1",
    "label": "label store --labeller judge --labeller-model {model}",
    "train": "train store --name run --workers 1",
    "export": "export store --out detector",
}


@pytest.fixture(scope="module")
def run(tiny_model, prefect_url, tmp_path_factory):
    """Run a command in a new process, which forks from one that has done the slow imports."""
    data = tmp_path_factory.mktemp("kills") / "sums.csv"
    labelled_questions(80).write_csv(data)
    context = fork_server()

    def run(stage, folder, kill_at=None, delay=0.0):
        """Return the process's exit status, and how many changes to files it began."""
        n_changes = context.Value("i", 0, lock=False)
        command = COMMANDS[stage].format(model=tiny_model, data=data).split()
        arguments = command, folder, prefect_url, n_changes, kill_at, delay
        process = context.Process(target=run_command, args=arguments)
        process.start()
        process.join(300)
        process.kill()
        return process.exitcode, n_changes.value

    return run


@pytest.fixture(scope="module")
def stages(run, tmp_path_factory):
    """For each command: the folder before it, the folder after it, and its number of changes."""
    before, found = tmp_path_factory.mktemp("empty"), {}
    for stage in COMMANDS:
        after = shutil.copytree(before, tmp_path_factory.mktemp(stage), dirs_exist_ok=True)
        status, n_changes = run(stage, after)
        assert status == 0
        found[stage], before = (before, after, n_changes), after
    return found


def committed_contents(folder):
    """Return the files that no later command may change: the records, and what they commit."""
    records = [path for path in folder.rglob("*.json") if ".zarr" not in str(path)]
    records = [path for path in records if path.name != "rule.json"]
    attempts = [contents(mark.parent) for mark in folder.rglob("committed")]
    return {path: path.read_bytes() for path in records} | {
        path: data for attempt in attempts for path, data in attempt.items()
    }


def is_exported(folder):
    """A complete detector is never overwritten, so an export that got this far is not repeated."""
    names = {path.name for path in folder.glob("detector/*")}
    return names == {"detector.json", "weights.safetensors"}


def assert_same_outcome(folder, expected, stage, model):
    store, other = folder / "store", expected / "store"
    if stage in ("train", "export"):
        assert_same_run(store, other)
    assert len(list(store.glob("shards/*"))) == n_committed(store, "commits")
    assert find_faults(files_at(store)) == []
    assert not list(folder.rglob("*.tmp"))
    # Shards that are extracted again share other batches, which changes the rounding.
    assert_same_rows(store, other, exactly=stage != "extract")
    assert open_store(store).sql("from labels").equals(open_store(other).sql("from labels"))
    assert Snapshot.open(store).arrays == Snapshot.open(other).arrays
    assert len(list(store.glob("captures/*/*/"))) == len(list(other.glob("captures/*/*/")))
    if stage == "export":
        assert Detector.load(folder / "detector", model=model).test_metrics["rows"] > 0
        found, wanted = (
            safetensors.numpy.load_file(each / "detector/weights.safetensors")
            for each in (folder, expected)
        )
        np.testing.assert_equal(found, wanted)


@pytest.mark.parametrize("stage", COMMANDS)
def test_a_killed_command_loses_nothing(stage, run, stages, tiny_model, tmp_path, request):
    """A kill comes at a random change to a file: just before it, or up to 2 ms later."""
    (before, expected, n_changes), draw = stages[stage], random.Random(stage)
    n_wanted, n_kills, n_rounds = request.config.getoption("kills") / len(COMMANDS), 0, 0
    while n_kills < n_wanted:
        folder = shutil.copytree(before, tmp_path / str(n_rounds := n_rounds + 1))
        status, kept = None, committed_contents(folder)
        # The same command is killed again and again, until it gets to its end.
        while status != 0 and not is_exported(folder):
            kill_at = draw.randint(1, n_changes) if n_kills < n_wanted else None
            status, _ = run(stage, folder, kill_at, draw.choice([0, draw.uniform(0, 0.002)]))
            assert status in (0, -signal.SIGKILL)
            n_kills += status != 0
            if (folder / "store/manifest.json").exists():
                assert find_faults(files_at(folder / "store")) == []
            assert kept.items() <= contents(folder).items()
            kept = committed_contents(folder)
        assert_same_outcome(folder, expected, stage, tiny_model)
        shutil.rmtree(folder)
