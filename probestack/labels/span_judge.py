"""Define the `spans` labeller, which asks a judge to quote what an answer's source does not say."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from probestack.api_client import Refusal
from probestack.config.labels import LabelConfig
from probestack.data.cells import field_of
from probestack.data.quotes import mark
from probestack.errors import ConfigError
from probestack.final_answer import after_thinking
from probestack.labels.base import AnswerLabeller, AnswerToLabel, Verdict
from probestack.labels.endpoint import Endpoint
from probestack.labels.judge import Complete, ask_once_each, read_reply, report_failures
from probestack.labels.span_reports import quote_records, report_lost_quotes, span_verdict
from probestack.progress import note
from probestack.store.records import digest_of

# The texts are quoted as JSON, so that an answer cannot pass for a line of the prompt.
_PROMPT = """\
Find the parts of a response that are unsupported. {standard}

{texts}

Quote each unsupported part exactly as the response has it. Keep a quote short, but long enough \
to occur only once. Reply with one JSON object whose key "unsupported" holds the list of quotes. \
If everything is supported, the list is empty."""
_BY_SOURCE = (
    "A part is unsupported if it contradicts the texts before the response, or states something "
    "that they do not. Go by those texts, and not by what you know."
)
_BY_KNOWLEDGE = (
    "A part is unsupported if it is false, or if neither the request nor well-established facts "
    "bear it out."
)
_TEST_ANSWER = AnswerToLabel("What colour is the door?", "Red.", (), context="The door is red.")

_LIST_KEYS = ("unsupported", "unsupportedspans", "spans", "quotes", "hallucinations")
_OPENS_OBJECT = re.compile(r'\{\s*+"')
# Each try may read to the end of the reply, so their number is limited.
_MAX_TRIES = 50


def prepare(config: LabelConfig) -> AnswerLabeller:
    """Have a judge behind an endpoint quote what the source of an answer does not support."""
    if not (config.labeller_model and config.labeller_endpoint):
        raise ConfigError(
            "The spans labeller needs a judge behind an OpenAI-compatible API; give its URL as "
            "--labeller-endpoint, and its name there as --labeller-model."
        )
    endpoint = Endpoint(config.labeller_endpoint, config.labeller_model, prompt_for(_TEST_ANSWER))
    return AnswerLabeller(
        partial(_judge, endpoint),
        endpoint.identity | {"prompt": digest_of([_PROMPT, _BY_SOURCE, _BY_KNOWLEDGE])},
        costly=True,
        marks_spans=True,
        check=endpoint.check,
        review=_review,
    )


def prompt_for(answer: AnswerToLabel) -> str:
    """Write the prompt for an answer without its thinking. References count as a source."""
    texts = {
        "Source": answer.context,
        "Request": answer.question,
        "Reference answers": answer.references,
        "Response": after_thinking(answer.response),
    }
    lines = (f"{k}: {json.dumps(v, ensure_ascii=False)}" for k, v in texts.items() if v)
    standard = _BY_SOURCE if answer.context or answer.references else _BY_KNOWLEDGE
    return _PROMPT.format(standard=standard, texts="\n".join(lines))


def _judge(ask: Complete, answers: Sequence[AnswerToLabel]) -> list[Verdict]:
    """Judge the answers. One that says nothing gets no verdict."""
    prompts = [
        prompt_for(answer) if (after_thinking(answer.response) or "").strip() else None
        for answer in answers
    ]
    replies = ask_once_each(ask, prompts)
    return [
        _verdict(answer.response, replies[prompt]) if prompt else Verdict(None)
        for answer, prompt in zip(answers, prompts, strict=True)
    ]


def _verdict(response: str, reply: str | Refusal | None) -> Verdict:
    if not isinstance(reply, str) or not reply.strip():
        return read_reply(reply)
    if (quotes := read_quotes(reply)) is None:
        return Verdict(None, raw=json.dumps({"unreadable": reply}, ensure_ascii=False))
    # The judge did not see the thinking, in which its quotes may also occur.
    seen = after_thinking(response) or ""
    marking, shift = mark(seen, quotes), response.rindex(seen)
    spans = marking.spans and tuple((start + shift, end + shift) for start, end in marking.spans)
    return span_verdict(replace(marking, spans=spans), reply)


def read_quotes(reply: str) -> list[str] | None:
    """Return the quotes of a reply's last JSON object, or None if the reply lists none as asked.

    A bare list counts only if it is the whole reply. A judge's own offsets are never trusted.
    """
    text, decoder = (after_thinking(reply) or "").strip(), json.JSONDecoder(strict=False)
    items: Any = None
    with suppress(ValueError, RecursionError):
        items = decoder.decode(text.strip("`").removeprefix("json"))
    for opening in list(_OPENS_OBJECT.finditer(text))[:_MAX_TRIES]:
        with suppress(ValueError, RecursionError):
            listed = field_of(decoder.raw_decode(text, opening.start())[0], _LIST_KEYS)
            items = items if listed is None else listed
    if not isinstance(items, list):
        return None
    quotes = [field_of(i, ("quote", "text", "span")) if isinstance(i, dict) else i for i in items]
    return quotes if all(isinstance(quote, str) for quote in quotes) else None


def _review(raws: Iterable[str | None]) -> None:
    replies = list(raws)
    report_failures(replies)
    records = quote_records(replies)
    if n_unreadable := sum("unreadable" in each for each in records):
        note(
            f"{n_unreadable:,} of {len(replies):,} answers got a reply from the judge that is not "
            "a list of quotes. They have no verdict."
        )
    report_lost_quotes(records)
    if n_repeated := sum(len(each.get("repeated", ())) for each in records):
        note(f"Quotes that occur more than once, and mark every occurrence: {n_repeated:,}.")
