"""The commands that began stores in release 1 still resume and grow them.

Each store in `saved` lacks its second shard. `saved/grown.json` holds its command, and what
release 1 itself made of it when the command was run to its end and then with a higher limit.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from probestack import open_store
from probestack.cli import main
from probestack.config.decoding import DECODERS
from probestack.config.experiment import Experiment
from probestack.errors import ConfigError
from probestack.extract.plan import plan_extraction
from probestack.store.files import files_at
from probestack.store.snapshot import Snapshot
from probestack.store.verify import find_faults
from probestack.train import train_probes
from tests.support.stores import assert_same_rows, capture_here, contents

SAVED = Path(__file__).parent / "saved"
GROWN = json.loads((SAVED / "grown.json").read_text())


@pytest.fixture(autouse=True)
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "saved"))


def test_there_is_a_store_of_each_released_decoder():
    decoders = {Snapshot.open(name).manifest.recipe.decoding.decoder for name in GROWN}
    assert decoders == {"greedy", "iti", "dola", "cad", "opera", "rerank"} <= set(DECODERS)


@pytest.mark.parametrize("name", GROWN)
def test_a_store_resumes_and_grows(name, prefect_url):
    expected, before = GROWN[name], contents(Path(name))
    assert Snapshot.open(name).unfinished
    for limit in "8", "12":
        main([*expected["command"].split(), "--limit", limit, "--workers", "1"])
        assert open_store(name).samples()["id"].n_unique() == int(limit)

    store = open_store(name)
    assert before.items() <= contents(Path(name)).items()
    assert find_faults(files_at(name)) == []
    assert Snapshot.open(name).manifest.recipe.fingerprint == expected["fingerprint"]
    assert store.samples()["response_ids"].to_list() == expected["response_ids"]
    states = store.activations("attention", "last", where="draw = 0" if name == "rerank" else None)
    assert states.sum((1, 2, 3)).tolist() == pytest.approx(expected["activation_sums"], abs=5e-3)


@pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")
@pytest.mark.parametrize("engine", ["packed", "stock"])
@pytest.mark.parametrize("name", GROWN)
def test_replay_gives_the_states_that_release_1_stored(name, engine):
    """Release 1 kept the state after the last token as `last`, with any steering."""
    before = contents(Path(name))
    capture_here(name, positions=["tokens"], engine=engine)
    assert before.items() <= contents(Path(name)).items()
    assert find_faults(files_at(name)) == []
    store, where = open_store(name), "len(response_ids) > 0" + " and draw = 0" * (name == "rerank")
    ends = store.samples(where)["response_ids"].list.len().cum_sum().to_numpy() - 1
    assert len(ends) >= 2
    replayed = store.activations("attention", "tokens", where=where)[ends]
    stored = store.activations("attention", "last", where=where)
    np.testing.assert_allclose(replayed, stored, rtol=2e-3, atol=2e-3)


def test_a_steered_store_needs_its_probes_for_replay_and_grows_with_what_was_added(prefect_url):
    shutil.move("probed", "elsewhere/probed")
    with pytest.raises(ConfigError, match="not in any store beside it; name the store that has"):
        capture_here("iti", components=["mlp"])
    with pytest.raises(ConfigError, match="a probe run that is not in greedy"):
        capture_here("iti", components=["mlp"], probe_store="greedy")
    sites = {"components": ["mlp", "attention"], "positions": ["last", "max", "contrast"]}
    capture_here("iti", probe_store="elsewhere/probed", **sites)
    shutil.move("elsewhere/probed", "probed")
    command = [*GROWN["iti"]["command"].split(), "--limit", "12", "--workers", "1"]
    main(command)
    direct = {"attention": "mlp,attention", "last": "last,max,contrast", "iti": "direct"}
    command = [direct.get(word, word) for word in command]
    command[command.index("--decoder") + 1] = "iti"
    main(command)
    assert_same_rows("iti", "direct", exactly=False)


def test_a_store_keeps_a_setting_that_it_inherited_from_a_replaced_decoder():
    (old,) = Experiment.read(Path("experiment.toml")).stores()
    (new,) = Experiment.read(Path("experiment.toml"), out="elsewhere").stores()
    resumed = plan_extraction(old)
    assert 0 < resumed.n_missing < len(resumed.rows)
    assert resumed.manifest.recipe.decoding.describe() == "opera (strength 0.01, beams 2)"
    assert plan_extraction(new).manifest.recipe.decoding.describe() == "opera (strength 1, beams 2)"


def test_the_same_training_is_recognised_as_done():
    before = contents(Path("probed"))
    assert train_probes("probed", name="first", workers=1) == "first"
    assert contents(Path("probed")) == before
