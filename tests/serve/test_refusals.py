"""What the server refuses, and how it starts and ends."""

import json
import re
import signal
import socket

import openai
import pytest

from probestack.cli import main
from probestack.detector.live import MODEL_LOCK
from tests.support.processes import fork
from tests.support.serving import CHAT, Served, serving, user

WHY = {"messages": user("Why?")}
RATE = {"question": "Why?", "response": "So."}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/docs", None, 404, "no route GET /docs"),
        (CHAT, None, 405, "no route GET"),
        (CHAT, b"", 400, "not valid JSON"),
        (CHAT, b'{"messages": "\xff"}', 400, "not valid JSON"),
        (CHAT, b'{"user": "\\ud800"}', 400, "half of a"),
        (CHAT, b'{"temperature": NaN}', 400, "not valid JSON"),
        (CHAT, b'{"seed": 1e999}', 400, "not valid JSON"),
        pytest.param(CHAT, b"9" * 5000, 400, "not valid JSON", id="digits"),
        pytest.param(CHAT, b"[" * 50_000, 400, "nested", id="very deep"),
        pytest.param(CHAT, b"[" * 99 + b"]" * 99, 400, "nested", id="deep"),
        pytest.param(CHAT, b" " * 5_000_000, 413, "100,000 bytes", id="large"),
        pytest.param(CHAT, (b" " * 60_000,) * 3, 413, "100,000 bytes", id="chunked"),
        (CHAT, [], 400, "a JSON object"),
        (CHAT, {}, 400, "`messages`"),
        (CHAT, {"messages": ["Why?"]}, 400, "`messages[0]`"),
        (CHAT, {"messages": user(" ")}, 400, "must not be empty"),
        (CHAT, {"messages": user(7)}, 400, "as text"),
        (CHAT, {"messages": user([{"type": "image_url"}])}, 400, "Only text"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}, *user("b")]}, 400, "roles"),
        (CHAT, {"messages": [{"role": "assistant", "content": "a"}]}, 400, "last message"),
        (CHAT, {"messages": user("x" * 3000), "stream": True}, 400, "model holds 2,048"),
        (CHAT, WHY | {"max_tokens": 5000}, 400, "`max_tokens`"),
        ("/score", {"question": "Why?", "response": "x" * 3000}, 400, "shorten the response."),
        (CHAT, WHY | {"max_tokens": 0}, 400, "`max_tokens`"),
        (CHAT, WHY | {"temperature": 0.7}, 400, "`temperature`"),
        (CHAT, WHY | {"n": 2}, 400, "`n`"),
        (CHAT, WHY | {"logprobs": True}, 400, "`logprobs`"),
        (CHAT, WHY | {"tools": [{"type": "function"}]}, 400, "`tools`"),
        (CHAT, WHY | {"best_of": 3}, 400, "'best_of'"),
        (CHAT, WHY | {"stream": "yes"}, 400, "`stream`"),
        (CHAT, WHY | {"stop": ["a" * 101]}, 400, "stop strings"),
        (CHAT, WHY | {"choices": ["a", "b"]}, 400, "not trained on choices"),
        ("/score", {"question": "Why?"}, 400, "`response`"),
        ("/score", {"response": "So."}, 400, "`question`"),
        ("/score", RATE | {"contxt": "a"}, 400, "'contxt'"),
        ("/score", RATE | {"questions": ["How?"]}, 400, "not both"),
        ("/score", RATE | {"context": {"a": "b"}}, 400, "as text"),
        ("/score", RATE | {"choices": []}, 400, "not trained on choices"),
        ("/score", {"messages": [], "response": "So."}, 400, "at least one message"),
        ("/score", {"messages": user("Why?")}, 400, "`response`"),
        ("/score", {"messages": [{"role": "assistant", "content": "a"}]}, 400, "`messages`"),
        ("/score", {"questions": ["a", "b"], "responses": ["c"]}, 400, "one length"),
        ("/score", RATE | {"response": ["a", "x" * 3000]}, 400, "Answer 2: "),
        ("/score", [RATE] * 41, 413, "queue holds 40"),
    ],
)
def test_a_refusal_has_openais_shape_and_names_its_cause(served, path, body, status, words):
    found, reply = served.send(path, body)
    assert (found, reply["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert words in reply["error"]["message"]


def test_a_full_queue_refuses_at_once_until_a_client_leaves(served):
    with MODEL_LOCK:
        with served.begin("/score", [RATE] * 39), served.begin(CHAT, WHY):
            served.wait_for_queue(40)
            with pytest.raises(openai.RateLimitError, match="queue of 40"):
                served.client().chat.completions.create(model="any", stream=True, **WHY)
        served.wait_for_queue(0)
    assert served.send(CHAT, WHY)[0] == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://pages.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example:8000"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_without_a_key_web_pages_are_refused(served, headers, status):
    assert served.send("/score", RATE, headers)[0] == status


def test_a_key_and_a_limit_on_prompts(detector):
    with serving(detector, api_key="secret", max_prompt_tokens=600) as served:
        assert served.send("/health")[0] == 200
        for headers in {}, {"Authorization": "Bearer é"}, {"Authorization": "Basic secret"}:
            assert served.send("/score", RATE, headers)[0] == 401
        with pytest.raises(openai.AuthenticationError):
            served.client("secre").models.list()
        assert (
            served.send(CHAT, WHY, {"Authorization": "bearer secret", "Host": "a.example"})[0]
            == 200
        )
        with pytest.raises(openai.BadRequestError, match="the limit is 600"):
            served.client("secret").chat.completions.create(model="any", messages=user("x" * 601))


def test_it_does_not_start_without_its_port_or_a_needed_key(capsys, monkeypatch):
    monkeypatch.delenv("PROBESTACK_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for flags, words in [
            ([], f"Cannot listen on port {port} of 127.0.0.1 (address already in use)"),
            (["--host", "0.0.0.0"], "needs an API key"),
            (["--api-key", ""], "not empty"),
        ]:
            with pytest.raises(SystemExit, match="1"):
                main(["serve", "nowhere", "--port", port, *flags])
            assert words in capsys.readouterr().err


@pytest.mark.servers
def test_sigterm_lets_requests_finish_and_is_no_failure(detector_folder, monkeypatch):
    monkeypatch.delenv("PROBESTACK_API_KEY", raising=False)
    process = fork("serve", detector_folder, "--port", 0)
    with process.stdout, process.stderr:
        try:
            line = next(line for line in process.stderr if line.startswith("Serving at"))
            served = Served(int(re.search(r":(\d+)/v1", line)[1]))
            with served.begin("/score", [RATE | {"context": "x" * 300}] * 100) as connection:
                served.wait_for_queue(100)
                stream = served.client().chat.completions.create(model="any", stream=True, **WHY)
                process.send_signal(signal.SIGTERM)
                *_, last = stream
                reply = connection.makefile("rb").read()
            assert 0 <= last.choices[0].hallucination["probability"] <= 1
            assert len(json.loads(reply.partition(b"\r\n\r\n")[2])["results"]) == 100
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
