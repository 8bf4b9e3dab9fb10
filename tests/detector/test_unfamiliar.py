"""Rows that are unlike a detector's training rows, and rows that are not."""

import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import mahalanobis
from sklearn.decomposition import PCA

from probestack import Detector, ProbestackWarning, open_store
from probestack.cli import main
from probestack.detector.export import export_detector
from probestack.methods.detector_folder import SavedDetector
from probestack.methods.familiarity.profile import RowProfile
from probestack.methods.familiarity.states import distance_limit, distances, fit_gaussian
from probestack.methods.scoring import Scorer
from probestack.store.snapshot import Snapshot

ROOT = Path(__file__).parents[2]
DEMO = pl.read_ndjson(ROOT / "examples/demo-questions.jsonl").select(
    "question", context=None, response=pl.col("answer").list.first(), group="question"
)


@pytest.fixture(scope="module")
def profile():
    return RowProfile.of(DEMO[:900])


def reasons_for(profile, question="Who wrote Emma?", response="Jane Austen"):
    rows = pl.DataFrame({"question": question, "response": response})
    return profile.text_reasons(rows.with_columns(context=None))


def test_few_held_out_rows_raise_an_alarm_and_other_languages_do(profile):
    assert np.mean(list(map(bool, profile.text_reasons(DEMO[900:])))) <= 0.02
    others = pl.read_ndjson(ROOT / "benchmarks/other-languages.jsonl")
    found = pl.Series(
        "question language" in own for own in reasons_for(profile, others["question"])
    )
    assert found.filter(others["latin"]).mean() > 0.9
    assert found.filter(~others["latin"]).all()


def test_the_usual_language_is_that_of_the_training_rows():
    russian = pl.DataFrame({"question": [f"Сколько будет {n} плюс два?" for n in range(60)]})
    profile = RowProfile.of(
        russian.with_columns(context=None, response=pl.lit("5"), group="question")
    )
    found = reasons_for(profile, ["Сколько будет 70 плюс два?", "What is 70 plus two?"], "72")
    assert found == [[], ["question language"]]


def test_a_restyled_answer_is_familiar_and_an_essay_is_not(profile):
    styles = ["Paris.", "paris", "PARIS!", "**Paris**", "π", "I believe it is Paris, if I recall."]
    assert not any(reasons_for(profile, response=styles))
    assert reasons_for(profile, response=["It is in the north. " * 20, "巴黎"]) == [
        ["answer length (long)"],
        ["answer language"],
    ]
    assert reasons_for(profile, ["Who wrote it? " * 30, "Hm"]) == [
        ["question length (long)"],
        ["question length (short)"],
    ]


def test_an_empty_answer_is_unfamiliar_and_a_missing_one_is_passed_over(profile):
    assert reasons_for(profile, response=["", None, "7"]) == [["answer length (short)"], [], []]


def test_distances_are_those_of_probabilistic_pca_and_their_limit_holds():
    random = np.random.default_rng(0)
    states = random.normal(size=(4000, 4)) @ random.normal(size=(4, 8))
    states += 0.1 * random.normal(size=states.shape)
    seen, new = states[:1000], states[1000:]
    standard = (states - seen.mean(0)) / seen.std(0)
    precision = PCA(4).fit(standard[:1000]).get_precision()
    expected = [mahalanobis(row, np.zeros(8), precision) for row in standard[1000:1020]]
    gaussian, limit = fit_gaussian(seen), distance_limit(seen, pl.Series(range(1000)))
    np.testing.assert_allclose(distances(gaussian, new[:20]), expected, rtol=0.01)
    assert 0 < (distances(gaussian, new) > limit).mean() < 0.015
    assert (distances(gaussian, new[:, ::-1]) > limit).mean() > 0.9


@pytest.fixture(scope="module")
def exported(trained_store, tmp_path_factory):
    export_detector(Snapshot.open(trained_store), str(out := tmp_path_factory.mktemp("familiar")))
    return out


def test_a_detector_names_its_reasons_and_warns_once(exported, trained_store):
    detector = Detector.load(exported)
    asked = ["What is 20 + 9?", "Сколько будет 2 + 2?", "What is 1 + 1? " * 8, "What is 20 + 9?"]
    with pytest.warns(ProbestackWarning, match="unfamiliar .* in 3 of 4 rows") as caught:
        found = detector.ask(asked, [None, None, None, "So."])["unfamiliar"]
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert found[0] is None
    assert "question language; activation distance" in found[1]
    assert found[2].startswith("question length (long)")
    assert found[3].startswith("unexpected context")
    with warnings.catch_warnings(action="error", category=ProbestackWarning):
        detector.score(asked[1], "a")
        tested = open_store(trained_store).samples().filter(split="test")["question"]
        for skip_early in False, True:
            assert detector.ask(tested, skip_early=skip_early)["unfamiliar"].count() <= 2
        assert detector.ask([])["unfamiliar"].dtype == pl.String


def test_distances_are_taken_at_the_earliest_layer_that_reads_the_prompt(exported):
    saved = SavedDetector.read(exported)
    blocks = [each.group.block for each in Scorer.of(saved.manifest.rule, saved.probes).probes]
    layers = {n for block in blocks if block.position == "prompt_last" for n in block.layers}
    site = saved.manifest.profile.site.block
    assert len(layers) > 1
    assert (site.position, site.layers) == ("prompt_last", (min(layers),))


def test_the_folder_holds_no_text_of_the_rows(exported, trained_store):
    saved = b"".join(path.read_bytes() for path in exported.iterdir())
    samples = open_store(trained_store).samples()
    assert not [text for text in samples["question"] if text.encode() in saved]


def test_ask_shows_the_threshold_behind_its_flags(trained_store, tmp_path, capsys):
    export_detector(Snapshot.open(trained_store), str(tmp_path), method="MV")
    detector = Detector.load(tmp_path)
    found = detector.ask(open_store(trained_store).samples()["question"][:60])
    assert found["flagged"].equals(found["probability"] >= detector.threshold)
    assert f"probability of {detector.threshold:.3f} or more" in capsys.readouterr().err
    main(["ask", str(tmp_path), "Сколько будет 2 + 2?"])
    printed = capsys.readouterr()
    assert f"probability of {detector.threshold:.3f} or more" in printed.err
    assert ", unfamiliar" in printed.out
