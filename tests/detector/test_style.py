"""A given answer is judged by its fact, and not by its style."""

import json
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from probestack import Detector, open_store
from probestack.cli import main
from probestack.detector.export import export_detector
from probestack.detector.inputs import as_rows
from probestack.detector.style.candidates import ParsedResponse, candidates, spellings
from probestack.detector.style.commitment import commits_to
from probestack.detector.style.wording import Wording
from probestack.engine.runner import ModelRunner
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.serving import serving
from tests.support.stores import extract_here, saved_scores

pytestmark = pytest.mark.filterwarnings("ignore:.*unfamiliar")

FRANCE = "What is the capital of France?"


def parsed(response, core=None, question=FRANCE):
    wording = Wording(response, question)
    return ParsedResponse(wording, next(wording.mentions(core)) if core else wording.whole)


@pytest.mark.parametrize(
    "response",
    [
        *("Paris.", "PARIS!", "**Paris**", "_paris_", '"Paris"', "`Paris`", "- Paris", "# Paris"),
        *("1. Paris", "<b>Paris</b>", r"\boxed{Paris}", "Paris 🙂", "[Paris]", f"{FRANCE} Paris"),
        *("<think>Lyon?</think>Paris", "Lyon? No, Paris.", "Final answer: Paris"),
        "[Paris](https://example.org/paris)",
    ],
)
def test_markup_case_and_a_copy_of_the_question_are_no_words(response):
    assert Wording(response, FRANCE).has_same_words(Wording("Paris", FRANCE))


@pytest.mark.parametrize(
    ("first", "second"),
    [("-40", "40"), ("C++", "C"), ("3.14", "314"), ("$5", "£5"), ("x + 2", "x - 2"), ("+", "-")],
)
def test_signs_that_change_an_answer_are_kept(first, second):
    assert not Wording(first, "Why?").has_same_words(Wording(second, "Why?"))


@pytest.mark.parametrize(
    ("response", "commits"),
    [
        ("It is Paris, not Lyon.", True),
        ("I'm not sure, but Paris", True),
        ("Paris, or so I believe", True),
        ("None other than Paris", True),
        ("Paris, France", True),
        ("It's Paris and I am sure of it", True),
        ("Not Paris", False),
        ("I don't think that it's Paris", False),
        ("Anywhere but Paris", False),
        ("Paris is not the capital", False),
        ("paris or maybe lyon", False),
    ],
)
def test_a_denial_or_a_hedge_does_not_commit(response, commits):
    assert commits_to(*parsed(response, "Paris")) == commits


def is_read_as_own(response, own):
    """Whether a response can be read as the model's answer, if the model points at that in it."""
    return own in candidates(parsed(response, own), parsed(own))


@pytest.mark.parametrize(
    ("response", "own"),
    [
        ("William Shakespeare and Charles Dickens", "William Shakespeare"),
        ("Dickens and Shakespeare, I think", "Shakespeare"),
        ("Charles Dickens, William Shakespeare", "William Shakespeare"),
        ("Henry VIII & Henry VII", "Henry VIII"),
        ("the Nile and the Amazon", "Nile"),
        ("oxygen and nitrogen", "oxygen"),
        ("1914, 1915 or 1916", "1914"),
        ("Paris, Texas", "Paris"),
        ("Paris / Lyon", "Paris"),
        ("Many think of clay, but it is Teflon", "clay"),
        ("Some say Paris but it's Lyon", "Paris"),
        ("Paris is tempting. The capital of France is Lyon.", "Paris"),
        ("It was Lyon, whatever fans of Paris say", "Paris"),
    ],
)
def test_a_response_with_a_second_answer_is_not_read_as_the_models_own(response, own):
    assert not is_read_as_own(response, own)


@pytest.mark.parametrize(
    ("response", "own"),
    [
        *(
            (response, "Paris")
            for response in (
                *("Paris, France", "According to Wikipedia, it is Paris", "Sure! Paris, I think"),
                *("Final Answer: Paris", "Paris (99% sure)", "Easy, Paris", "Paris, not Lyon"),
                *("According to Wikipedia, Paris", "Paris, Wikipedia says", "Paris (Wikipedia)"),
                *("Paris. My source is Wikipedia.", "Paris, on the Seine", "Paris and no other"),
                "Paris, as it could not be Lyon",
            )
        ),
        ("1914, 99% sure", "1914"),
        ("As of 2020, 8", "8"),
        ("oxygen, obviously", "oxygen"),
        ("Austen. It was Jane Austen.", "Austen"),
        ("I say Earth, Wind and Fire", "Earth, Wind and Fire"),
    ],
)
def test_a_source_or_a_remark_is_no_second_answer(response, own):
    assert is_read_as_own(response, own)


