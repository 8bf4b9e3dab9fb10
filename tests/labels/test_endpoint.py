"""The judge behind an endpoint, against a server that misbehaves as real ones do."""

import socket
from email.utils import formatdate
from threading import Event
from time import time

import pytest

from probestack import label_answers, label_store, open_store
from probestack.config.experiment import DatasetConfig
from probestack.config.labels import LabelConfig
from probestack.errors import ConfigError, ModelError
from probestack.extract import labelling
from probestack.labels import judge

pytestmark = pytest.mark.servers


def ask(server, *responses, url=None):
    questions, references = ["?"] * len(responses), ["Paris"] * len(responses)
    return label_answers(
        questions, responses, references, "judge", model="m", endpoint=url or server.url
    )


def error(status, message, headers=None, **fields):
    return status, {"error": {"message": message, **fields}}, headers or {}


def completion(content):
    return 200, {"choices": [{"message": {"content": content}}]}, {}


def response_in(request):
    return request["messages"][0]["content"].split('Response: "')[1].partition('"')[0]


@pytest.fixture
def waits(monkeypatch):
    """Record the waits between attempts, and skip them."""
    waits = []

    class Instant(Event):
        def wait(self, timeout):
            waits.append(timeout)
            return self.is_set()

    monkeypatch.setattr("probestack.api_client.Event", Instant)
    return waits


def test_temperature_zero_is_sent_until_the_model_refuses_it(server, capsys):
    sent = []
    server.script = lambda request: sent.append(request.get("temperature"))
    assert (ask(server, "x"), sent) == ([False], [0])

    refusal = error(400, "Unsupported value: 'temperature' does not support 0", param="temperature")
    server.seen, server.script = [], lambda request: "temperature" in request and refusal
    assert ask(server, *(f"x{number}" for number in range(30))) == [False] * 30
    assert 30 < len(server.seen) <= 30 + 8
    assert "refuses temperature 0" in capsys.readouterr().err


def test_content_may_be_a_list_of_parts(server):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Yes."}]}
    parts = [thinking, {"type": "text", "text": "N"}, {"type": "text", "text": "o."}]
    server.script = lambda _: completion(parts)
    assert ask(server, "x") == [True]


def test_null_content_is_counted(server, capsys):
    server.script = lambda request: response_in(request) != "x" and completion(None)
    assert ask(server, "x", "y", "z") == [False, None, None]
    assert "2 of 3 answers got an empty or null reply" in capsys.readouterr().err


@pytest.mark.parametrize("status", [400, 403, 413, 422])
def test_a_refused_row_gets_no_verdict_and_is_counted(server, capsys, status):
    server.script = lambda request: response_in(request) == "y" and error(status, "Filtered")
    assert ask(server, "x", "y", "a") == [False, None, True]
    assert "1 of 3 answers were refused" in capsys.readouterr().err
    assert ask(server, "y") == [None]


def test_a_row_that_always_crashes_the_server_blocks_no_other(server, waits, capsys):
    server.script = lambda request: response_in(request) == "y" and error(500, "Crashed")
    assert ask(server, "x", "y", "a") == [False, None, True]
    assert len(waits) == 4
    assert "1 of 3 answers were refused" in capsys.readouterr().err


def test_refused_rows_block_no_others_and_only_they_are_sent_again(server, store_copy, capsys):
    def verdicts():
        label_store(store_copy, "judge", model="m", endpoint=server.url)
        return open_store(store_copy).samples(labels="judge")["hallucinated"]

    first_batch = [f'"What is {number} +' for number in range(64)]
    server.script = lambda request: (
        any(start in request["messages"][0]["content"] for start in first_batch)
        and error(400, "The prompt is too long")
    )
    refused = verdicts()
    assert refused[:64].is_null().all()
    assert refused[64:].is_not_null().any()
    notes = capsys.readouterr().err
    assert "64 of 240 answers were refused" in notes
    assert "The prompt is too long" in notes
    assert verdicts().equals(refused)

    server.seen, server.script = [], lambda _: None
    assert verdicts()[:64].is_not_null().any()
    assert len(server.seen) == 64


