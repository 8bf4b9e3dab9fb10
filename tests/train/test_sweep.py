import numpy as np
import polars as pl
import pytest
from distributed import Client
from scipy.special import expit
from sklearn.metrics import f1_score, roc_auc_score

from probestack import ProbestackWarning, label_store, open_store
from probestack.errors import ConfigError, DataError, StoreError
from probestack.evaluate import evaluate_probes
from probestack.train import train_probes
from tests.support.stores import contents, extract_here, labelled_questions, relabel

ONE_ARRAY = {"components": "residual", "positions": "last"}


def probes(store, run):
    return open_store(store).sql(f"select * exclude (run) from probes where run = '{run}'")


def test_every_site_has_a_probe(trained_store):
    counts = probes(trained_store, "first").group_by("kind", "component").len()
    assert set(counts.iter_rows()) == {
        ("linear", "residual", 3 * (4 + 3)),  # also after 1, 2 and 4 tokens
        ("linear", "mlp", 3 * 4),
        ("linear", "attention", 3 * 4 * 4),
        ("saplma", "residual", 1),
        ("fused", None, 1),
        ("fused-early", None, 1),
    }


@pytest.mark.parametrize(("component", "head"), [("mlp", None), ("attention", 2)])
def test_saved_weights_predictions_and_metrics_agree(trained_store, component, head):
    store = open_store(trained_store)
    directions, biases = store.probe_weights(component, "last")
    site = (1,) if head is None else (1, head)
    scores = expit(store.activations(component, "last", 1, head) @ directions[site] + biases[site])

    chosen = f"component = '{component}' and position = 'last' and layer = 1"
    chosen += "" if head is None else f" and head = {head}"
    saved = store.sql(f"select id, score from predictions where {chosen}")
    samples = store.samples().join(saved, "id", maintain_order="left")
    np.testing.assert_allclose(samples["score"], scores, atol=1e-4)

    (probe,) = store.sql(f"from probes where {chosen}").to_dicts()
    for split in "validation", "test":
        labels, scores = samples.filter(split=split).select("hallucinated", "score")
        assert probe[f"{split}_auroc"] == pytest.approx(roc_auc_score(labels, scores))
        expected = f1_score(labels, scores.cast(float) >= probe["threshold"], average="macro")
        assert probe[f"{split}_macro_f1"] == pytest.approx(expected)


def test_training_an_older_run_again_says_that_it_is_not_the_default(store_copy, capsys):
    train_probes(store_copy, name="second", workers=1, layers=0, **ONE_ARRAY)
    assert "newer run" not in capsys.readouterr().err
    train_probes(store_copy, name="first", workers=1)
    assert "take the newer run 'second', unless you pass --run first" in capsys.readouterr().err


def test_labels_are_joined_by_id_and_not_by_order(store_copy):
    """Trap 10."""
    relabel(store_copy, "shuffled", lambda rows: rows.sample(fraction=1, shuffle=True, seed=0))
    train_probes(store_copy, name="second", labels="shuffled", workers=1)
    assert probes(store_copy, "second").equals(probes(store_copy, "first"))


def test_training_resumes_block_by_block(store_copy):
    expected = probes(store_copy, "first")
    for lost in store_copy.glob("probes/first/000[01][37].json"):
        lost.unlink()
    with pytest.raises(StoreError, match="lacks 4 of its 18 blocks"):
        evaluate_probes(store_copy)
    kept = {path: data for path, data in contents(store_copy).items() if "/00004" in str(path)}
    train_probes(store_copy, name="first", workers=1)
    assert kept.items() <= contents(store_copy).items()
    assert len(list(store_copy.glob("probes/first/00003-*"))) == 1
    assert probes(store_copy, "first").equals(expected)


def test_the_same_work_is_not_redone_and_a_run_is_never_overwritten(store_copy, no_scheduler):
    name = train_probes(store_copy, workers=1, **ONE_ARRAY)
    before = contents(store_copy)
    assert train_probes(store_copy, scheduler=no_scheduler, **ONE_ARRAY) == name
    with pytest.raises(StoreError, match="'first' exists"):
        train_probes(store_copy, name="first", seed=1)
    assert contents(store_copy) == before
    assert evaluate_probes(store_copy).run == name


def test_a_run_goes_stale_when_its_labels_change_or_the_store_grows(tiny_model, tmp_path):
    extract_here(tiny_model, labelled_questions(80), tmp_path)
    first = train_probes(tmp_path, workers=1, **ONE_ARRAY)
    expected = evaluate_probes(tmp_path).methods
    extract_here(tiny_model, labelled_questions(90), tmp_path)
    with pytest.warns(ProbestackWarning, match="stale"):
        assert evaluate_probes(tmp_path).methods.equals(expected)
    assert train_probes(tmp_path, workers=1, **ONE_ARRAY) != first
    relabel(tmp_path, "given", lambda rows: rows[1:])
    with pytest.warns(ProbestackWarning, match="stale"):
        open_store(tmp_path).probe_weights("residual", "last")


def test_an_unfinished_store_takes_a_flag(tiny_model, tmp_path):
    extract_here(tiny_model, labelled_questions(160), tmp_path, 80, only=[1])
    with pytest.raises(StoreError, match=r"unfinished.*--allow-unfinished"):
        train_probes(tmp_path)
    train_probes(tmp_path, allow_unfinished=True, workers=1, **ONE_ARRAY)
    with pytest.warns(ProbestackWarning, match="unfinished"):
        assert evaluate_probes(tmp_path).statistics["rows"].sum() == 80


