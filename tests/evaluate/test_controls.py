"""What shows that a figure is no leak and no accident of the split."""

import polars as pl
import pytest

from probestack import open_store
from probestack.detector.export import export_detector
from probestack.evaluate.evaluation import evaluate_probes, run_under_test
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.stores import extract_here, labelled_questions, relabel

ONE_ARRAY = {"components": "residual", "positions": "last"}


def test_other_test_labels_change_no_weight_choice_or_threshold(store_copy, tmp_path):
    changed = pl.col("hallucinated") ^ ((pl.col("split") == "test") & (pl.row_index() % 3 > 0))
    relabel(store_copy, "changed", lambda rows: rows.with_columns(changed))
    train_probes(store_copy, name="second", labels="changed", workers=1)
    runs = "first", "second"

    def learnt(run):
        export_detector(Snapshot.open(store_copy), str(tmp_path / run), run)
        files = sorted((store_copy / "probes" / run).glob("0*/*"))
        files.append(tmp_path / run / "weights.safetensors")
        return [path.read_bytes() for path in files if path.name != "metrics.parquet"]

    assert len(learnt_first := learnt("first")) > 40
    assert learnt("second") == learnt_first
    before, after = (
        open_store(store_copy).sql(f"select * exclude (run) from probes where run = '{run}'")
        for run in runs
    )
    assert after.drop("^test_.*$").equals(before.drop("^test_.*$"))
    before, after = (evaluate_probes(store_copy, name=run) for run in runs)
    assert run_under_test(after).rules == run_under_test(before).rules
    assert after.sites["layer", "head"].equals(before.sites["layer", "head"])
    assert after.tokens["layer"].equals(before.tokens["layer"])
    assert (after.methods["auroc"] != before.methods["auroc"]).all()


def test_shuffled_labels_leave_every_method_at_chance(tiny_model, tmp_path):
    rows = labelled_questions(1800).with_columns(split=pl.Series(["train", *["test"] * 5] * 300))
    sites = {"components": ["residual"], "positions": ["last", "prompt_last"], "layers": [1, 2]}
    extract_here(tiny_model, rows, tmp_path, **sites)
    name = train_probes(tmp_path, shuffles=10, epochs=1, workers=1)
    evaluation = evaluate_probes(tmp_path)
    assert evaluation.run == name
    assert open_store(tmp_path).sql("select distinct run from probes").item() == name
    assert evaluation.methods.filter(method="fused")["auroc"].item() > 0.75
    control = evaluation.shuffles
    assert set(control["method"]) == set(evaluation.methods["method"])
    assert control.filter(method="fused")["runs"].item() == 10
    assert (control["mean"] - 0.5).abs().max() < 0.03
    assert control["deviation"].min() > 0


def test_repeats_are_runs_on_other_splits(store_copy):
    train_probes(store_copy, name="thrice", repeats=2, workers=1, **ONE_ARRAY)
    train_probes(store_copy, name="alone", resplit_seed=2, workers=1, **ONE_ARRAY)
    aurocs = {
        name: evaluate_probes(store_copy, name=name).methods.filter(method="MA")["auroc"].item()
        for name in ("thrice", "thrice+split1", "alone")
    }
    evaluation = evaluate_probes(store_copy, name="thrice")
    (found,) = evaluation.repeats.filter(method="MA").to_dicts()
    assert (found["runs"], found["mean"]) == (3, pytest.approx(sum(aurocs.values()) / 3))
    assert found["least"] < found["most"]
    assert "Over splits" in str(evaluation)
