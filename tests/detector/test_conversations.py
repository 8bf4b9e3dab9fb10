"""Detectors that were trained on conversations with choices, against what their store holds."""

import json
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from probestack import Detector, ProbestackError, open_store
from probestack.cli import build_app
from probestack.detector.export import export_detector
from probestack.evaluate.evaluation import evaluate_probes
from probestack.evaluate.report.sections import Section
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.serving import CHAT, chat_reply, chat_server, serving, user
from tests.support.stores import extract_here, questions, relabel, saved_scores


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("tasks")
    store, path = folder / "store", folder / "detector"
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"Hi {number}"},
                {"role": "assistant", "content": "Hello"},
                {"role": "user", "content": question},
            ],
            "choices": [f"{answer} oaks", "tin", "elm"][: 2 + number % 2],
            "answer": "A",
        }
        for number, (question, answer) in enumerate(questions(80)["question", "answer"].rows())
    ]
    small = {"layers": [1], "components": ["mlp"], "max_new_tokens": 2, "shots": 0}
    extract_here(tiny_model, pl.DataFrame(rows), store, system="Pick.", **small)
    is_odd = pl.col("choices").list.len() == 3
    relabel(store, "odd", lambda samples: samples.with_columns(hallucinated=is_odd))
    train_probes(store, labels="odd", workers=1)
    export_detector(Snapshot.open(store), str(path))
    opened = open_store(store)
    rows = opened.samples().with_columns(score=saved_scores(opened, "fused"))[:6]
    return SimpleNamespace(store=store, path=path, rows=rows, detector=Detector.load(path))


def test_conversations_and_choices_get_their_stored_scores(made):
    rows, detector = made.rows, made.detector
    asked = detector.ask(rows["messages"], choices=rows["choices"])
    assert asked["question", "response"].equals(rows["question", "response"])
    np.testing.assert_allclose(asked["probability"], rows["score"], atol=5e-3)
    messages, choices = rows["messages", "choices"].row(1)
    assert detector.ask(messages, choices=choices)["response"].item() == rows["response"][1]
    scores = detector.score([messages, messages[-1]["content"]], ["B", "B"], choices=choices)
    assert scores[0] == pytest.approx(detector.score(messages, "B", choices=choices)[0], abs=1e-4)
    assert scores[0] != scores[1]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (None, "trained on multiple choice; pass `choices`"),
        ("oak, tin", "as a list of texts"),
        ([], "Question 1 has no choices"),
        (["oak"], "expected 2 to 26 choices but found 1"),
        ([["oak", "tin"]] * 2, "one list of choices for each of the 1 questions, not 2"),
    ],
)
def test_bad_choices_are_named(made, choices, message):
    with pytest.raises(ProbestackError, match=message):
        made.detector.ask("Which?", choices=choices)


def test_the_command_takes_choices(made, capsys):
    arguments = ["ask", str(made.path), "Which one?", "--choices", "oak", "-3", "a, b", "--json"]
    build_app()(arguments, result_action="return_value")
    (found,) = json.loads(capsys.readouterr().out)
    expected = made.detector.ask("Which one?", choices=["oak", -3, "a, b"])["probability"].item()
    assert found["probability"] == pytest.approx(expected, abs=1e-4)


def test_a_generator_is_shown_the_choices_under_the_letters_that_are_rated(made):
    with chat_server() as behind, serving(made.detector, generator=behind.url) as served:
        behind.reply = lambda request: chat_reply(request, ["B"])
        for choices in ["A. oak", "B. tin"], ["oak", "", "tin"]:
            assert served.send(CHAT, {"messages": user("Which?"), "choices": choices})[0] == 200
            assert behind.seen[-1][2]["messages"] == user("Which?\nA. oak\nB. tin")


def test_the_server_and_a_file_take_choices(made, tmp_path, capsys):
    rows = made.rows["messages", "choices"][:2]
    scores = made.detector.score(rows["messages"], ["B", "A"], choices=rows["choices"]).tolist()
    messages, choices = rows.row(1)
    with serving(made.detector) as served:
        create = served.client().chat.completions.create
        (choice,) = create(model="any", messages=messages, extra_body={"choices": choices}).choices
        _, rated = served.send("/score", rows.to_dict(as_series=False) | {"responses": ["B", "A"]})
    assert choice.message.content == made.rows["response"][1]
    assert choice.hallucination["probability"] == pytest.approx(made.rows["score"][1], abs=5e-3)
    assert [each["probability"] for each in rated["results"]] == pytest.approx(scores, abs=1e-3)
    rows.write_ndjson(path := tmp_path / "rows.jsonl")
    arguments = ["ask", str(made.path), "--data", str(path), "--json"]
    build_app()(arguments, result_action="return_value")
    found = [row["probability"] for row in json.loads(capsys.readouterr().out)]
    np.testing.assert_allclose(found, made.rows["score"][:2], atol=5e-3)


def test_the_report_shows_the_letters_and_the_whole_question(made):
    section = Section.of("store", evaluate_probes(made.store))
    blocks = {getattr(block, "name", None): block for block in section.blocks}
    assert blocks["letters"].data["rows"].to_list() == [80, 0, 0]
    first = blocks["answers"].rows[0]
    assert (first["turns"][-1], first["choices"][1]["text"]) == (["assistant", "Hello"], "B. tin")