def test_a_condition_another_split_and_another_kind(store_copy):
    settings = {"where": "input.topic = 'odd'", "resplit_seed": 5, "probe": "saplma", "layers": -1}
    train_probes(store_copy, name="odd", positions="last", workers=1, **settings)
    store = open_store(store_copy)
    used = store.sql("select distinct id, split from predictions where run = 'odd'")
    joined = store.samples().join(used, "id")
    assert joined["input"].struct["topic"].to_list() == ["odd"] * 120
    assert (joined["split"] != joined["split_right"]).any()
    assert probes(store_copy, "odd")["kind"].to_list() == ["saplma"] * 6 + ["linear"]


def test_activations_never_pass_through_the_scheduler(store_copy, scheduler):
    with Client(scheduler, set_as_default=False) as client:
        client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
        train_probes(store_copy, name="second", scheduler=scheduler)
        prefixes = client.run_on_scheduler(
            lambda dask_scheduler: {
                name: prefix.nbytes_total for name, prefix in dask_scheduler.task_prefixes.items()
            }
        )
        transfers = client.run(lambda dask_worker: len(dask_worker.transfer_incoming_log))
    assert prefixes["block"] < 1000
    assert set(transfers.values()) == {0}


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"labels": "all_wrong"}, DataError, r"All \d+ train rows are hallucinated.*both classes"),
        ({"where": "split <> 'validation'"}, DataError, "No validation row"),
        ({"where": "false"}, DataError, "No row has a verdict"),
        ({"where": "colour = 1"}, StoreError, "colour"),
        ({"labels": "nope"}, StoreError, "no label set 'nope'"),
        ({"positions": "answer_max"}, ConfigError, "'answer_max' is not captured"),
        ({"probe": "forest"}, ConfigError, "no probe 'forest'"),
        ({"name": "../up"}, StoreError, "cannot name a probe run"),
        ({"layer": 1}, ConfigError, "'layer' is not a known setting"),
    ],
)
def test_mistakes_are_refused_before_any_work(store_copy, settings, error, message):
    label_store(store_copy, lambda *_: True, name="all_wrong")
    before = contents(store_copy)
    with pytest.raises(error, match=message):
        train_probes(store_copy, **settings)
    assert contents(store_copy) == before


def test_a_question_that_is_in_test_is_not_trained_on(tiny_model, tmp_path):
    rows = labelled_questions(60).with_columns(split=pl.lit("train"))
    again = rows[:10].with_columns(pl.col("id") + " again", split=pl.lit("test"))
    extract_here(tiny_model, pl.concat([rows, again]), tmp_path)
    train_probes(tmp_path, workers=1, **ONE_ARRAY)
    used = open_store(tmp_path).sql("select distinct id from predictions")["id"]
    assert set(used) == {*rows["id"][10:], *again["id"]}


def test_passing_over_an_unfinished_run_is_said(store_copy):
    train_probes(store_copy, name="second", workers=1, **ONE_ARRAY)
    (store_copy / "probes/second/00000.json").unlink()
    with pytest.warns(ProbestackWarning, match="'second', is unfinished; using 'first'"):
        evaluate_probes(store_copy)


def test_a_question_that_is_in_validation_is_not_trained_on(tiny_model, tmp_path):
    rows = labelled_questions(60).with_columns(split=pl.Series(["train", "test"] * 30))
    again = rows[:20:2].with_columns(pl.col("id") + " again", split=pl.lit("validation"))
    extract_here(tiny_model, pl.concat([rows, again]), tmp_path)
    train_probes(tmp_path, workers=1, **ONE_ARRAY)
    trained = open_store(tmp_path).sql("select id from predictions where split = 'train'")["id"]
    assert set(trained) == set(rows["id"][20::2])


def test_one_question_over_many_contexts_is_not_fused_and_gets_a_caution(
    tiny_model, tmp_path, capsys
):
    rows = labelled_questions(90).with_columns(
        context="question",
        question=pl.lit("Summarise."),
        split=pl.Series(["train", "validation", "test"] * 30),
    )
    extract_here(tiny_model, rows, tmp_path, shots=0)
    train_probes(tmp_path, workers=1, **ONE_ARRAY)
    assert "Nothing is fused" in capsys.readouterr().err
    assert "the test has only 1" in str(evaluate_probes(tmp_path))


def test_the_settings_of_another_kind_leave_the_baselines_alone(store_copy):
    settings = {"probe": "mass-mean", "epochs": 1, "learning_rate": 0.5, "c_values": 9}
    train_probes(store_copy, workers=1, **settings, **ONE_ARRAY)
    found, expected = (
        evaluate_probes(store_copy, name=name).methods.filter(pl.col("method").is_in(["LP", "NLP"]))
        for name in (None, "first")
    )
    assert found["brier"].to_list() == pytest.approx(expected["brier"].to_list())


def test_a_run_of_token_probes_alone_is_evaluated(store_copy):
    train_probes(store_copy, positions="tokens", workers=1)
    text = str(evaluate_probes(store_copy))
    assert "By answer tokens seen" in text
    assert "Table 2" not in text
