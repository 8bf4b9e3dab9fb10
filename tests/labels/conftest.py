"""A scripted server on loopback that speaks OpenAI's chat protocol."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    """`server.script(request)` may return (status, JSON body, headers) in place of the usual."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][0]["content"]
        with self.server.lock:
            seen = self.path, self.headers["Authorization"], request["model"], prompt
            self.server.seen.append(seen)
            reply = {"a": "No.", "b": "Hmm"}.get(prompt.split('Response: "')[1][0], "Yes")
            status, body, headers = self.server.script(request) or (
                self.server.status(len(self.server.seen)),
                {"choices": [{"message": {"content": reply}}]},
                {},
            )
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setattr("probestack.api_client._BACKOFF_SECONDS", 0)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.status, server.script = [], lambda _: 200, lambda _: None
        server.lock = threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
