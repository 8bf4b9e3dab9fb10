"""The server in front of another one."""

import json
import socket
import threading

import openai
import pytest

from probestack.serve import listening
from tests.support.serving import CHAT, chat_reply, chat_server, serving, user

WHY = {"model": "theirs", "messages": user("Why?")}


@pytest.fixture(scope="module")
def behind():
    with chat_server() as server:
        yield server


@pytest.fixture(scope="module")
def front(detector, behind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "our-own")
        with serving(detector, generator=behind.url, api_key="clients") as served:
            yield served


@pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")
def test_its_answers_are_passed_on_and_rated(front, behind, detector):
    behind.reply = lambda request: chat_reply(request, ["ab\u2028", "c "])
    (expected,) = detector.score("Why?", "ab\u2028c ", "So.")
    create = front.client("clients").chat.completions.create
    whole = create(**WHY, temperature=0.7, extra_body={"context": "So."})
    assert (whole.choices[0].message.content, whole.usage.total_tokens) == ("ab\u2028c ", 9)
    sent = {"model": "theirs", "messages": user("Context: So.\nWhy?"), "temperature": 0.7}
    assert behind.seen[-1] == (CHAT, "Bearer our-own", sent)
    choices = [
        each.choices[0] for each in create(**WHY, stream=True, extra_body={"context": "So."})
    ]
    assert [choice.delta.content for choice in choices[1:-1]] == ["ab\u2028", "c "]
    for choice in whole.choices[0], choices[-1]:
        assert choice.hallucination["probability"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "status", "words"),
    [
        ((500, "text/plain", ["our-own broke"]), 502, "answered 500 (*** broke)"),
        ((401, "text/plain", ["our-own"]), 502, "check OPENAI_API_KEY"),
        ((404, "text/plain", ["no such model"]), 404, "no such model); check `model`"),
        ((400, "text/plain", ["too hot"]), 400, "too hot"),
        ((200, "application/json", ["<html>"]), 502, "not answer with a chat completion"),
        ((200, "application/json", ['{"choices": []}']), 502, "did not finish"),
    ],
)
def test_its_failures_are_named(front, behind, reply, status, words, stream):
    behind.reply = lambda _: reply
    found, body = front.send(CHAT, WHY | {"stream": stream}, {"Authorization": "Bearer clients"})
    assert found == status
    assert words in body["error"]["message"]


def test_its_limit_on_the_rate_reaches_the_client(front, behind):
    behind.reply = lambda _: (429, "text/plain", ["slow down"])
    with pytest.raises(openai.RateLimitError, match="slow down") as refusal:
        front.client("clients").chat.completions.create(**WHY)
    assert refusal.value.response.headers["retry-after"] == "7"


def test_its_models_are_listed_unless_one_is_fixed(front, behind, detector, monkeypatch):
    models = front.client("clients").models
    assert [model.id for model in models.list()] == ["tiny-llama"]
    monkeypatch.setattr(behind, "models", ["theirs", "org/other"])
    assert [model.id for model in models.list()] == ["theirs", "org/other"]
    assert models.retrieve("org/other").id == "org/other"
    with pytest.raises(openai.NotFoundError, match="only theirs, org/other"):
        models.retrieve("tiny-llama")
    behind.reply = lambda request: chat_reply(request, ["ab"])
    with serving(detector, generator=behind.url, generator_model="fixed") as served:
        assert [model.id for model in served.client().models.list()] == ["fixed"]
        assert served.send(CHAT, WHY)[1]["model"] == behind.seen[-1][2]["model"] == "fixed"
        behind.reply = lambda _: (404, "text/plain", ["no such model"])
        assert served.send(CHAT, WHY)[0] == 502


def endless(hung_up):
    try:
        while not hung_up.wait(0.01):
            yield "ab"
    finally:
        hung_up.set()


def test_a_client_that_leaves_ends_the_generators_stream(front, behind):
    hung_up = threading.Event()
    behind.reply = lambda request: chat_reply(request, endless(hung_up))
    with front.client("clients").chat.completions.create(**WHY, stream=True) as chunks:
        assert any(chunk.choices[0].delta.content for chunk in chunks)
    front.wait_for_queue(0)
    assert hung_up.wait(60)


def test_a_stream_that_breaks_off_ends_in_an_error(front, behind):
    behind.reply = lambda request: chat_reply(request, ["ab"], finish_reason=None)
    with pytest.raises(openai.APIError, match="did not finish"):
        list(front.client("clients").chat.completions.create(**WHY, stream=True))


def test_what_cannot_be_rated_is_not_passed_on(front, behind):
    n_seen, create = len(behind.seen), front.client("clients").chat.completions.create
    for asked in {"n": 2}, {"messages": user("x" * 3000)}:
        with pytest.raises(openai.BadRequestError):
            create(**WHY | asked)
    assert len(behind.seen) == n_seen


def test_a_silent_or_absent_generator(detector, behind, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    over = threading.Event()
    behind.reply = lambda request: over.wait(60) and chat_reply(request, [])
    with serving(detector, generator=behind.url, generator_timeout=0.2) as served:
        assert served.send(CHAT, WHY, {"Authorization": "Bearer clients"})[0] == 504
    over.set()
    assert behind.seen[-1][1] is None
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with serving(
            detector, generator=f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        ) as served:
            status, body = served.send(CHAT, WHY)
    assert (status, body["error"]["code"]) == (502, "generator_error")


def test_a_context_that_the_messages_hold_is_not_sent_twice(front, behind):
    behind.reply = lambda request: chat_reply(request, ["ab"])
    messages = [{"role": "system", "content": "[1] It is\nso.\n[2] Or not."}, *user("Why?")]
    create = front.client("clients").chat.completions.create
    create(model="theirs", messages=messages, extra_body={"context": ["It is so.", "Or not."]})
    assert behind.seen[-1][2]["messages"] == messages
    create(model="theirs", messages=messages, extra_body={"context": ["It is so.", "New."]})
    assert behind.seen[-1][2]["messages"][1:] == user("Context: It is so.\n\nNew.\nWhy?")


def test_reasoning_and_a_refusal_are_passed_on(front, behind):
    message = {"content": "ab", "reasoning_content": "Hm.", "refusal": "No."}
    whole = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]})
    behind.reply = lambda _: (200, "application/json", [whole])
    create = front.client("clients").chat.completions.create
    *_, last = create(**WHY, stream=True)
    for found in create(**WHY).choices[0].message, last.choices[0].delta:
        assert (found.reasoning_content, found.refusal) == ("Hm.", "No.")


def test_an_answer_that_is_too_long_to_rate_is_kept_and_flagged(front, behind):
    behind.reply = lambda request: chat_reply(request, ["x" * 3000])
    create = front.client("clients").chat.completions.create
    (whole,), (*_, last) = create(**WHY).choices, create(**WHY, stream=True)
    assert whole.message.content == "x" * 3000
    for rating in whole.hallucination, last.choices[0].hallucination:
        assert (rating["probability"], rating["flagged"]) == (None, True)
        assert "the detector's model holds 2,048 tokens" in rating["unrated"]


def test_a_stream_that_nobody_reads_does_not_keep_the_server_up(detector, behind, monkeypatch):
    monkeypatch.setattr(listening, "_SHUTDOWN_SECONDS", 0.1)
    hung_up = threading.Event()
    behind.reply = lambda request: chat_reply(request, endless(hung_up))
    with serving(detector, generator=behind.url) as served:
        connection = served.begin(CHAT, WHY | {"stream": True})
        assert connection.recv(12) == b"HTTP/1.1 200"
    with connection:
        assert hung_up.wait(60)
