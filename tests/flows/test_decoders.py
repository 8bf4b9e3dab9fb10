"""From samples to scores, probes and decoders, and on to the report."""

import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from probestack import Detector, ProbestackError, label_store, open_store
from probestack.cli import main
from probestack.evaluate import evaluate_probes
from probestack.evaluate.decoders import compare_decoders
from probestack.flows import run_experiment
from probestack.methods.steering import shift_towards_right
from probestack.store.derived import StoredScore, find_score, write_score
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support import plain_decoders
from tests.support.browser import chromium, open_report
from tests.support.plain import load_plain, plain_pass
from tests.support.stores import extract_here, questions
from tests.support.tiny import END, save_tiny_model

PROMPT = {"shots": 0, "max_new_tokens": 4, "dtype": "float32", "positions": ("last", "prompt_last")}
LIMITS = 4, {END}
MAIN = pl.col("draw") == 0


@pytest.fixture(scope="module")
def rows(tiny_model, tmp_path_factory):
    """About half of the references are what the model answers."""
    rows = questions(200).with_columns(context=pl.when(topic="odd").then(pl.lit("Add them up.")))
    extract_here(tiny_model, rows, store := tmp_path_factory.mktemp("answers"), **PROMPT)
    said = open_store(store).samples()["response"]
    echoed = said.str.contains(r"\w") & pl.Series(np.arange(200) % 5 < 3)
    return rows.with_columns(answer=said.zip_with(echoed, rows["answer"]))


@pytest.fixture(scope="module")
def run(tiny_model, rows, tmp_path_factory, prefect_url):
    out = tmp_path_factory.mktemp("decoders")

    def run(**data):
        tables = {name: {"path": rows, "labeller": "exact", **own} for name, own in data.items()}
        experiment = {"out": out, "models": [tiny_model], "extract": PROMPT, "data": tables}
        return run_experiment(experiment | {"cluster": {"workers": 1}})

    run.stores, run.report = out / "tiny-llama", out / "report.html"
    return run


SAMPLED = {"samples": 3, "temperature": 0.3, "sample_activations": True}


@pytest.fixture(scope="module")
def greedy(run):
    (evaluation,) = run(greedy=SAMPLED)
    main(["export", evaluation.store, "--out", str(run.stores / "detector")])
    return evaluation


@pytest.fixture(scope="module")
def decoded(run, greedy):
    steering = {"decoder": "iti", "probe_store": greedy.store, "probe_run": greedy.run, "heads": 3}
    decoders = {
        "iti": steering | {"strength": 4},
        "iti-0": steering | {"strength": 0},
        "dola": {"decoder": "dola", "early_layers": [0, 1]},
        "cad": {"decoder": "cad"},
        "opera": {"decoder": "opera", "beams": 2, "strength": 0},
        "rerank": {"decoder": "rerank", "detector": str(run.stores / "detector"), "samples": 3},
    }
    run(greedy=SAMPLED, **{name: own | {"splits": "test"} for name, own in decoders.items()})
    return {name: open_store(run.stores / name) for name in ("greedy", *decoders)}


def test_scores_are_methods_with_a_cost(greedy):
    store = open_store(greedy.store)
    tested = store.samples(pl.col("split") == "test")
    mains = tested.filter(MAIN).drop_nulls("hallucinated")
    surprisals = (
        tested.filter(~MAIN).group_by("id").agg(pe=-pl.col("token_logprobs").list.sum().mean())
    )
    expected = roc_auc_score(
        mains["hallucinated"], mains.join(surprisals, "id", maintain_order="left")["pe"]
    )
    by_name = greedy.methods.rows_by_key("method", named=True, unique=True)
    assert by_name["MC-entropy"]["auroc"] == pytest.approx(expected)
    n_tokens = tested.join(mains, "id", "semi")["response_ids"].list.len()
    assert by_name["MC-entropy"]["passes"] == pytest.approx(1 + n_tokens.sum() / len(mains))
    assert by_name["fused"]["passes"] == pytest.approx(1 + n_tokens[::4].mean())
    assert by_name["fused-early"]["passes"] == 1
    assert greedy.statistics["rows"].sum() == 200
    transferred = evaluate_probes(store, name=greedy.run, on=greedy.store).methods
    assert transferred["auroc"].to_list() == pytest.approx(greedy.methods["auroc"].to_list())


def test_samples_join_the_training_rows_and_no_others(greedy):
    sites = {"components": "mlp", "positions": "last", "workers": 1}
    name = train_probes(greedy.store, with_samples=True, **sites)
    used = open_store(greedy.store).sql(f"from predictions where run = '{name}' and kind = 'fused'")
    assert dict(used.group_by("split").agg(pl.max("draw")).rows()) == {
        "train": 3,
        "validation": 0,
        "test": 0,
    }
    assert evaluate_probes(greedy.store, name=name).statistics.equals(greedy.statistics)


