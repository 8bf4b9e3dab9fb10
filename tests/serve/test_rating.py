"""Given answers in the server: their forms, their turns, and restating beside a running batch."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Semaphore

import pytest

from probestack import Detector
from probestack.cli import main
from probestack.detector import export
from probestack.detector.live import MODEL_LOCK, LiveDetector
from probestack.detector.style.restating import Restater
from probestack.engine.scheduler import Scheduler
from probestack.serve.model_thread import ModelThread
from probestack.store.snapshot import Snapshot
from probestack.train import train_probes
from tests.support.serving import CHAT, chat_reply, chat_server, serving, user
from tests.support.stores import extract_here, labelled_questions

pytestmark = pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")

QUESTIONS = [f"What is {n} + {n * n % 7}?" for n in range(6)]
STYLED = ["It is **ab**.", "ef, I think", "AB", "Surely cd!", "", "Not ab"]


def close_to(expected):
    return pytest.approx(expected, abs=1e-3)


def probabilities(reply):
    return [each["probability"] for each in reply[1]["results"]]


def test_score_takes_one_answer_or_many_in_any_form(served, detector):
    expected = detector.score(["Why?", "How?"], ["ab", "ef"], "So.").tolist()
    one = {"question": "Why?", "response": "ab", "context": "So."}
    other = {"messages": user("How?"), "responses": "ef", "contexts": "So."}
    status, found = served.send("/score", one)
    assert (status, found["probability"]) == (200, close_to(expected[0]))
    assert found["flagged"] == (found["probability"] >= found["threshold"])
    lists = {"questions": ["Why?", user("How?")], "responses": ["ab", "ef"], "context": "So."}
    for body in lists, [one, other], {"items": [one, other]}:
        assert probabilities(served.send("/score", body)) == close_to(expected)
    shared = served.send("/score", one | {"response": ["ef", "ab"]})
    assert probabilities(shared)[1] == close_to(expected[0])
    assert served.send("/score", {"questions": [], "responses": []}) == (200, {"results": []})


@pytest.mark.parametrize(
    "arguments",
    [
        {"questions": ["Why?"], "responses": ["ab"], "contexts": ["So."]},
        {"questions": ["Why?", "How?"], "responses": ["ab", ""], "contexts": [None, "So."]},
        {"questions": [user("Why?")], "responses": ["ab"], "contexts": None, "choices": None},
    ],
)
def test_score_takes_the_arguments_of_the_detectors_score(served, detector, arguments):
    expected = detector.score(**arguments).tolist()
    assert probabilities(served.send("/score", arguments)) == close_to(expected)


@pytest.mark.parametrize("passages", [[], ["So."], ["So.", "Or so."]])
def test_any_number_of_passages_is_the_context_of_one_answer(served, detector, passages):
    (expected,) = detector.score("Why?", "ab", "\n\n".join(passages) or None)
    _, found = served.send("/score", {"question": "Why?", "response": "ab", "contexts": passages})
    assert found["probability"] == close_to(expected)


@pytest.mark.parametrize("responses", [["ab", "ef"], ["ab", "ef", "cd"]])
def test_the_passages_of_one_context_serve_all_answers(served, detector, responses):
    expected = detector.score(["Why?"] * len(responses), responses, "So.\n\nOr so.").tolist()
    body = {"question": "Why?", "responses": responses, "context": ["So.", "Or so."]}
    assert probabilities(served.send("/score", body)) == close_to(expected)


def test_a_detector_of_release_1_does_not_vouch_for_a_row_as_familiar():
    with serving(Detector.load(Path(__file__).parents[1] / "detector/format_1/detector")) as served:
        _, found = served.send("/score", {"question": "Why?", "response": "ab"})
    assert found.keys() == {"probability", "flagged", "threshold"}


def test_a_conversation_may_end_with_the_answer_to_rate(served, detector):
    chat = [{"role": "system", "content": "Be brief."}, *user("Why?")]
    answer = {"role": "assistant", "content": [{"type": "text", "text": "ab"}], "refusal": None}
    _, found = served.send("/score", {"messages": [*chat, answer]})
    assert [found["probability"]] == close_to(detector.score(chat, "ab").tolist())


def test_a_detector_of_statements_rates_them_and_answers_nothing(tiny_model, tmp_path, capsys):
    store, folder = tmp_path / "store", str(tmp_path / "detector")
    rows = labelled_questions(80)["said", "wrong"]
    extract_here(tiny_model, rows, store, task="statement", layers=[1], components=["mlp"])
    train_probes(store, workers=1)
    export.export_detector(Snapshot.open(store), folder)
    detector = Detector.load(folder)
    expected = detector.score(["", ""], ["ab", "ef"]).tolist()
    with serving(detector) as served:
        rated = served.send("/score", {"responses": ["ab", "ef"]})
        status, refusal = served.send(CHAT, {"messages": user("Why?")})
    assert probabilities(rated) == close_to(expected)
    assert (status, "send some to /score" in refusal["error"]["message"]) == (400, True)
    (data := tmp_path / "in.csv").write_text("statement\nab\nef\n")
    main(["ask", folder, "--data", str(data), "--json"])
    assert [row["probability"] for row in json.loads(capsys.readouterr().out)] == close_to(expected)


@pytest.fixture
def hand_over(monkeypatch):
    """Send a request, and return its future as soon as the model's thread has been given it."""
    handed, submit = Semaphore(0), ModelThread.submit
    monkeypatch.setattr(ModelThread, "submit", lambda *given: submit(*given) or handed.release())

    def send(served, path, body):
        reply = threads.submit(served.send, path, body)
        assert handed.acquire(timeout=60)
        return reply

    with ThreadPoolExecutor(8) as threads:
        yield send