def test_a_server_that_refuses_every_row_is_an_error(server):
    server.script = lambda _: error(400, "No such model for the key sk-secret")
    with pytest.raises(ModelError, match=r"answered 400.*No such model") as refusal:
        ask(server, "x")
    assert "sk-secret" not in str(refusal.value)

    server.script = lambda request: response_in(request) != "Four" and error(400, "Too long")
    with pytest.raises(ModelError, match="refused all 2 answers"):
        ask(server, "x", "y")


def test_a_rate_limit_is_waited_out(server, waits):
    server.status = lambda count: 429 if count <= 20 else 200
    assert ask(server, "x") == [False]
    assert len(waits) == 20


def test_retry_after_is_honoured(server, waits):
    delays = ["200", formatdate(time() + 600, usegmt=True), "soon"]
    server.script = lambda _: delays and error(429, "Slow down", {"Retry-After": delays.pop(0)})
    assert ask(server, "x") == [False]
    assert waits == [200, pytest.approx(570, abs=30), 0]


@pytest.mark.parametrize(
    ("reply", "n_requests", "message"),
    [
        (error(429, "Out of credit", code="insufficient_quota"), 1, "Out of credit"),
        (error(429, "Tomorrow", {"Retry-After": "86400"}), 1, "answered 429"),
        # The row is tried five times, and then the test prompt is, to tell whose fault it is.
        (error(503, "Down"), 10, "answered 503"),
        (error(401, "Wrong key sk-sec***"), 1, r"answered 401 \(check OPENAI_API_KEY\)"),
        (error(307, "Moved", {"Location": "/elsewhere"}), 1, "answered 307"),
        ((200, "<html>", {}), 1, "did not answer with a chat completion"),
    ],
)
def test_a_lasting_failure_is_an_error(server, waits, reply, n_requests, message):
    server.script = lambda _: reply
    with pytest.raises(ModelError, match=message):
        ask(server, "x")
    assert len(server.seen) == n_requests


def test_a_local_server_needs_no_key_and_no_proxy(server, monkeypatch):
    for name in "OPENAI_API_KEY", "NO_PROXY", "no_proxy":
        monkeypatch.delenv(name, raising=False)
    # Through a proxy, the request's path would be the whole URL.
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    assert ask(server, "x", url=f"{server.url}/chat/completions/") == [False]
    assert [seen[:2] for seen in server.seen] == [("/v1/chat/completions", None)]


@pytest.mark.parametrize("url", ["http://", "http://[", "http://127.0.0.1:port/v1"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(ConfigError, match="must be a URL"):
        judge.prepare(LabelConfig(labeller_model="m", labeller_endpoint=url))


def test_the_identity_is_that_of_release_1(server):
    labeller = judge.prepare(LabelConfig(labeller_model="m", labeller_endpoint=server.url))
    assert labeller.identity == {"model": "m", "host": "127.0.0.1", "prompt": "b0baa4cff0c58908"}


def test_the_check_before_an_extraction_sends_one_request(server):
    def check(url):
        options = {"labeller": "judge", "labeller_model": "m", "labeller_endpoint": url}
        labelling.check_labeller(DatasetConfig(path="a.csv", **options))

    check(server.url)
    assert len(server.seen) == 1
    for status in 400, 401, 404:
        server.status = lambda _, status=status: status
        with pytest.raises(ModelError, match=f"answered {status}"):
            check(server.url)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ModelError, match="cannot be reached"):
            check(f"http://127.0.0.1:{deaf.getsockname()[1]}/v1")
    for labeller in None, "given", "match", "semantic-entropy":
        labelling.check_labeller(DatasetConfig(path="a.csv", labeller=labeller))