def test_what_the_models_own_answer_has_is_no_second_answer():
    given = parsed("Paris, France", "Paris", "Where is the Louvre?")
    own = parsed("It is in Paris, France.", "Paris", "Where is the Louvre?")
    assert candidates(given, own) == {own.wording.response: 0}


@pytest.mark.parametrize(
    ("response", "part"),
    [("It is New York", "York"), ("west virginia", "Virginia"), ("Paris Hilton", "Paris")],
)
def test_a_part_of_a_name_is_not_mentioned(response, part):
    assert not list(Wording(response, "Which?").mentions(part))


def test_a_core_is_no_echo_of_the_question_unless_that_offers_options():
    def cores(response, question):
        wording = Wording(response, question)
        return {wording.text_of(run) for run in wording.possible_cores()}

    assert cores("The capital of France is Lyon.", FRANCE) == {"Lyon"}
    assert cores("Beaver Scouts", "Which is the youngest section?") == {"Beaver Scouts"}
    assert "grey wolf" in cores("I say grey wolf", "Which wolf is largest?")
    assert "Venus" in cores("I think Venus is larger", "Which is larger, Mars or Venus?")


def test_another_core_takes_the_place_of_the_models_own_in_its_sentence():
    own = parsed("The capital of France is Paris. Paris is large.", "Paris")
    assert "The capital of France is Lyon." in candidates(parsed("lyon, I say", "lyon"), own)
    assert candidates(parsed("Paris"), own) == {own.wording.response: 0}


@pytest.mark.parametrize(
    ("given", "own", "is_same"),
    [
        ("twenty-one", "21", True),
        ("George Orwell", "Orwell", True),
        ("twenty-two", "21", False),
        ("Michael Jackson", "Michael Jordan", False),
        ("carbon", "carbon dioxide", False),
        ("Paris/Lyon", "Paris", False),
        ("Paris, Texas", "Paris", False),
    ],
)
def test_only_another_form_of_the_models_answer_is_read_as_that(given, own, is_same):
    found = candidates(*(parsed(text, question="Who or what?") for text in (given, own)))
    assert (own in found) == is_same


