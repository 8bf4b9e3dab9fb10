"""Runs that predict a column or a label set, and runs that hold rows out by a condition."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, f1_score, log_loss, r2_score, roc_auc_score
from sklearn.preprocessing import StandardScaler

from probestack import ProbestackError, open_store
from probestack.cli import main
from probestack.config.decoding import ItiSettings
from probestack.config.train import TrainConfig
from probestack.detector.export import export_detector
from probestack.evaluate import evaluate_probes
from probestack.evaluate.report.page import Report
from probestack.extract.decoder_probes import load_head_shifts
from probestack.flows.preview import preview
from probestack.store.run_choice import finished_run
from probestack.store.snapshot import Snapshot
from probestack.store.verify import find_faults
from probestack.train import train_probes
from probestack.train.plan import begin_runs
from probestack.train.target_source import TargetSource
from probestack.train.targets import target_of_other_store, with_target_values
from tests.support.stores import extract_here, labelled_questions

SITES = {"components": ["residual", "attention"], "positions": ["last"], "layers": [0, 1]}
LETTER, NUMBER = pl.col("said").str.slice(-1), pl.int_range(pl.len())
ROWS = labelled_questions(240).with_columns(
    # Rows 0 and 1 ask the same, under different topics.
    question=pl.when(NUMBER == 1).then(pl.first("question")).otherwise("question"),
    letter=pl.when(NUMBER % 20 != 7).then(LETTER),
    size=1000 + 3 * LETTER.str.to_integer(base=16) + NUMBER % 5 / 4,
    vowel=LETTER.is_in(["a", "e"]),
    group=pl.lit("same"),
    **{"my rank": NUMBER % 3},
)
RUNS = {"letter": "multiclass", "size": "number", "vowel": "binary"}
C_VALUES = 0.001, 0.03, 1.0


@pytest.fixture(scope="module")
def plan(tmp_path_factory, tiny_model):
    """A store from a CSV file, with a run for each type of target and no other."""
    folder = tmp_path_factory.mktemp("targets")
    ROWS.write_csv(folder / "rows.csv")
    reading = {"response_column": "said", "label_column": "wrong", "label_means": "hallucinated"}
    plan = extract_here(tiny_model, folder / "rows.csv", folder / "store", reading=reading, **SITES)
    for name in RUNS:
        train_probes(plan.config.out, target=name, name=name, c_values=C_VALUES, workers=1)
    return plan


@pytest.fixture
def store(plan, tmp_path):
    return shutil.copytree(plan.config.out, tmp_path / "store")


def run_of(store, name):
    return finished_run(Snapshot.open(store).files, name)


def begin(store, **settings):
    return begin_runs([Snapshot.open(store)], TrainConfig.parse(settings))[0]


def by_split(store, target):
    """Return the features of one head and the target, for each split."""
    opened, where = open_store(store), f"{target} is not null"
    rows = opened.samples(where).join(ROWS.select("id", y=target), "id", maintain_order="left")
    features = opened.activations("attention", "last", 1, 2, where).astype(float)
    masks = ((rows["split"] == split).to_numpy() for split in ("train", "validation", "test"))
    return [(features[mask], rows["y"].to_numpy()[mask]) for mask in masks]


@pytest.mark.parametrize("target", ["letter", "size"])
def test_a_probe_is_scikit_learns_with_c_from_validation(store, target):
    (x, y), (x_validation, y_validation), (x_test, y_test) = by_split(store, target)
    scale, is_number = StandardScaler().fit(x).transform, target == "size"
    models = {
        c: (Ridge(1 / c) if is_number else LogisticRegression(C=c, tol=1e-8)).fit(scale(x), y)
        for c in C_VALUES
    }

    def loss(model):
        if is_number:
            return -model.score(scale(x_validation), y_validation)
        return log_loss(y_validation, model.predict_proba(scale(x_validation)))

    c, opened = min(models, key=lambda c: loss(models[c])), open_store(store)
    site = f"run = '{target}' and layer = 1 and head = 2"
    (probe,) = opened.sql(f"from probes where {site}").to_dicts()
    assert (probe["c"], probe["converged"]) == (c, True)
    directions, biases = opened.probe_weights("attention", "last", target, layer=1)
    outputs = x_test @ directions[2].T + biases[2]
    saved = opened.sql(f"from predictions where {site} and split = 'test'")
    saved = ROWS.select("id").join(saved, "id", maintain_order="left")
    if is_number:
        np.testing.assert_allclose(outputs, models[c].predict(scale(x_test)), atol=0.05)
        np.testing.assert_allclose(saved["score"], outputs, atol=0.01)
        assert probe["test_r2"] == pytest.approx(r2_score(y_test, saved["score"].cast(float)))
    else:
        np.testing.assert_allclose(outputs, models[c].decision_function(scale(x_test)), atol=0.05)
        predicted = models[c].classes_[outputs.argmax(1)]
        assert saved["target", "predicted_class"].rows() == [*zip(y_test, predicted, strict=True)]
        assert probe["test_accuracy"] == pytest.approx(accuracy_score(y_test, predicted))
        assert probe["test_macro_f1"] == pytest.approx(f1_score(y_test, predicted, average="macro"))


@pytest.mark.parametrize(
    ("target", "metric"), [("letter", "accuracy"), ("size", "r2"), ("vowel", "auroc")]
)
def test_the_best_site_on_validation_stands_beside_a_baseline(store, target, metric):
    assert run_of(store, target).target_type == RUNS[target]
    evaluation = evaluate_probes(store, name=target, by="topic")
    probes = open_store(store).sql(f"from probes where run = '{target}'")
    chosen = probes[f"test_{metric}"][probes[f"validation_{metric}"].arg_max()]
    (_, y), _, (_, y_test) = by_split(store, target)
    guess = np.full(len(y_test), y.mean() if metric == "r2" else pl.Series(y).mode().min())
    plain = {"accuracy": accuracy_score, "r2": r2_score, "auroc": roc_auc_score}[metric]
    assert dict(evaluation.methods["method", metric].rows()) == pytest.approx(
        {"linear": chosen, "baseline": plain(y_test, guess)}, abs=1e-4
    )
    assert evaluation.methods["over_baseline_low"][0] > 0
    assert evaluation.probes[metric].to_list() == pytest.approx(probes[f"test_{metric}"].to_list())
    assert evaluation.breakdown.filter(method="linear")["rows"].sum() == len(y_test)
    assert evaluation.statistics["no_target"].sum() == ROWS[target].null_count()
    assert f"probe run '{target}'" in str(evaluation)
    assert "hallucinat" not in str(evaluation)
    elsewhere = evaluate_probes(store, name=target, on=store)
    assert elsewhere.methods[metric].to_list() == pytest.approx(
        evaluation.methods[metric].to_list(), abs=1e-4
    )


def test_the_report_and_the_json_say_what_they_used(store, tmp_path, capsys):
    report = Report.of([evaluate_probes(store, name=name) for name in ("letter", "size")])
    for text in "<h1>Probes", "test R² of 'linear'", "Confusion matrix", "Predicted against true":
        assert text in report.html()
    report.write_tables(tmp_path)
    assert pl.read_csv(tmp_path / "1-classes.csv")["class"].to_list() == list("abcdef")
    main(["evaluate", str(store), "--run", "letter", "--json"])
    printed = capsys.readouterr()
    assert [row["method"] for row in json.loads(printed.out)] == ["linear", "baseline"]
    assert "run 'letter'" in printed.err
    assert "the target 'letter' (multiclass, 6 classes)" in printed.err


def test_a_target_run_is_never_a_default_or_a_detector(store, tmp_path):
    with pytest.raises(ProbestackError, match=r"only probe runs with a target.*letter, size"):
        evaluate_probes(store)
    train_probes(store, name="plain", components="residual", layers=0, fuse=False, workers=1)
    name = train_probes(store, target="given", components="residual", layers=0, workers=1)
    assert (run_of(store, name).spec.labels, run_of(store, "size").spec.labels) == ("given", "")
    assert evaluate_probes(store).run == "plain"
    ours, plain = run_of(store, name), run_of(store, "plain")
    assert ours.spec.target.classes == ("right", "hallucinated")
    assert ours.predictions().equals(plain.predictions())
    with pytest.raises(ProbestackError, match=r"predicts the target 'vowel'.*a detector needs"):
        export_detector(Snapshot.open(store), str(tmp_path / "detector"), "vowel")
    with pytest.raises(ProbestackError, match="iti needs"):
        load_head_shifts(ItiSettings(probe_store=str(store), probe_run="vowel"), str(tmp_path))


def test_a_run_needs_no_labels_and_resumes_in_smaller_batches(store, monkeypatch, capsys):
    whole = run_of(store, "letter").metrics()
    shutil.rmtree(store / "labels")
    shutil.rmtree(store / "probes")
    settings = {"target": "letter", "c_values": C_VALUES, "repeats": 1, "shuffles": 1}
    name = begin(store, **settings).name
    monkeypatch.setattr("probestack.train.worker._CLASS_LOGITS_AT_ONCE", 3 * 6 * 240)
    assert train_probes(store, workers=1, **settings) == name
    said = capsys.readouterr().err
    assert "Inferred the type of the target 'letter' (multiclass, 6 classes)" in said
    assert "Left out 12 of 240 rows, which have no target" in said
    assert run_of(store, name).metrics()["head", "c"].equals(whole["head", "c"])
    assert not find_faults(Snapshot.open(store).files)
    evaluation = evaluate_probes(store, name=name, by="topic")
    assert evaluation.repeats["runs"].to_list() == [2, 2]
    assert evaluation.shuffles["mean"][0] < 0.4 < evaluation.repeats["least"][0]


@pytest.mark.parametrize(
    ("texts", "asked", "expected", "values"),
    [
        (["TRUE", "false", "True", None], None, ("false", "true"), [1, 0, 1, None]),
        (["10", "9", "1e1", "2.0"], None, ("2", "9", "10"), [2, 1, 2, 0]),
        (["10", "9", "2"], "number", (), [10, 9, 2]),
        (["0.5", "NA", "2", "-3", "nan"], None, (), [0.5, None, 2, -3, None]),
        (["EU", "NA", "AS"], None, ("AS", "EU", "NA"), [1, 2, 0]),
        (["yes", "No"], "number", (), [1, 0]),
    ],
)
def test_text_is_read_as_the_type_that_it_looks_like(texts, asked, expected, values):
    rows = pl.DataFrame({"target": texts, "split": "train"})
    rows, target = with_target_values(rows, TargetSource("x", None, asked))
    assert (target.classes, rows["target_value"].to_list()) == (expected, values)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "colour"}, "own columns are topic, letter.*label sets are given"),
        ({"target": "group"}, "both the store and its input; write input.group"),
        ({"target": "input.group"}, "is 'same' in every row"),
        ({"target": "context"}, "is empty"),
        ({"target": "id"}, "240 classes.*may have 100"),
        ({"target": "references"}, "has lists"),
        ({"target": "letter", "target_type": "binary"}, "6 classes.*may have 2"),
        ({"target": "letter", "target_type": "number"}, "is to be a number.*but has '[a-f]'"),
        ({"target": "if(id = 'q3', '3 kg', size::text)"}, "mostly numbers, but also has '3 kg'"),
        ({"target": "letter", "probe": "saplma"}, "Only linear probes"),
        ({"target": "given", "labels": "match"}, "reads only one"),
        ({"target_type": "number"}, "needs a target"),
        ({"target": "letter", "test_where": "letter = 'a'"}, "no training row has the class 'a'"),
        ({"target": "topic", "test_where": "topic = 'odd'"}, "is 'even' in all .* train rows"),
        ({"test_where": "topic = 'Odd'"}, "No row is left to test on: none of the 240"),
        ({"test_where": "true"}, "No row is left to train on"),
        ({"test_where": "id <> 'q5'"}, "leaves too few other questions"),
        ({"test_where": "true); select (1"}, "one SQL expression"),
        ({"target": "1); select (1"}, "one SQL expression"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_anything_is_stored(store, settings, message):
    with pytest.raises(ProbestackError, match=message):
        begin(store, **settings)
    assert {path.name for path in (store / "probes").iterdir()} == set(RUNS)


def test_a_class_that_training_lacks_is_left_out_and_named(store, capsys):
    run = begin(store, target="letter", test_where="letter = 'a' or topic = 'odd'")
    assert run.spec.target.classes == tuple("bcdef")
    n_rows = (ROWS["letter"] == "a").sum()
    assert f"{n_rows} validation and test rows, since no training row has the class 'a'" in (
        capsys.readouterr().err
    )


def test_a_held_out_topic_is_the_only_test_and_shares_no_question(store, tmp_path, capsys):
    settings = {"test_where": "topic = 'odd'", "components": "residual", "layers": 0}
    run = run_of(store, train_probes(store, workers=1, **settings))
    tested, others = (run.rows.filter((pl.col("split") == "test") == b) for b in (True, False))
    assert tested["id"].to_list() == ROWS.filter(topic="odd")["id"].to_list()
    assert others["id"].to_list() == ROWS.filter(topic="even")["id"].to_list()[1:]
    n_train = len(others.filter(split="train"))
    counts = f"{n_train} train, {119 - n_train} validation, 120 test. Left out 1 row"
    assert counts in capsys.readouterr().err
    evaluation = evaluate_probes(store, by="topic")
    assert evaluation.breakdown["value", "rows"].unique().rows() == [("odd", 120)]
    assert "those where topic = 'odd'" in str(evaluation)
    detector = export_detector(Snapshot.open(store), str(tmp_path / "detector"))
    assert detector.test_metrics["rows"] == 120


def test_every_option_takes_a_column_by_the_same_names(store, tiny_model, tmp_path):
    found = []
    for name in '"my rank"', 'input."my rank"', '"My Rank"':
        conditions = {"where": f"{name}::int < 2", "test_where": f"{name}::int = 1"}
        found.append(begin(store, **conditions).rows)
    assert all(rows.equals(found[0]) and len(rows) == 159 for rows in found)
    for name in "my rank", "input.my rank", '"my rank"':
        assert begin(store, target=name).spec.target.classes == ("0", "1", "2")
        assert len(evaluate_probes(store, name="size", by=name).breakdown) == 3 * 2
    odd = {"where": "input.topic = 'odd'"}
    plan = extract_here(tiny_model, ROWS[:6], tmp_path / "odd", reading=odd, only=(), **SITES)
    assert plan.rows["id"].to_list() == ["q1", "q3", "q5"]


@pytest.mark.parametrize("settings", [{"target": "colour"}, {"test_where": "colour = 1"}])
def test_an_experiment_is_checked_before_it_extracts(plan, settings):
    preview([plan], id, TrainConfig(target="letter", test_where="topic = 'odd'"))
    with pytest.raises(ProbestackError, match="colour"):
        preview([plan], id, TrainConfig(**settings))


def test_another_store_may_have_only_some_classes(store):
    run = begin(store, target="['Yes', 'No', 'Maybe'][\"my rank\"::int + 1]")
    fewer = run.spec.target.model_copy(update={"name": "if(vowel, 'Yes', 'No')"})
    found = target_of_other_store(Snapshot.open(store), run, fewer)
    assert sorted(found.unique().rows()) == [("No", 1), ("Yes", 2)]


def test_classes_that_are_equal_as_fractions_stay_apart():
    rows = pl.DataFrame({"split": "train", "target": ["3.1", "3.10", "4", "4.0"]})
    _, target = with_target_values(rows, TargetSource("version", None, "multiclass"))
    assert set(target.classes) == {"3.1", "3.10", "4"}
