"""A store as format 1 wrote it, from a tiny random model. It must open whole, for good."""

from pathlib import Path

import pytest

from probestack import open_store
from probestack.evaluate import evaluate_probes
from probestack.store.files import files_at
from probestack.store.snapshot import Snapshot
from probestack.store.verify import find_faults

STORE = Path(__file__).parent / "format_1"

# Being taken for unfinished or stale would be a misreading too.
pytestmark = pytest.mark.filterwarnings("error::probestack.ProbestackWarning")


def test_it_is_intact_and_its_recipe_is_understood():
    assert find_faults(files_at(STORE)) == []
    assert Snapshot.open(STORE).manifest.recipe.fingerprint == "9287804dbf1e99e3"


def test_samples_and_labels():
    store = open_store(STORE)
    samples = store.samples()
    # It was interrupted after one shard, and finished from a reversed file.
    assert samples["id"].to_list() == [f"q{n}" for n in (*range(30), *range(59, 29, -1))]
    expected = {
        "draw": 0,
        "question": "What is 58 + 15?",
        "references": ["73"],
        "split": "test",
        "response": "bcdbc",
        "response_ids": [220, 65, 66, 67, 65, 66],
        "finish_reason": "given",
        "input": {"topic": "even"},
        "hallucinated": True,
    }
    row = samples.row(31, named=True)
    assert {name: row[name] for name in expected} == expected
    assert (len(row["prompt_ids"]), row["token_logprobs"][0]) == (61, -6.553191661834717)
    assert row["token_entropies"][-1] == 5.30515193939209
    counts = store.sql("select name, count_if(hallucinated) from labels group by 1 order by 1")
    assert counts.rows() == [("given", 35), ("match", 60), ("rouge1", 60)]


@pytest.mark.parametrize(
    ("component", "position", "shape", "total"),
    [
        ("residual", "last", (60, 2, 16), -144.0827004313469),
        ("residual", "max", (60, 2, 16), 2740.150634765625),
        ("residual", "tokens", (238, 2, 16), -248.92838990688324),
        ("attention", "last", (60, 2, 2, 8), 95.19027572870255),
        ("attention", "max", (60, 2, 2, 8), 1252.3169501423836),
        ("attention", "tokens", (238, 2, 2, 8), 325.20448011159897),
    ],
)
def test_activations(component, position, shape, total):
    values = open_store(STORE).activations(component, position)
    assert (values.shape, values.sum(dtype=float)) == (shape, total)


def test_one_head_of_one_row():
    head = open_store(STORE).activations("attention", "last", layer=1, head=1)[31]
    assert head[:3].tolist() == [0.3251953125, 0.1129150390625, -0.279541015625]


def test_the_probe_run():
    store = open_store(STORE)
    totals = [array.sum(dtype=float) for array in store.probe_weights("attention", "max", "first")]
    assert totals == pytest.approx([34.227828189730644, -11.889015480875969])
    predictions = store.sql("select count(*), sum(score) from predictions").row(0)
    assert predictions == pytest.approx((780, 436.6534268707037))
    found = dict(evaluate_probes(store).methods.select("method", "auroc").rows())
    expected = {"PE": 0.68, "LP": 1.0, "NLP": 1.0, "MA": 1.0, "MC": 1.0, "MV": 0.8}
    assert {name: found[name] for name in expected} == pytest.approx(expected)
