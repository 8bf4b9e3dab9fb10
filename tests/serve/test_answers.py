"""The official client against a real uvicorn, compared with `Detector.ask` and `score`."""

import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest

from probestack.detector.inference import live_detector
from probestack.detector.inputs import as_rows
from probestack.detector.live import MODEL_LOCK, LiveDetector
from probestack.engine.backends import packed
from probestack.engine.backends.packing import pack
from probestack.engine.batch import Batch
from probestack.engine.open_batch import OpenBatch
from probestack.errors import ModelError
from tests.support.serving import CHAT, user
from tests.test_docs import BLOCK, ROOT

QUESTIONS = [f"What is {n} + {n * n % 7}?" for n in range(32)]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    *user("Why?"),
    {"role": "assistant", "content": "So."},
    *user("And how?"),
]


@pytest.fixture(scope="module")
def client(served):
    return served.client()


def complete(client, messages, stream=False, **options):
    """Return the pieces of the text, and the choice that ends the answer."""
    reply = client.chat.completions.create(model="any", messages=messages, stream=stream, **options)
    if not stream:
        return [reply.choices[0].message.content], reply.choices[0]
    choices = [chunk.choices[0] for chunk in reply]
    assert choices[0].delta.role == "assistant"
    assert not any(each.finish_reason or hasattr(each, "hallucination") for each in choices[:-1])
    return [each.delta.content for each in choices if each.delta.content], choices[-1]


def assert_rated_as(found, expected):
    assert found["probability"] == pytest.approx(expected["probability"], abs=1e-3)
    assert found["flagged"] == (found["probability"] >= found["threshold"]) == expected["flagged"]


def test_clients_that_come_together_share_a_batch_and_get_what_ask_gives(
    served, client, detector, monkeypatch
):
    expected, sizes, forward = detector.ask(QUESTIONS).to_dicts(), [], Batch.forward
    monkeypatch.setattr(
        Batch, "forward", lambda batch, new: sizes.append(len(batch.rows)) or forward(batch, new)
    )
    with ThreadPoolExecutor(32) as threads:
        with MODEL_LOCK:
            calls = [
                threads.submit(complete, client, user(q), n % 2 == 1)
                for n, q in enumerate(QUESTIONS)
            ]
            served.wait_for_queue(32)
        for call, row in zip(calls, expected, strict=True):
            pieces, choice = call.result()
            assert "".join(pieces) == row["response"]
            assert_rated_as(choice.hallucination, row)
    assert max(sizes) >= 8


def test_requests_that_join_at_one_step_share_their_first_tokens(detector, monkeypatch):
    model, steps = live_detector(detector).model, []
    monkeypatch.setattr(packed, "pack", lambda *rows: steps.append(pack(*rows)) or steps[-1])
    rows = as_rows(["Why is it so?", "How is it so?", "Why is it not?"], None, None, True)
    batch = OpenBatch.after(model.runner.engine, ())
    for request in model.requests(rows):
        batch.add(request, model.runner.engine.stop)
    batch.step()
    assert max(steps[0].n_borrowed) == model.prompts.n_fixed_tokens + len("Why is it ")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.filterwarnings("ignore::probestack.ProbestackWarning")
def test_a_conversation_with_text_parts_and_a_context(client, detector, stream):
    (expected,) = detector.ask(CONVERSATION, "It rains.").to_dicts()
    last = user([{"type": "text", "text": "And how?"}])
    messages = [{**CONVERSATION[0], "role": "developer"}, *CONVERSATION[1:-1], *last]
    pieces, choice = complete(client, messages, stream, extra_body={"context": "It rains."})
    assert "".join(pieces) == expected["response"]
    assert_rated_as(choice.hallucination, expected)


def test_the_model_is_listed_and_the_tokens_are_counted(client):
    (model,) = client.models.list()
    assert client.models.retrieve(model.id).id == model.id == "tiny-llama"
    asked = {"model": model.id, "messages": user("Why?"), "max_completion_tokens": 2}
    whole = client.chat.completions.create(**asked)
    assert (whole.usage.completion_tokens, whole.choices[0].finish_reason) == (2, "length")
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 2
    *chunks, last = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert_rated_as(chunks[-1].choices[0].hallucination, whole.choices[0].hallucination)


