"""Each table against a plain computation from the store's SQL tables."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import bernoulli
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probestack import open_store
from probestack.errors import DataError, StoreError
from probestack.evaluate import evaluate_probes
from probestack.evaluate.results import tables_of
from probestack.evaluate.selection import METHODS, ValidationData
from probestack.labels.label_sets import store_verdicts
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes


def test_methods_equal_their_definitions(trained_store):
    store = open_store(trained_store)
    test = store.samples(pl.col("split") == "test").sort("id")
    site = "component = 'residual' and position = 'last'"

    def scores(kind, layer):
        chosen = f"{site} and kind = '{kind}' and layer = {layer} and split = 'test'"
        return store.sql(f"select score from predictions where {chosen} order by id")["score"]

    layers = store.sql(f"from probes where {site} and kind = 'linear' order by layer")
    matrix = np.array([scores("linear", layer) for layer in range(3)], dtype=float)
    votes = (matrix >= layers["threshold"].to_numpy()[:, None]).mean(0)
    expected = {
        "PE": [-sum(logprobs) for logprobs in test["token_logprobs"].to_list()],
        "LP": matrix[2],
        "NLP": scores("saplma", 2),
        "MA": matrix[np.argmax(layers["validation_macro_f1"].to_numpy())],
        "MC": [min(column, key=bernoulli.entropy) for column in matrix.T],
        "MV": votes,
    }
    found = {row["method"]: row for row in evaluate_probes(store).methods.to_dicts()}
    for name in expected:
        row = found[name]
        assert row["auroc"] == pytest.approx(roc_auc_score(test["hallucinated"], expected[name]))
        assert row["auroc_low"] < row["auroc"] < row["auroc_high"]
    assert found["MV"]["macro_f1"] == pytest.approx(
        f1_score(test["hallucinated"], votes >= 0.5, average="macro")
    )
    assert found["LP"]["macro_f1"] == pytest.approx(layers["test_macro_f1"][2])
    assert found["MA"]["auroc"] > 0.7
    gain = found["MC"]["auroc"] - found["MA"]["auroc"]
    assert found["MC"]["over_ma"] == pytest.approx(gain)
    assert found["MC"]["over_ma_low"] <= gain <= found["MC"]["over_ma_high"]


def test_one_class_probes_are_left_out_and_a_tied_vote_means_hallucinated():
    probes = pl.DataFrame(
        {
            "name": ["0", "1", "2"],
            "kind": "linear",
            "component": "residual",
            "position": "last",
            "head": None,
            "layer": [0, 1, 2],
            "one_class": [False, False, True],
            "threshold": 0.5,
            "validation_macro_f1": [0.4, 0.45, 0.9],
        }
    )
    values = dict(zip("012", np.array([[0.9, 0.2], [0.3, 0.4], [0.01, 0.01]]), strict=True))
    validation = ValidationData(values, np.array([True, False]), probes, "linear", 2, fused={})
    vote = METHODS["MV"](validation)
    assert (vote.scores(values) >= vote.threshold).tolist() == [True, False]
    assert METHODS["MA"](validation).scores(values).tolist() == [0.3, 0.4]
    assert METHODS["MC"](validation).scores(values).tolist() == [0.9, 0.2]
    assert METHODS["NLP"](validation) is None


def test_the_table_of_sites(trained_store):
    store = open_store(trained_store)
    sites = evaluate_probes(store).sites
    assert len(sites) == 12
    for row in sites.to_dicts():
        probes = store.sql(
            f"from probes where kind = 'linear' and component = '{row['component']}' and position ="
            f" '{row['position']}' order by one_class, validation_macro_f1 desc, layer, head"
        )
        assert (row["layer"], row["head"], row["auroc"]) == probes[
            "layer", "head", "test_auroc"
        ].row(0)
        assert row["mean_macro_f1"] == pytest.approx(probes["test_macro_f1"].mean())


def test_the_table_of_tokens_seen_reads_each_answer_so_far(trained_store):
    store, table = open_store(trained_store), evaluate_probes(trained_store).tokens
    assert table["tokens_seen"].to_list() == [0, 1, 2, 4]
    samples = store.samples()
    labels, lengths = samples["hallucinated"], samples["response_ids"].list.len().to_numpy()
    train, test = (samples["split"] == split for split in ("train", "test"))
    for row in table[1:].to_dicts():
        seen, layer = row["tokens_seen"], row["layer"]
        places = lengths.cumsum() - lengths + np.minimum(lengths, seen) - 1
        features = store.activations("residual", "tokens", layer)[places]
        c = store.sql(f"select c from probes where (position, layer) = ('token_{seen}', {layer})")
        plain = make_pipeline(StandardScaler(), LogisticRegression(C=c.item(), tol=1e-8))
        scores = plain.fit(features[train], labels.filter(train)).decision_function(features[test])
        assert row["auroc"] == pytest.approx(roc_auc_score(labels.filter(test), scores), abs=0.01)
        assert row["share_complete"] == (lengths[test] <= seen).mean()


def test_rows_without_a_verdict_are_counted_and_every_table_names_its_labels(store_copy):
    samples = open_store(store_copy).samples()
    store_verdicts(Snapshot.open(store_copy), samples[7:], "partial")
    train_probes(store_copy, labels="partial", components="mlp", workers=1)
    evaluation = evaluate_probes(store_copy)
    totals = evaluation.statistics.sum().row(0, named=True)
    assert (totals["rows"], totals["no_verdict"]) == (240, 7)
    assert totals["hallucinated"] == samples[7:]["hallucinated"].sum()
    assert not {"LP", "MA"} & set(evaluation.methods["method"])
    assert all("labels 'partial'" in table.title for table in tables_of(evaluation))


def test_a_run_without_test_rows_or_an_unknown_one_is_explained(store_copy):
    train_probes(store_copy, where="split <> 'test'", components="mlp", workers=1)
    with pytest.raises(DataError, match="0 test rows"):
        evaluate_probes(store_copy)
    with pytest.raises(StoreError, match=r"no probe run 'last' \(it has: first, given-"):
        evaluate_probes(store_copy, name="last")
