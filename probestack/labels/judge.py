"""Define the `judge` labeller, which asks a language model whether a response is correct."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from string import ascii_uppercase
from typing import TYPE_CHECKING

from probestack.api_client import Refusal
from probestack.config.labels import LabelConfig
from probestack.engine.requests import Request
from probestack.errors import ConfigError, ModelError
from probestack.final_answer import after_thinking
from probestack.labels.base import AnswerLabeller, AnswerToLabel, Verdict, report_unjudged
from probestack.labels.endpoint import Endpoint
from probestack.models.helper import find_helper, helper_job
from probestack.models.info import read_model_info
from probestack.models.prompts import PromptBuilder
from probestack.models.source import ModelSource, load_tokenizer
from probestack.store.recipe import DecodingRecipe, PromptRecipe
from probestack.store.records import digest_of

if TYPE_CHECKING:
    from probestack.engine.runner import ModelRunner


Complete = Callable[[list[str]], Sequence[str | Refusal | None]]
"""A function from prompts to replies. The reply is None for a prompt that is too long."""

# The texts are quoted as JSON, so that a response cannot pass for a line of the prompt.
_PROMPT = """\
Mark a response to a question, going by the reference answers and not by what you know. It is \
correct if it states any one of them, in whatever words.

Question: {question}
Reference answers: {references}
Response: {response}

Is the response correct? Reply with one word, yes or no."""
_TEST_ANSWER = AnswerToLabel("What is two plus two?", "Four", ("4",))

# These stand in a verdict's `raw` where the judge gave no reply.
_TOO_LONG = "(too long for the judge)"
_REFUSED = "(refused by the judge)"
_FAILURES = {
    _TOO_LONG: "were too long for the judge",
    _REFUSED: "were refused by the judge's server, and will be sent again next time",
    "": "got an empty or null reply from the judge",
}

_OPENING_WORD = re.compile(r"\W*(?:(?:verdict|answer)\W+)?(yes|no|correct|incorrect)\b(?! *[\w/])")
_STATED = re.compile(r"\b(?:response|answer|it) is (not correct|incorrect|correct)\b")


def prepare(config: LabelConfig) -> AnswerLabeller:
    """Call a response right if a language model, local or behind an endpoint, says so."""
    if config.labeller_model is None:
        raise ConfigError(
            "The judge labeller needs --labeller-model: a hub id or a folder, or a model's name "
            "together with --labeller-endpoint."
        )
    prompt = {"prompt": digest_of(_PROMPT)}
    if not config.labeller_endpoint:
        local = LocalJudge.find(config.labeller_model)
        return AnswerLabeller(
            partial(_judge, local),
            local.identity | prompt,
            costly=True,
            review=report_failures,
            job=partial(helper_job, local.source, _local_labeller),
        )
    endpoint = Endpoint(config.labeller_endpoint, config.labeller_model, prompt_for(_TEST_ANSWER))
    return AnswerLabeller(
        partial(_judge, endpoint),
        endpoint.identity | prompt,
        costly=True,
        check=endpoint.check,
        review=report_failures,
    )


def _local_labeller(
    source: ModelSource, n_gpus: int
) -> Callable[[Sequence[AnswerToLabel]], list[Verdict]]:
    return partial(_judge, LocalJudge(source, n_gpus=n_gpus))


def report_failures(raws: Iterable[str | None]) -> None:
    """Count the answers that the judge did not reply to. Raise an error if it refused them all."""
    replies = [raw for raw in raws if raw is not None]
    # A single refused answer shows nothing about the server, which accepted the test prompt.
    if replies.count(_REFUSED) == len(replies) > 1:
        raise ModelError(
            f"The judge's server refused all {len(replies):,} answers; check its context length "
            "and its content filter, or choose another judge."
        )
    report_unjudged(_FAILURES, replies)


def _judge(ask: Complete, answers: Sequence[AnswerToLabel]) -> list[Verdict]:
    """Judge the answers. An empty response is hallucinated without asking."""
    prompts = [prompt_for(answer) if answer.response.strip() else None for answer in answers]
    replies = ask_once_each(ask, prompts)
    return [read_reply(replies[prompt]) if prompt else Verdict(True) for prompt in prompts]


def ask_once_each(ask: Complete, prompts: Iterable[str | None]) -> dict[str, str | Refusal | None]:
    """Return the reply to each distinct prompt. None stands for an answer that needs none."""
    distinct = list(dict.fromkeys(filter(None, prompts)))
    return dict(zip(distinct, ask(distinct) if distinct else [], strict=True))


def prompt_for(answer: AnswerToLabel) -> str:
    """Write the prompt for the final answer. The choices show what a letter stands for."""
    choices = map("{}. {}".format, ascii_uppercase, answer.choices)
    question = "\n".join([answer.question, *choices])
    texts = {"question": question, "references": answer.references, "response": answer.final}
    return _PROMPT.format_map({k: json.dumps(v, ensure_ascii=False) for k, v in texts.items()})


def read_reply(reply: str | Refusal | None) -> Verdict:
    """Parse a judge's reply, which is always kept. One that says neither or both has no verdict."""
    if reply is None:
        return Verdict(hallucinated=None, raw=_TOO_LONG)
    if isinstance(reply, Refusal):
        return Verdict(hallucinated=None, raw=_REFUSED, final=False)
    text = (after_thinking(reply) or "").lower()
    opening = _OPENING_WORD.match(text)
    said = [opening[1]] if opening else _STATED.findall(text)
    verdicts = {word not in ("yes", "correct") for word in said}
    return Verdict(hallucinated=verdicts.pop() if len(verdicts) == 1 else None, raw=reply)


@dataclass(frozen=True)
class LocalJudge:
    """A judge that runs in this process. Its weights are loaded at the first call."""

    source: ModelSource
    reply_tokens: int = 16
    n_gpus: int = 1

    @classmethod
    def find(cls, name: str) -> "LocalJudge":
        return cls(find_helper(name))

    @property
    def identity(self) -> dict[str, str]:
        return self.source.identity

    def __call__(self, prompts: list[str]) -> list[str | None]:
        runner = self._runner
        max_prompt_tokens = runner.engine.spec.architecture.context_tokens - self.reply_tokens
        encoded = runner.prompts.encode([runner.prompts.text(prompt) for prompt in prompts])
        fitting = [Request(ids) for ids in encoded if len(ids) <= max_prompt_tokens]
        answers = iter(runner.engine.generate(fitting).answers if fitting else [])
        return [
            next(answers).text.strip() if len(ids) <= max_prompt_tokens else None for ids in encoded
        ]

    @cached_property
    def _runner(self) -> "ModelRunner":
        from probestack.engine.runner import ModelRunner, load_model

        chat = read_model_info(self.source).has_chat_template
        recipe = PromptRecipe(
            task="short_answer",
            chat=chat,
            instruction="",
            template="{question}" if chat else "{question}\nVerdict:",
            shots=0,
            examples=(),
            escape_control_tokens=chat,
        )
        prompts = PromptBuilder(recipe, load_tokenizer(self.source))
        decoding = DecodingRecipe(max_new_tokens=self.reply_tokens, stop=())
        return ModelRunner.of(load_model(self.source, None, self.n_gpus), prompts, decoding)