def test_entropy_probes_need_no_reference_and_no_test_row(greedy):
    files, store = Snapshot.open(greedy.store).files, open_store(greedy.store)
    with pytest.raises(ProbestackError, match="has no score 'semantic-entropy-discrete'"):
        label_store(store, "semantic-entropy")
    table, splits = find_score(files, "MC-entropy").table, store.samples(MAIN).select("id", "split")
    verdicts = []
    for factor in 100, 1:
        scale = pl.when(split="test").then(factor).otherwise(1)
        scaled = table.join(splits, "id").with_columns(score=pl.col("score") * scale)
        write_score(files, StoredScore("semantic-entropy-discrete", {"model": "m"}, scaled))
        label_store(store, "semantic-entropy")
        verdicts.append(
            store.samples("draw = 0 and split = 'train'", "semantic-entropy")["hallucinated"]
        )
    assert verdicts[0].equals(verdicts[1])
    name = train_probes(store, labels="semantic-entropy", components="mlp", workers=1)
    against_truth = evaluate_probes(store, name=name, labels="exact").methods.filter(method="fused")
    listed = evaluate_probes(store, name=greedy.run).costs.filter(method="semantic-entropy-probe")
    assert listed["auroc"].item() == against_truth["auroc"].item()

    with pytest.raises(ProbestackError, match="No sampled training answer has a verdict"):
        train_probes(store, labels="semantic-entropy", with_samples=True)
    train_probes(
        store,
        labels="semantic-entropy",
        where="split != 'test'",
        positions="last",
        workers=1,
    )
    assert evaluate_probes(store, name=greedy.run).costs[-1].equals(listed)


def test_the_worked_example_of_a_shift():
    values = np.array([[2, 0], [4, 0], [0, 0], [2, 0]], float)[:, None]
    shift = 15 * shift_towards_right(values, np.array([False, False, True, True]))
    assert shift[0].tolist() == pytest.approx([21.213, 0], abs=1e-3)


def test_iti_shifts_the_best_heads_by_the_training_rows(decoded, greedy, tiny_model):
    source, plain, shifts = decoded["greedy"], load_plain(tiny_model), {}
    best = source.sql(
        f"select layer, head from probes where run = '{greedy.run}' and component = 'attention' "
        "and position = 'last' order by validation_macro_f1 desc, layer, head limit 3"
    )
    for layer, head in best.iter_rows():
        right, wrong = (
            source.activations(
                "attention", "last", layer, head, f"draw = 0 and split = 'train' and {each}"
            )
            for each in ("not hallucinated", "hallucinated")
        )
        theta = (line := right.mean(0) - wrong.mean(0)) / np.linalg.norm(line)
        sigma = (np.concatenate([right, wrong]) @ theta).std()
        shifts.setdefault(layer, np.zeros((4, 8)))[head] = 4 * sigma * theta
    for row in decoded["iti"].samples().head(8).to_dicts():
        assert row["response_ids"] == plain_decoders.iti(plain, row["prompt_ids"], shifts, *LIMITS)
    unsteered = source.samples("draw = 0 and split = 'test'")["response_ids"]
    assert decoded["iti-0"].samples()["response_ids"].equals(unsteered)
    assert not decoded["iti"].samples()["response_ids"].equals(unsteered)


def test_cad_leaves_out_the_context_line(decoded, tiny_model):
    from transformers import AutoTokenizer

    plain, tokenizer = load_plain(tiny_model), AutoTokenizer.from_pretrained(tiny_model)
    for row in decoded["cad"].samples().head(8).to_dicts():
        text = tokenizer.decode(row["prompt_ids"][1:]).replace("Context: Add them up.\n", "")
        expected = plain_decoders.cad(plain, row["prompt_ids"], tokenizer.encode(text), 1, *LIMITS)
        assert row["response_ids"] == expected


def test_rerank_gives_the_sample_that_the_detector_trusts_most(decoded, run, tiny_model):
    from probestack.engine.requests import Answer
    from probestack.extract.decoder_probes import _load_detector

    scorer = _load_detector(str(run.stores / "detector")).decoder_fields["scorer"]
    plain = load_plain(tiny_model)
    assert Detector.load(run.stores / "detector").method == "fused"
    for _, own in decoded["rerank"].samples().head(24).group_by("id"):
        (chosen, *samples), scores = own.to_dicts(), []
        for row in samples:
            arrays, logprobs, entropies = plain_pass(plain, row["prompt_ids"], row["response_ids"])
            answer = Answer(row["response_ids"], logprobs.tolist(), entropies.tolist())
            states = {site: values[None] for site, values in arrays.items()}
            scores += list(scorer.scores(states, [0, 1, 2], [answer]))
        assert chosen["response_ids"] == samples[np.argmin(scores)]["response_ids"]


