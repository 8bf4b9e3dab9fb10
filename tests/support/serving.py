"""Serve a detector with uvicorn on loopback, and stand in for another server's chat API."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic, sleep

import openai

from probestack.config.serve import ServeConfig
from probestack.serve.listening import http_server, listen
from probestack.serve.routes import build_api

CHAT = "/v1/chat/completions"


def user(text):
    return [{"role": "user", "content": text}]


@dataclass
class Served:
    port: int

    def client(self, key="unused"):
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60)

    def send(self, path, body=None, headers=None):
        """Return the status and the JSON. A body that is no dict or list is sent as it is."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        try:
            connection.request("GET" if body is None else "POST", path, data, headers or {})
            response = connection.getresponse()
            return response.status, json.loads(response.read())
        finally:
            connection.close()

    def begin(self, path, body):
        """Send a request, and return its socket without waiting for the reply."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(head.encode() + data)
        return connection

    def wait_for_queue(self, n_answers):
        deadline = monotonic() + 60
        while self.send("/health")[1]["queued"] != n_answers:
            assert monotonic() < deadline
            sleep(0.005)


@contextmanager
def serving(detector, **settings):
    config = ServeConfig(port=0, **settings)
    with listen(config) as listener:
        server, port = http_server(build_api(detector, config)), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield Served(port)
        finally:
            server.should_exit = True
            thread.join(60)


class _ChatHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], request))
        self._send(*self.server.reply(request))

    def do_GET(self):
        names = self.server.models if self.path == "/v1/models" else []
        listing = json.dumps({"data": [{"id": name} for name in names]})
        self._send(200 if names else 404, "application/json", [listing])

    def _send(self, status, kind, parts):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            if status == 429:
                self.send_header("Retry-After", "7")
            self.end_headers()
            for part in parts:
                self.wfile.write(part.encode())

    def log_message(self, *_):
        pass


def chat_reply(request, pieces, finish_reason="stop"):
    """Return the status, the content type and the parts of a reply with this text."""
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    if not request.get("stream"):
        choice = {"message": {"content": "".join(pieces)}, "finish_reason": finish_reason}
        return 200, "application/json", [json.dumps({"choices": [choice], "usage": usage})]

    def chunks():
        yield from ({"choices": [{"delta": {"content": piece}}]} for piece in pieces)
        yield {"choices": [{"delta": {}, "finish_reason": finish_reason}]}
        yield {"choices": [], "usage": usage}

    return 200, "text/event-stream", (f"data: {json.dumps(each)}\n\n" for each in chunks())


@contextmanager
def chat_server():
    """Set its `reply` to a function from a request to what `chat_reply` does, and `models`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _ChatHandler) as server:
        server.seen, server.models = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