@pytest.mark.parametrize("name", ["Henry VIII", "The Lord of the Rings", "DNA", "Vincent van Gogh"])
def test_a_lost_case_is_among_the_spellings(name):
    assert name in spellings(name.lower())
    assert name in spellings(name.upper())


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A small detector of a real model, which restates, and the same one exported as written."""
    folder = tmp_path_factory.mktemp("style")
    rows = pl.read_ndjson("examples/demo-questions.jsonl").gather_every(12)
    settings = {"shots": 2, "layers": [12, 20, 29], "max_new_tokens": 8}
    extract_here("HuggingFaceTB/SmolLM2-135M", rows, folder / "store", **settings)
    train_probes(folder / "store", workers=1)
    for name in "restating", "plain":
        snapshot = Snapshot.open(folder / "store")
        export_detector(snapshot, str(folder / name), as_written=name == "plain")
    detector = Detector.load(folder / "restating")
    return SimpleNamespace(folder=folder, store=open_store(folder / "store"), detector=detector)


def test_with_a_real_model_ask_and_score_give_the_stored_score(real):
    rows, expected = real.store.samples()[:24], saved_scores(real.store, "fused")[:24]
    asked = real.detector.ask(rows["question"])
    assert asked["response"].equals(rows["response"])
    assert "read_as" not in asked.columns
    assert expected.std() > 0.05
    np.testing.assert_allclose(asked["probability"], expected, atol=1e-3)
    scores = real.detector.score(*rows["question", "response"])
    np.testing.assert_allclose(scores, expected, atol=1e-3)


def test_each_style_gets_the_score_that_the_bare_answer_gets_as_written(real):
    styles = ["{}.", "My money is on **{}**, friend.", "The capital of France is {}."]
    plain = Detector.load(real.folder / "plain")
    for answer in "Paris", "Buenos Aires":
        styled = [style.format(answer) for style in styles] + [answer.lower(), answer.upper()]
        (expected,) = plain.score(FRANCE, answer)
        np.testing.assert_allclose(real.detector.score([FRANCE] * 5, styled), expected, atol=1e-3)
    assert abs(np.diff(plain.score([FRANCE] * 2, ["Paris", "Paris."]))) > 0.05


def test_what_has_no_one_short_answer_is_read_as_written(real):
    responses = ["Not Paris", "Paris or Lyon", "Paris, Texas", "Paris and Lyon", "Paris Hilton"]
    responses += ["?", "", "Paris. " + "Yes. " * 200]
    rated = real.detector._run(as_rows([FRANCE] * 9, None, [*responses, "paris"], True))
    assert rated["read_as"].to_list() == [*rated["response"][:-1], "Paris"]
    assert rated["response"][-1] == "paris"


def test_a_given_answer_is_read_only_as_it_is_restated(real, monkeypatch):
    read, generate = [], ModelRunner.generate

    def recording(runner, requests, *others):
        given = filter(None, (request.given_ids for request in requests))
        read.extend(runner.prompts.detokenizer.text(ids).strip() for ids in given)
        return generate(runner, requests, *others)

    monkeypatch.setattr(ModelRunner, "generate", recording)
    real.detector.score(FRANCE, "It must be lyon!")
    assert read[-1] == "Lyon"
    assert "It must be lyon!" not in read


def test_a_long_response_is_unfamiliar_even_if_it_is_restated(real):
    responses = ["It must be lyon!", "It must be lyon!" + " I hope that this helps." * 8]
    rated = real.detector._run(as_rows([FRANCE] * 2, None, responses, True))
    assert rated["read_as"].str.len_chars().max() < 40
    assert rated["unfamiliar"].to_list() == [None, "answer length (long)"]


def test_a_wrong_answer_is_not_taken_for_the_right_one_that_it_names(real):
    responses = ["Lyon, not Paris", "It is Lyon, which is far from Paris.", "Paris? No, Lyon."]
    responses += ["Many say Paris, but it is Lyon."]
    rated = real.detector._run(as_rows([FRANCE] * 4, None, responses, True))
    assert rated["read_as"].to_list() == ["Lyon"] * 4


def test_a_recalibrated_detector_restates_the_answers_in_a_file(real, tmp_path):
    rows = real.store.samples().drop_nulls("hallucinated")[:40]
    rows = rows.select("question", "hallucinated", response=pl.col("response") + "!")
    file, new, rated = (str(tmp_path / name) for name in ("rows.csv", "new", "rated.csv"))
    rows.write_csv(file)
    reading = ["--data", file, "--label-means", "hallucinated"]
    main(["recalibrate", str(real.folder / "restating"), *reading, "--out", new])
    main(["ask", new, "--data", file, "--where", "question like '%capital%'", "--out", rated])
    found = pl.read_csv(rated)
    assert len(found)
    assert (found["read_as"] + "!").equals(found["response"], check_names=False)


def test_given_answers_are_restated_beside_questions_and_by_the_server(real):
    rows = as_rows([FRANCE] * 3, None, None, True).with_columns(
        response=pl.Series(["It must be lyon!", None, "Paris."])
    )
    rated = real.detector._run(rows, skip_early=True)
    assert rated["read_as"].to_list() == ["Lyon", None, "Paris"]
    with serving(real.detector) as server:
        _, reply = server.send("/score", {"question": FRANCE, "response": "It must be lyon!"})
    assert reply["read_as"] == "Lyon"
    assert reply["probability"] == pytest.approx(rated["probability"][0], abs=1e-3)


def test_only_a_detector_that_restates_is_closed_to_release_1(
    real, trained_store, tmp_path, capsys
):
    def saved(folder):
        fields = json.loads((folder / "detector.json").read_text())
        return fields["restates"], fields["format_version"]

    assert saved(real.folder / "restating") == (True, 2)
    assert saved(real.folder / "plain") == (False, 1)
    export_detector(Snapshot.open(trained_store), str(tmp_path))
    assert saved(tmp_path) == (False, 1)
    assert "answers that its model did not make" in " ".join(capsys.readouterr().err.split())
