"""Applying a run's probes to the store of another checkpoint."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.metrics import f1_score, roc_auc_score

from probestack import ProbestackWarning, open_store
from probestack.cli import main
from probestack.errors import ConfigError, ModelError
from probestack.evaluate import evaluate_probes
from probestack.train import train_probes
from tests.support.stores import extract_here, labelled_questions, relabel
from tests.support.tiny import save_tiny_model

SITES = {"components": ("residual", "attention"), "positions": ("last",)}
ROWS = labelled_questions(240)


@pytest.fixture(scope="module")
def base(trained_store, tmp_path_factory):
    store = shutil.copytree(trained_store, tmp_path_factory.mktemp("base") / "base")
    train_probes(store, name="plain", workers=1, **SITES)
    return store


@pytest.fixture(scope="module")
def edited_model(tiny_model, tmp_path_factory):
    """Only its last MLP differs, so every other site keeps its values."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("edited") / "edited-llama")
    weights, name = load_file(folder / "model.safetensors"), "model.layers.2.mlp.down_proj.weight"
    weights[name] = 5 * torch.randn(weights[name].shape, generator=torch.Generator().manual_seed(0))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def edited(edited_model):
    """It has the base's rows but the first 20, in reverse order and all in its test split."""
    rows = ROWS[20:].reverse().with_columns(split=pl.lit("test"))
    extract_here(edited_model, rows, edited_model.parent / "edited", **SITES)
    return edited_model.parent / "edited"


@pytest.fixture(scope="module")
def evaluation(base, edited):
    return evaluate_probes(base, on=edited, other_model=True)


def last_layer_logits(base, store, ids):
    directions, biases = open_store(base).probe_weights("residual", "last")
    logits = open_store(store).activations("residual", "last", 2) @ directions[2] + biases[2]
    by_id = dict(zip(open_store(store).samples()["id"], logits, strict=True))
    return np.array([by_id[each] for each in ids])


def test_the_change_is_that_of_a_plain_paired_bootstrap_on_unseen_rows(base, edited, evaluation):
    rows = open_store(base).samples("split = 'test'").join(ROWS[20:], "id", "semi")
    assert evaluation.statistics["rows"].item() == len(rows) < 60
    labels = rows["hallucinated"].to_numpy()
    before, after = (last_layer_logits(base, store, rows["id"]) for store in (base, edited))
    found = evaluation.changes.row(by_predicate=pl.col("method") == "LP", named=True)
    assert found["auroc_before"] == pytest.approx(roc_auc_score(labels, before))
    assert found["auroc_after"] == pytest.approx(roc_auc_score(labels, after))
    assert found["auroc_change"] == pytest.approx(found["auroc_after"] - found["auroc_before"])
    changes = [
        roc_auc_score(labels[drawn], after[drawn]) - roc_auc_score(labels[drawn], before[drawn])
        for drawn in np.random.default_rng(1).integers(len(rows), size=(300, len(rows)))
    ]
    ends = found["auroc_change_low"], found["auroc_change_high"]
    assert ends == pytest.approx(np.quantile(changes, [0.025, 0.975]), abs=0.04)
    site = "run = 'plain' and kind = 'linear' and component = 'residual' and layer = 2"
    threshold = open_store(base).sql(f"select threshold from probes where {site}").item()
    flagged = after >= np.log(threshold / (1 - threshold))
    assert found["macro_f1_after"] == pytest.approx(f1_score(labels, flagged, average="macro"))


def test_only_the_edited_layer_changes(evaluation):
    layers = evaluation.layer_changes
    assert len(layers) == 6
    is_edited = (pl.col("component") == "residual") & (pl.col("layer") == 2)
    assert layers.filter(is_edited)["auroc_change"].item() < -0.1
    assert not layers.filter(~is_edited).select("^auroc_change.*$").to_numpy().any()
    heads = evaluation.probes.filter(component="attention").sort(
        "one_class", "validation_macro_f1", descending=[False, True], maintain_order=True
    )
    best = heads.unique("layer", keep="first").sort("layer")["head"]
    assert layers.filter(component="attention")["head"].equals(best)
    assert "for tiny-llama and" in evaluation.verdict[1]
    assert "not all that changed" not in str(evaluation)


def test_the_commands_print_and_report_the_change(base, edited, evaluation, tmp_path, capsys):
    arguments = [str(base), "--on", str(edited), "--other-model"]
    main(["evaluate", *arguments, "--json"])
    printed = [row["auroc_change"] for row in json.loads(capsys.readouterr().out)]
    assert printed == pytest.approx(evaluation.changes["auroc_change"].to_list())
    main(["report", *arguments, "--out", str(tmp_path / "r.html"), "--tables", str(tmp_path)])
    page = (tmp_path / "r.html").read_text()
    for text in "Change from tiny-llama to edited-llama", "Change in test AUROC":
        assert text in page
    assert str(edited.parent) not in page
    assert len(pl.read_csv(tmp_path / "1-layer-changes.csv")) == 6
    assert (tmp_path / "1-layer-changes.md").read_text().count("| layer ") == 3


def test_whatever_else_differs_is_named(base, edited, edited_model, tmp_path):
    relabelled = shutil.copytree(edited, tmp_path / "relabelled")
    relabel(relabelled, "flipped", lambda rows: rows.with_columns(~pl.col("hallucinated")))
    found = evaluate_probes(base, on=relabelled, labels="flipped", other_model=True)
    assert f"Caution: {found.statistics['rows'].item()} of those verdicts differ" in str(found)
    by_length = found.changes.filter(method="length")
    assert by_length["auroc_after"].item() == pytest.approx(1 - by_length["auroc_before"].item())

    rows = ROWS[:100].with_columns(pl.col("said") + "!")
    extract_here(edited_model, rows, tmp_path / "reworded", instruction="Guess.", **SITES)
    text = str(evaluate_probes(base, on=tmp_path / "reworded", other_model=True))
    assert "of those answers differ" in text
    assert "the stores' prompts differ" in text


def test_stores_without_shared_rows_are_tested_but_not_paired(base, edited_model, tmp_path):
    extract_here(edited_model, labelled_questions(340)[240:], tmp_path, **SITES)
    with pytest.warns(ProbestackWarning, match="No paired change.*share 0 test rows"):
        found = evaluate_probes(base, on=tmp_path, other_model=True)
    assert found.changes is found.layer_changes is None
    assert "fused" in found.methods["method"]


def test_the_flag_is_needed_and_needs_a_store(base, edited):
    with pytest.raises(ModelError, match="only the same model, unless --other-model"):
        evaluate_probes(base, on=edited)
    with pytest.raises(ConfigError, match="give it with --on"):
        evaluate_probes(base, other_model=True)
    with pytest.raises(ConfigError, match="True or False"):
        evaluate_probes(base, on=edited, other_model="no")


@pytest.mark.parametrize(
    ("size", "reason"),
    [
        ({"num_hidden_layers": 2}, "the first has 3 layers and the second has 2"),
        ({"hidden_size": 16}, "'residual' at layer 0 is 32 wide in the first and 16 wide"),
        ({"num_attention_heads": 2}, "'attention' at layer 0 is 4 x 8 wide .* 2 x 16 wide"),
    ],
)
def test_another_shape_is_refused_by_name(base, tmp_path, size, reason):
    extract_here(save_tiny_model(tmp_path / "smaller", **size), ROWS[:4], tmp_path / "store")
    with pytest.raises(ModelError, match=f"for tiny-llama, and do not fit smaller .*{reason}"):
        evaluate_probes(base, on=tmp_path / "store", other_model=True)