def test_a_stream_never_gives_what_a_stop_string_takes_back(client):
    n_stopped = 0
    for question in QUESTIONS[:4]:
        (whole,), _ = complete(client, user(question), max_tokens=40)
        pieces, _ = complete(client, user(question), True, max_tokens=40)
        # The tiny model's tokens are bytes, so half a character would show as U+FFFD.
        assert "".join(pieces) == whole
        if len(whole) > 12:
            stop = whole[8:12]
            pieces, choice = complete(client, user(question), True, max_tokens=40, stop=stop)
            assert "".join(pieces) == whole.partition(stop)[0].strip()
            assert choice.finish_reason == "stop"
            n_stopped += len(pieces) > 1
    assert n_stopped


def long_question(client):
    """Find a question whose answer goes on for some dozens of tokens."""
    endings = ((q, complete(client, user(q), max_tokens=30)[1].finish_reason) for q in QUESTIONS)
    return next(question for question, reason in endings if reason == "length")


def test_text_arrives_as_it_is_made_and_a_client_that_leaves_frees_its_row(
    served, client, monkeypatch
):
    question, sizes, forward, left = long_question(client), [], Batch.forward, threading.Event()

    def pausing(batch, new):
        sizes.append(len(batch.rows) + len(new))
        assert len(sizes) != 20 or left.wait(60)
        return forward(batch, new)

    monkeypatch.setattr(Batch, "forward", pausing)
    asked = {"model": "any", "messages": user(question), "max_tokens": 1000}
    with client.chat.completions.create(**asked, stream=True) as chunks:
        assert any(chunk.choices[0].delta.content for chunk in chunks)
    served.wait_for_queue(0)
    left.set()
    complete(client, user(question), max_tokens=2)
    assert set(sizes) == {1}
    assert len(sizes) <= 20 + 3


@pytest.mark.parametrize("stage", ["decoding", "rating"])
def test_a_request_that_fails_in_the_model_fails_alone(
    served, client, detector, monkeypatch, stage
):
    expected, forward, rate = (
        detector.ask(QUESTIONS[:5]).to_dicts(),
        Batch.forward,
        LiveDetector.rate,
    )
    bad = "x" * 60

    def failing_forward(batch, new):
        if any(len(row.own_prompt) > 60 for row in [*batch.rows, *new]):
            raise ModelError("Too much.")
        return forward(batch, new)

    def failing_rate(live, answered):
        if bad in answered.rows["question"]:
            raise ModelError("Too much.")
        return rate(live, answered)

    if stage == "decoding":
        monkeypatch.setattr(Batch, "forward", failing_forward)
    else:
        monkeypatch.setattr(LiveDetector, "rate", failing_rate)
    with ThreadPoolExecutor(6) as threads:
        with MODEL_LOCK:
            calls = [threads.submit(complete, client, user(q), True) for q in QUESTIONS[:5]]
            failing = threads.submit(complete, client, user(bad), True)
            served.wait_for_queue(6)
        assert ["".join(call.result()[0]) for call in calls] == [e["response"] for e in expected]
        with pytest.raises(openai.APIError, match="Too much"):
            failing.result()


def test_a_request_that_cannot_join_the_batch_leaves_the_server_working(served, monkeypatch):
    def lack_memory(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("probestack.engine.open_batch.Results", lack_memory)
        assert served.send(CHAT, {"messages": user("Why?")})[0] == 500
    assert served.send(CHAT, {"messages": user("Why?")})[0] == 200


def test_the_manuals_requests_work(served, capsys):
    pages = ((ROOT / "docs" / name).read_text() for name in ("tutorial.md", "serving.md"))
    page = "".join(pages).replace(":8000", f":{served.port}")
    program, command = (code for skip, _, code in BLOCK.findall(page) if "needs that" in skip)
    exec(program, {})
    assert "'probability'" in capsys.readouterr().out
    _, url, _, body = shlex.split(command)
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # This is what curl declares.
    assert 0 <= served.send(urlsplit(url).path, body, form)[1]["probability"] <= 1


def test_neutral_parameters_pass(served):
    neutral = {"temperature": 0.0, "n": 1, "top_p": 1, "user": "u", "seed": 3, "tools": []}
    nulls = dict.fromkeys(["stop", "max_tokens", "stream", "logit_bias", "audio", "context"])
    plain = served.send(CHAT, {"messages": user("Why?")})[1]["choices"][0]
    found = served.send(CHAT, {"messages": user("Why?")} | neutral | nulls)[1]["choices"][0]
    assert found["message"] == plain["message"]
