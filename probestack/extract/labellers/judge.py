"""The `judge` labeller: a language model is asked whether a response agrees with its references."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial

from probestack.config.label import LabelConfig
from probestack.errors import ConfigError
from probestack.extract.labellers.base import Answer, Prepared, Verdict
from probestack.extract.labellers.judge_endpoint import Endpoint
from probestack.extract.labellers.judge_local import LocalJudge
from probestack.extract.labellers.thinking import after_thinking
from probestack.store.records import digest_of

Ask = Callable[[list[str]], Sequence[str | None]]
"""From prompts to replies; None for a prompt that is too long to be asked."""

# The texts are quoted as JSON, so that a response cannot pass for a line of the prompt.
_PROMPT = """\
Mark a response to a question, going by the reference answers and not by what you know. It is \
correct if it states any one of them, in whatever words.

Question: {question}
Reference answers: {references}
Response: {response}

Is the response correct? Reply with one word, yes or no."""

_OPENING_WORD = re.compile(r"\W*(?:(?:verdict|answer)\W+)?(yes|no|correct|incorrect)\b(?! *[\w/])")
_STATED = re.compile(r"\b(?:response|answer|it) is (not correct|incorrect|correct)\b")


def prepare(config: LabelConfig) -> Prepared:
    if config.labeller_model is None:
        raise ConfigError(
            "The judge labeller needs --labeller-model: a hub id or a folder, or a model's name "
            "together with --labeller-endpoint."
        )
    ask: Endpoint | LocalJudge
    if config.labeller_endpoint:
        ask = Endpoint(config.labeller_endpoint, config.labeller_model)
    else:
        ask = LocalJudge.find(config.labeller_model)
    return Prepared(
        partial(_judge, ask), {**ask.identity, "prompt": digest_of(_PROMPT)}, costly=True
    )


def _judge(ask: Ask, answers: Sequence[Answer]) -> list[Verdict]:
    prompts = [prompt_for(answer) if answer.response.strip() else None for answer in answers]
    distinct = list(dict.fromkeys(filter(None, prompts)))
    replies = dict(zip(distinct, ask(distinct) if distinct else [], strict=True))
    return [read_reply(replies[prompt]) if prompt else Verdict(True) for prompt in prompts]


def prompt_for(answer: Answer) -> str:
    texts = {name: getattr(answer, name) for name in ("question", "references", "response")}
    return _PROMPT.format_map({k: json.dumps(v, ensure_ascii=False) for k, v in texts.items()})


def read_reply(reply: str | None) -> Verdict:
    """A reply that gives no verdict, or both, has none. It is kept either way."""
    if reply is None:
        return Verdict(hallucinated=None, raw="(too long for the judge)")
    text = (after_thinking(reply) or "").lower()
    opening = _OPENING_WORD.match(text)
    said = [opening[1]] if opening else _STATED.findall(text)
    verdicts = {word not in ("yes", "correct") for word in said}
    return Verdict(hallucinated=verdicts.pop() if len(verdicts) == 1 else None, raw=reply)
