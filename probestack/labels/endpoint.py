"""Query a judge behind an OpenAI-compatible API."""

from typing import Any

from probestack.api_client import ApiClient, ApiUse, Refusal, RequestBody, SendRequest, encodable

_JUDGING = ApiUse("/chat/completions", role="judge", results="verdicts")
_REQUESTS_AT_ONCE = 8


class Endpoint:
    """A chat model behind an OpenAI-compatible API, which is called with a list of prompts."""

    def __init__(self, url: str, model: str, test_prompt: str) -> None:
        """`test_prompt` must be short and harmless, so that any working server accepts it."""
        self._client = ApiClient(url, model, _JUDGING)
        self._test_prompt = test_prompt
        self._accepts_temperature = True

    @property
    def identity(self) -> dict[str, str]:
        return self._client.identity

    def check(self) -> None:
        """Send the test prompt, and raise `ModelError` unless the server replies to it."""
        [reply] = self._client.ask_all(self._ask, [self._test_prompt])
        if isinstance(reply, Refusal):
            raise self._client.failure(reply.reason)

    def __call__(self, prompts: list[str]) -> list[str | Refusal]:
        replies = self._client.ask_all(self._ask, prompts, _REQUESTS_AT_ONCE)
        if refusals := [reply for reply in replies if isinstance(reply, Refusal)]:
            # A wrong model name or an unpaid account can give the same statuses as a bad prompt.
            self.check()
            self._client.note_once("refusal", f"refused a row: it {refusals[0].reason}")
        return replies

    def _ask(self, send: SendRequest, prompt: str) -> str | Refusal:
        """Ask at temperature 0, or with the server's default if the model refuses that."""
        if not self._accepts_temperature:
            return self._reply(send, prompt)
        reply = self._reply(send, prompt, temperature=0)
        if isinstance(reply, Refusal) and "temperature" in reply.reason.lower():
            reply = self._reply(send, prompt)
            if not isinstance(reply, Refusal):
                self._accepts_temperature = False
                self._client.note_once(
                    "temperature", "refuses temperature 0, so its default is used"
                )
        return reply

    def _reply(self, send: SendRequest, prompt: str, **options: Any) -> str | Refusal:
        reply = send(_chat_request(prompt, options), _chat_request(self._test_prompt, options))
        if isinstance(reply, Refusal):
            return reply
        try:
            return encodable(_text_of(reply["choices"][0]["message"].get("content")))
        except (LookupError, TypeError, AttributeError, RecursionError):
            raise self._client.failure("did not answer with a chat completion") from None


def _chat_request(prompt: str, options: RequestBody) -> RequestBody:
    return {"messages": [{"role": "user", "content": encodable(prompt)}], **options}


def _text_of(content: Any) -> str:
    """Return the text of a message. Of a list of parts, those with reasoning are left out."""
    if isinstance(content, list):
        return "".join(map(_text_of, content))
    if isinstance(content, dict):
        is_text = content.get("type", "text") in ("text", "output_text")
        return _text_of(content.get("text")) if is_text else ""
    return "" if content is None else str(content)
