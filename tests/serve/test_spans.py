"""A span detector in the server and in `ask --data`, compared with `Detector.spans` and `ask`."""

import json
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from probestack import Detector
from probestack.cli import main
from probestack.detector.live import MODEL_LOCK
from tests.support.long_answers import long_answers
from tests.support.serving import chat_reply, chat_server, serving, user

pytestmark = pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")

ROWS = long_answers(6, seed=1)


@pytest.fixture(scope="module")
def detector(span_folder):
    return Detector.load(span_folder / "detector")


def spans_by_row(detector, question=""):
    found = detector.spans([question] * len(ROWS), ROWS["response"], ROWS["context"])
    assert 0 < found["row"].n_unique() < len(ROWS)
    return [found.filter(row=n).drop("row").to_dicts() for n in range(len(ROWS))]


def assert_same_spans(found, expected):
    for spans, wanted in zip(found, expected, strict=True):
        assert spans == [pytest.approx(span, abs=2e-3) for span in wanted]


def test_score_gives_each_answers_spans(detector):
    expected, items = spans_by_row(detector), ROWS["context", "response"].to_dicts()
    as_objects = {
        "contexts": list(map(json.loads, ROWS["context"])),
        "responses": ROWS["response"].to_list(),
    }
    with serving(detector) as served:
        for body in items, as_objects:
            results = served.send("/score", body)[1]["results"]
            assert_same_spans([each["spans"] for each in results], expected)
        assert_same_spans([served.send("/score", items[1])[1]["spans"]], expected[1:2])
        assert served.send("/score", {"context": "abcd", "response": ""})[1]["spans"] == []
    scores = detector.score([""] * len(ROWS), ROWS["response"], ROWS["context"]).tolist()
    assert [each["probability"] for each in results] == pytest.approx(scores, abs=2e-3)


def completed(client, question, context, stream):
    """Return the text of an answer, and its rating."""
    reply = client.chat.completions.create(
        model="any", messages=user(question), stream=stream, extra_body={"context": context}
    )
    if not stream:
        return reply.choices[0].message.content, reply.choices[0].hallucination
    choices = [chunk.choices[0] for chunk in reply]
    return "".join(each.delta.content or "" for each in choices), choices[-1].hallucination


def test_answers_that_end_together_each_get_their_own_spans(detector):
    questions, contexts = [f"Why {n}?" for n in range(6)], [None, *ROWS["context"][1:]]
    expected = detector.ask(questions, contexts)
    assert expected["spans"].list.len().sum()
    with serving(detector) as served, ThreadPoolExecutor(6) as threads:
        with MODEL_LOCK:
            clients, streams = [served.client()] * 6, [False, True] * 3
            replies = threads.map(completed, clients, questions, contexts, streams)
            served.wait_for_queue(6)
        texts, ratings = zip(*replies, strict=True)
    assert list(texts) == expected["response"].to_list()
    assert_same_spans([each["spans"] for each in ratings], expected["spans"].to_list())


@pytest.mark.parametrize("stream", [False, True])
def test_spans_count_the_characters_of_a_generators_answer(detector, stream):
    context, response = ROWS["context", "response"].row(1)
    with chat_server() as behind, serving(detector, generator=behind.url) as served:
        behind.reply = lambda request: chat_reply(request, response)
        text, rating = completed(served.client(), "Why?", json.loads(context), stream)
    assert behind.seen[-1][2]["messages"] == user(f"Context: {context}\nWhy?")
    assert (text, bool(rating["spans"])) == (response, True)
    assert_same_spans([rating["spans"]], spans_by_row(detector, "Why?")[1:2])


@pytest.mark.parametrize(
    ("suffix", "write", "read"),
    [
        ("csv", pl.DataFrame.write_csv, pl.read_csv),
        ("jsonl", pl.DataFrame.write_ndjson, pl.read_ndjson),
        ("parquet", pl.DataFrame.write_parquet, pl.read_parquet),
    ],
)
def test_a_file_gets_the_spans_beside_its_own(detector, tmp_path, monkeypatch, suffix, write, read):
    monkeypatch.setattr(Detector, "load", lambda *_, **__: detector)
    rows = pl.concat([ROWS, pl.DataFrame({"context": ["unanswered"]})], how="diagonal")
    if suffix == "csv":
        rows = rows.with_columns(spans=pl.Series(map(json.dumps, rows["spans"].to_list())))
    write(rows, data := tmp_path / f"in.{suffix}")
    main(["ask", "detector", "--data", str(data), "--out", str(out := tmp_path / f"out.{suffix}")])
    written = read(out)
    assert written[rows.columns].equals(rows)
    *found, blank = written["detector_spans"].to_list()
    assert blank is None
    found = map(json.loads, found) if suffix == "csv" else found
    assert_same_spans(found, spans_by_row(detector))


def test_a_csv_keeps_the_unquoted_spaces_that_offsets_count(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(Detector, "load", lambda *_, **__: detector)
    given = ROWS["response"][1].rstrip()
    assert given.startswith(" ")
    (data := tmp_path / "in.csv").write_text(f"context,response\n{given.split()[0]},{given}\n")
    main(["ask", "detector", "--data", str(data), "--out", str(out := tmp_path / "out.csv")])
    response, spans = pl.read_csv(out)["response", "spans"].row(0)
    assert response == given
    assert json.loads(spans)
    assert all(response[each["start"] : each["end"]] == each["text"] for each in json.loads(spans))