def test_requests_take_turns_and_a_sources_answers_share_one(served, hand_over, monkeypatch):
    turns, rate = [], LiveDetector.rate

    def recording(live, answered):
        turns.append("".join(answered.rows["response"]))
        return rate(live, answered)

    monkeypatch.setattr(LiveDetector, "rate", recording)
    many = [{"question": "Why?", "response": r, "context": r * 1100} for r in "aabcde"]
    with MODEL_LOCK:
        long = hand_over(served, "/score", many)
        short = hand_over(served, "/score", {"question": "Why?", "response": "z"})
    assert (long.result()[0], short.result()[0]) == (200, 200)
    assert (turns[0], turns[-1]) == ("aa", "e")


@pytest.fixture(scope="module")
def restating_folder(trained_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("restating")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "can_restate", lambda *_: True)
        export.export_detector(Snapshot.open(trained_store), str(folder))
    return folder


@pytest.mark.parametrize("engine", ["packed", "stock"])
def test_restating_leaves_the_running_batch_as_it_was(
    restating_folder, engine, hand_over, monkeypatch
):
    detector = Detector.load(restating_folder, engine=engine)
    asked, scores = detector.ask(QUESTIONS).to_dicts(), detector.score(QUESTIONS, STYLED).tolist()
    stepped, n_running, step, restate = set(), [], Scheduler.step, Restater.restate

    def counting(restater, *arguments):
        n_running.append(sum(1 for each in stepped for _ in each.growing_answers()))
        return restate(restater, *arguments)

    monkeypatch.setattr(Scheduler, "step", lambda each: stepped.add(each) or step(each))
    monkeypatch.setattr(Restater, "restate", counting)
    with serving(detector) as served:
        with MODEL_LOCK:
            chats = [hand_over(served, CHAT, {"messages": user(q)}) for q in QUESTIONS]
            rated = hand_over(served, "/score", {"questions": QUESTIONS, "responses": STYLED})
        for chat, row in zip(chats, asked, strict=True):
            (choice,) = chat.result()[1]["choices"]
            assert choice["message"]["content"] == row["response"]
            assert choice["hallucination"]["probability"] == close_to(row["probability"])
            assert "read_as" not in choice["hallucination"]
        assert probabilities(rated.result()) == close_to(scores)
    assert [each["read_as"] for each in rated.result()[1]["results"]] != STYLED
    assert max(n_running) > 0


def test_a_generators_answer_is_sent_as_written_and_rated_as_restated(restating_folder):
    detector, answers = Detector.load(restating_folder), dict(zip(QUESTIONS, STYLED, strict=True))
    with chat_server() as behind, serving(detector, generator=behind.url) as served:
        behind.reply = lambda sent: chat_reply(sent, answers[sent["messages"][0]["content"]])
        with ThreadPoolExecutor(6) as threads:
            replies = threads.map(lambda q: served.send(CHAT, {"messages": user(q)}), QUESTIONS)
            choices = [reply["choices"][0] for _, reply in replies]
    ratings = [choice["hallucination"] for choice in choices]
    assert [choice["message"]["content"] for choice in choices] == STYLED
    assert [rating["read_as"] for rating in ratings] != STYLED
    expected = detector.score(QUESTIONS, STYLED).tolist()
    assert [rating["probability"] for rating in ratings] == close_to(expected)
