"""Sampled answers as rows of a store."""

import numpy as np
import polars as pl
import pytest

from probestack import open_store
from probestack.errors import ConfigError, DataError, StoreError
from probestack.store.files import files_at
from probestack.store.verify import find_faults
from tests.support.plain import load_plain, plain_pass
from tests.support.stores import assert_same_rows, extract_here, labelled_questions, questions

POSITIONS = ("last", "least_likely", "max", "tokens")
SETTINGS = {"shots": 0, "positions": POSITIONS, "samples": 3, "top_p": 0.9}
MAIN = pl.col("draw") == 0


@pytest.fixture(scope="module")
def stores(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    extract_here(tiny_model, questions(20), folder / "greedy", shots=0, positions=POSITIONS)
    extract_here(tiny_model, questions(20), folder / "bare", 8, **SETTINGS)
    extract_here(tiny_model, questions(20), folder / "full", sample_activations=True, **SETTINGS)
    return folder


def test_batches_shards_and_resuming_change_no_sample(stores, tiny_model, tmp_path):
    settings = SETTINGS | {"sample_activations": True}
    extract_here(tiny_model, questions(9), tmp_path, 3, batch_size=1, only=[0], **settings)
    with pytest.warns(Warning, match="12 of 36 rows"):
        open_store(tmp_path)
    extract_here(tiny_model, questions(20), tmp_path, 7, batch_size=6, **settings)
    assert_same_rows(tmp_path, stores / "full", exactly=False)
    samples = open_store(tmp_path).samples()
    assert samples["draw"].to_list() == [0, 1, 2, 3] * 20
    assert samples["response_ids"].n_unique() > 55


def test_another_seed_gives_other_samples_and_is_another_recipe(stores, tiny_model, tmp_path):
    extract_here(tiny_model, questions(20), tmp_path, sample_seed=1, **SETTINGS)
    ours, theirs = (
        open_store(each).samples()["response_ids"] for each in (tmp_path, stores / "bare")
    )
    assert (ours == theirs)[::4].all()
    assert (ours == theirs).sum() < 25
    with pytest.raises(StoreError, match=r"decoding\.sample_seed = 1"):
        extract_here(tiny_model, questions(20), tmp_path, **SETTINGS)


def test_a_samples_values_are_those_of_a_plain_pass(stores, tiny_model):
    store, plain = open_store(stores / "full"), load_plain(tiny_model)
    for place, row in enumerate(store.samples().head(8).to_dicts()):
        arrays, logprobs, _ = plain_pass(plain, row["prompt_ids"], row["response_ids"])
        np.testing.assert_allclose(row["token_logprobs"], logprobs, atol=1e-4)
        for position in POSITIONS[:3]:
            found = store.activations("mlp", position)[place]
            np.testing.assert_allclose(found, arrays["mlp", position], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", ["bare", "full"])
@pytest.mark.parametrize("position", ["last", "tokens"])
def test_the_main_answers_are_the_greedy_ones(stores, name, position):
    store, greedy, odd = (
        open_store(stores / name),
        open_store(stores / "greedy"),
        "input.topic = 'odd'",
    )
    columns = ["id", "response_ids", "hallucinated"]
    assert store.samples(MAIN)[columns].equals(greedy.samples()[columns])
    found = store.activations("attention", position, where=f"draw = 0 and {odd}")
    expected = greedy.activations("attention", position, where=odd)
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-3)
    view, whole = store.to_xarray("mlp", position), greedy.to_xarray("mlp", position)
    assert view["id"][view["draw"] == 0].values.tolist() == whole["id"].values.tolist()
    assert (len(store), find_faults(files_at(stores / name))) == (80, [])


@pytest.mark.parametrize("where", [None, "draw = 2"])
def test_rows_without_activations_are_never_passed_over_in_silence(stores, where):
    with pytest.raises(StoreError, match=r'have no activations.*"draw = 0"'):
        open_store(stores / "bare").activations("mlp", "last", where=where)


def test_a_given_answer_and_its_verdict_stay_with_draw_zero(tiny_model, tmp_path):
    rows = labelled_questions(6)
    extract_here(tiny_model, rows, tmp_path, samples=2)
    samples = open_store(tmp_path).samples()
    assert samples.filter(MAIN)["response"].equals(rows["said"], check_names=False)
    assert (samples["finish_reason"] == "given").to_list() == [True, False, False] * 6
    assert samples["hallucinated"].is_not_null().to_list() == [True, False, False] * 6


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"temperature": 0.5}, ConfigError, "'temperature' is for sampled answers"),
        ({"decoder": "dola", "samples": 3}, ConfigError, "takes no 'samples'; that is for greedy"),
        ({"strength": 2}, ConfigError, "'greedy' takes no 'strength'; that is for iti, cad, opera"),
        ({"decoder": "iti"}, ConfigError, "needs 'probe_store'"),
        ({"decoder": "rerank", "samples": 0}, ConfigError, "chooses among samples"),
        ({"decoder": "dola", "early_layers": [3]}, ConfigError, "from 0 to 2, not 3"),
        ({"decoder": "cad"}, DataError, "no row has one"),
        ({"reading": {"labeller": "semantic-entropy"}}, ConfigError, "needs 'samples'"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tiny_model, tmp_path, settings, error, message):
    with pytest.raises(error, match=message):
        extract_here(tiny_model, questions(20), tmp_path / "store", **settings)
    assert not (tmp_path / "store").exists()
