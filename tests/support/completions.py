"""A server on loopback that completes prompts from a script, in the manner of a real one."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.tiny import END, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
STANDARD_FIELDS = {"model", "prompt", "max_tokens", "temperature", "top_p", "stop", "seed"}


def _generate(request, script):
    """Return the tokens up to the limit, the end token or a stop string, and the finish reason."""
    prompt = request["prompt"]
    prompt_ids = TOKENIZER.encode(prompt) if isinstance(prompt, str) else prompt
    question = TOKENIZER.decode(prompt_ids).rpartition("Q: ")[2].removesuffix("\nA:")
    text = script.get(question, " ok") if "seed" not in request else f" {request['seed'] % 997}"
    ids, usage = [], {"prompt_tokens": len(prompt_ids)}
    for token in [*TOKENIZER.encode(text, add_special_tokens=False), END][: request["max_tokens"]]:
        ids.append(token)
        stop = next((s for s in request.get("stop", ()) if TOKENIZER.decode(ids).endswith(s)), "")
        if stop or token == END:
            return ids, stop, "stop", usage
    return ids, "", "length", usage


def _complete(server, request):
    if server.manner == "plain" and (
        request.keys() - STANDARD_FIELDS or not isinstance(request["prompt"], str)
    ):
        return 400, {"error": {"message": "Unknown fields"}}
    ids, stop, reason, usage = _generate(request, server.script)
    text = TOKENIZER.decode(ids, skip_special_tokens=True)
    choice = {"text": text.removesuffix(stop), "finish_reason": reason}
    if server.manner == "vllm":
        choice |= {"text": text, "token_ids": ids}
    if server.manner == "llama.cpp":
        # It lists neither a stop string's tokens nor the first bytes of a character.
        shown = ids[: len(ids) - len(stop)]
        whole = [t for n, t in enumerate(shown, 1) if TOKENIZER.decode(shown[:n])[-1] != "\ufffd"]
        choice["logprobs"] = {"content": [{"id": token} for token in whole]}
    return 200, {"choices": [choice], "usage": usage | {"completion_tokens": len(ids)}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(request | {"path": self.path, "key": self.headers["Authorization"]})
        status, body = self.server.intercept(request) or _complete(self.server, request)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def scripted_server(manner="vllm", script=None):
    """`script` maps a question to its answer, and `intercept(request)` may give (status, JSON)."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.manner, server.script, server.seen = manner, script or {}, []
        server.intercept = lambda _: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