@pytest.mark.parametrize("name", ["dola", "cad", "opera", "rerank"])
def test_each_store_holds_the_states_of_its_own_answers(decoded, tiny_model, name):
    plain, states = (
        load_plain(tiny_model),
        decoded[name].activations("residual", "last", where=MAIN),
    )
    for row, found in zip(decoded[name].samples(MAIN).head(6).to_dicts(), states, strict=False):
        arrays, logprobs, _ = plain_pass(plain, row["prompt_ids"], row["response_ids"])
        np.testing.assert_allclose(found, arrays["residual", "last"], rtol=2e-3, atol=2e-3)
        np.testing.assert_allclose(row["token_logprobs"], logprobs, atol=1e-4)


def test_the_report_compares_the_stores_and_plots_the_costs(decoded, greedy, run, tmp_path):
    with chromium(tmp_path / "profile") as page:
        open_report(page, run.report)
        assert page.get_log("browser") == []
        lines = page.find_elements("css selector", ".decoders tbody tr")
        assert [line.text.split()[2] for line in lines] == list(decoded)[1:]
        (chart,) = page.find_elements("xpath", "//figure[figcaption/h4='AUROC against cost']")
        assert "self-consistency" in chart.text

    stores = [str(run.stores / name) for name in ("iti-0", "cad", "greedy")]
    main(
        [
            "report",
            *stores,
            *("--name", greedy.run),
            "--labels",
            "exact",
            "--out",
            str(tmp_path / "r.html"),
            "--tables",
            str(tmp_path),
        ]
    )
    same, cad = pl.read_csv(tmp_path / "decoders.csv").to_dicts()
    assert [same[key] for key in ("fixed", "broken", "gain_low", "gain_high")] == [0, 0, 0, 0]
    before, after = (
        ~decoded[name].samples("draw = 0 and split = 'test'")["hallucinated"].fill_null(True)
        for name in ("greedy", "cad")
    )
    assert (cad["questions"], cad["right"]) == (len(after), pytest.approx(after.mean()))
    assert (cad["fixed"], cad["broken"]) == ((after & ~before).sum(), (before & ~after).sum())
    assert cad["gain_low"] < cad["gain"] == pytest.approx(after.mean() - before.mean())


def test_probes_of_another_model_or_of_these_test_rows(greedy, rows, tiny_model, tmp_path):
    steering = {"decoder": "iti", "probe_store": greedy.store, "probe_run": greedy.run, **PROMPT}
    other = save_tiny_model(tmp_path / "other", seed=1)
    with pytest.raises(ProbestackError, match="fit only the same model"):
        extract_here(other, rows, tmp_path / "store", heads=3, **steering)
    with pytest.raises(ProbestackError, match="has 12 probes of attention heads"):
        extract_here(tiny_model, rows, tmp_path / "store", **steering)
    plan = extract_here(
        tiny_model, rows[:40], tmp_path / "store", reading={"split_seed": 5}, heads=3, **steering
    )
    assert "of these test questions" in plan.notes[-1]
    assert str(tmp_path.parent) not in json.dumps(plan.manifest.recipe.model_dump())


def test_a_detector_is_of_one_greedy_answer(decoded, greedy, run, tmp_path, capsys):
    for arguments, message in (
        ([run.stores / "cad"], "export from a greedy store"),
        ([greedy.store, "--name", greedy.run, "--method", "mc-entropy"], "needs samples"),
    ):
        with pytest.raises(SystemExit):
            main(["export", *map(str, arguments), "--out", str(tmp_path)])
        assert message in capsys.readouterr().err


def test_a_steered_store_keeps_its_probes_and_only_its_like_are_compared(
    rows, tiny_model, tmp_path
):
    source, sites = tmp_path / "source", {"components": "attention", "workers": 1}
    extract_here(tiny_model, rows, source, **PROMPT)
    steering = PROMPT | {
        "decoder": "iti",
        "probe_store": str(source),
        "heads": 2,
        "max_new_tokens": 2,
    }
    for name, n_rows in ("first", 20), ("second", 40):
        train_probes(source, name=name, seed=n_rows, **sites)
        plan = extract_here(tiny_model, rows[:n_rows], tmp_path / "steered", **steering)
        assert "the probes of the run 'first'" in plan.notes[-1]
    with pytest.warns(Warning, match="is not compared with source: its token limit differs"):
        assert (
            compare_decoders(
                {name: Snapshot.open(tmp_path / name) for name in ("source", "steered")}
            )
            is None
        )
