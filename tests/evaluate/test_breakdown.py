import json

import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from probestack import ProbestackError, open_store
from probestack.cli import main
from probestack.evaluate import evaluate_probes
from tests.support.stores import contents, saved_scores

TOPIC = pl.col("input").struct["topic"]


@pytest.mark.parametrize(
    ("by", "value"),
    [
        ("topic", TOPIC),
        ("Topic", TOPIC),
        ("input.topic", TOPIC),
        ("len(response_ids) > 3", pl.col("response_ids").list.len() > 3),
    ],
)
def test_each_value_has_the_auroc_of_its_rows(trained_store, by, value):
    store = open_store(trained_store)
    rows = store.samples().with_columns(score=saved_scores(store, "fused"), value=value.cast(str))
    found = evaluate_probes(store, by=by).breakdown.filter(method="fused")
    assert len(found) == 2
    for row in found.to_dicts():
        some = rows.filter(split="test", value=row["value"])["hallucinated", "score"]
        assert (row["rows"], row["auroc"]) == (len(some), pytest.approx(roc_auc_score(*some)))


@pytest.mark.parametrize(
    ("by", "n_values"),
    [
        ("token_logprobs[1]", 4),
        ("id[2:]::int + 10**7", 4),
        ("id", 38),
        ("context", 1),
        ("hallucinated", 2),
    ],
)
def test_any_column_gives_a_short_table_of_all_rows(trained_store, by, n_values):
    evaluation = evaluate_probes(trained_store, by=by)
    found = evaluation.breakdown.filter(method="PE")
    assert len(found) == n_values
    assert found["rows"].sum() == evaluation.statistics.filter(split="test")["rows"].item()
    assert f"By {by}" in str(evaluation)


@pytest.mark.parametrize(("by", "message"), [("colour", "colour"), ("references", "the lists in")])
def test_a_column_that_cannot_be_used_is_named(trained_store, by, message):
    with pytest.raises(ProbestackError, match=message):
        evaluate_probes(trained_store, by=by)


def test_the_json_is_still_a_list_of_methods(trained_store, capsys):
    main(["evaluate", str(trained_store), "--by", "topic", "--json"])
    first = json.loads(capsys.readouterr().out)[0]
    assert (first["method"], "macro_f1" in first) == ("PE", True)
    assert [part["value"] for part in first["breakdown"]] == ["even", "odd"]


def test_an_expression_cannot_change_the_store(store_copy):
    before = contents(store_copy)
    write = f"copy (select 1 a, 2 b) to '{store_copy}' (format csv, partition_by a, overwrite)"
    with pytest.raises(ProbestackError):
        evaluate_probes(store_copy, by=f"1); {write}; select (1")
    assert contents(store_copy) == before
