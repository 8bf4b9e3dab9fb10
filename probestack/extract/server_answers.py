"""Take answers from an OpenAI-compatible server, and end each where the engine would have."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import polars as pl

from probestack.api_client import ApiClient, ApiUse, Refusal, RequestBody, SendRequest
from probestack.engine.endings import stop_criteria
from probestack.engine.reasoning import with_opening_marker
from probestack.engine.requests import Answer, Request, StopCriteria
from probestack.errors import ProbestackWarning, listed
from probestack.extract.completions import DIALECTS, Completion, CompletionSettings, Dialect
from probestack.extract.known_answers import AnswerSource, KnownAnswer, cached_prompts
from probestack.extract.notes import rows_that_spell
from probestack.extract.worker import requests_for
from probestack.models.prompts import PromptBuilder
from probestack.models.source import ModelSource, empty_model
from probestack.store.recipe import DecodingRecipe, Recipe

_GENERATING = ApiUse("/completions", role="generator", results="rows")

_REQUESTS_AT_ONCE = 64
# A server that answers one request at a time keeps the last of them waiting for all the others.
_READ_SECONDS = 3600
_TRIAL_QUESTION, _TRIAL_TOKENS = "What is two plus two?", 1


@dataclass(frozen=True)
class ServerAnswers(AnswerSource):
    """The answers of a model that a server runs."""

    url: str
    served_name: str
    end_ids: frozenset[int]
    at_once: int | None = None

    def check(self, rows: pl.DataFrame, model: ModelSource, recipe: Recipe) -> None:
        """Send a trial request, and warn if the server will not read the prompts as they are."""
        session, trial = self._open(model, recipe)
        n_ours, n_theirs = len(_trial_prompt(session.prompts)), trial.n_prompt_tokens
        if n_theirs not in (None, n_ours):
            _warn(
                f"The generator read a prompt of {n_ours:,} tokens as {n_theirs:,}, so it answers "
                "a slightly different prompt than the one that is stored; check that it serves "
                f"{model.name}, or use a server that takes token ids."
            )
        if recipe.prompt.escape_control_tokens and not session.dialect.takes_tokens:
            spelling = rows_that_spell(rows, list(session.prompts.control_tokens.ids))
            if len(spelling):
                _warn(
                    "The generator takes only text, so it reads the control token that these rows "
                    "spell as that token, while the store keeps it as text: "
                    f"{listed(spelling['id'], 5)}."
                )

    def fetch(self, rows: pl.DataFrame, model: ModelSource, recipe: Recipe) -> list[KnownAnswer]:
        session, _ = self._open(model, recipe)
        n_draws = 1 + recipe.decoding.samples
        requests = requests_for(rows, session.prompts, recipe)
        draws = (row for row in rows.select("id", "response").iter_rows() for _ in range(n_draws))

        def answer(send: SendRequest, draw: tuple[Request, tuple[str, str]]) -> KnownAnswer:
            request, (row_id, given) = draw
            if request.given_ids is None:
                return session.answer(send, request, row_id)
            return KnownAnswer(request.prompt_ids, request.given_ids, given, "given", False)

        at_once = self.at_once or _REQUESTS_AT_ONCE
        pairs = zip(requests, draws, strict=True)
        return session.client.ask_all(answer, pairs, at_once, _READ_SECONDS)

    def _open(self, model: ModelSource, recipe: Recipe) -> tuple["_Session", Completion]:
        """Find the first dialect that the server accepts, and return its reply to the trial."""
        client = ApiClient(self.url, self.served_name, _GENERATING)
        prompts, decoding = cached_prompts(model, recipe.prompt), recipe.decoding
        stop = stop_criteria(prompts, decoding, self.end_ids)
        for dialect in (each for each in DIALECTS if each.has_top_k or not decoding.top_k):
            session = _Session(client, dialect, prompts, decoding, stop)
            [reply] = client.ask_all(lambda send, body: send(body, body), [session.trial_request])
            if not isinstance(reply, Refusal):
                return session, session.parse(reply)
        raise client.failure(reply.reason)


def declared_end_ids(model: ModelSource, prompts: PromptBuilder) -> frozenset[int]:
    """Return the tokens that would end an answer of the loaded model, without loading it."""
    from transformers import GenerationConfig

    from probestack.models.loading import end_token_ids

    empty = empty_model(model)
    if not model.loaded:
        with suppress(OSError):
            empty.generation_config = GenerationConfig.from_pretrained(model.settings_folder())
    return end_token_ids(empty, prompts.tokenizer)


@dataclass(frozen=True)
class _Session:
    """A server, the dialect that it accepts, and the recipe that it is asked by."""

    client: ApiClient
    dialect: Dialect
    prompts: PromptBuilder
    decoding: DecodingRecipe
    stop: StopCriteria

    @cached_property
    def trial_request(self) -> RequestBody:
        settings = replace(self._settings(seed=None), max_tokens=_TRIAL_TOKENS)
        return self.dialect.request(self._as_sent(_trial_prompt(self.prompts)), settings)

    def parse(self, reply: object) -> Completion:
        if (completion := Completion.parse(reply)) is None:
            raise self.client.failure("did not answer with a finished completion")
        return completion

    def answer(self, send: SendRequest, request: Request, row_id: str) -> KnownAnswer:
        """Ask for one answer. If it thinks past its budget, ask again for what follows that."""
        answer, retokenized = self._complete(send, request, row_id, start=[])
        if start := self._start_within_budget(answer.ids):
            answer, again = self._complete(send, request, row_id, start)
            retokenized |= again
        response = with_opening_marker(self.prompts, answer.text).strip()
        reason = str(answer.finish_reason)
        return KnownAnswer(request.prompt_ids, answer.ids, response, reason, retokenized)

    def _start_within_budget(self, ids: list[int]) -> list[int]:
        """If the engine would have ended this thinking, return the tokens up to that ending."""
        if forced_after := self.stop.forced_after:
            for length in range(len(ids) + 1):
                if forced := forced_after(ids[:length]):
                    return [*ids[:length], *forced]
        return []

    def _complete(
        self, send: SendRequest, request: Request, row_id: str, start: list[int]
    ) -> tuple[Answer, bool]:
        """Have an answer's start continued, and again if a stop string may have cut it short."""
        prompt = self._as_sent([*request.prompt_ids, *start])
        settings = self._settings(request.seed)
        settings = replace(settings, max_tokens=max(1, settings.max_tokens - len(start)))
        for stop in settings.stop, ():
            body = self.dialect.request(prompt, replace(settings, stop=stop))
            if isinstance(reply := send(body, self.trial_request), Refusal):
                raise self.client.failure(f"refused the row '{row_id}': it {reply.reason}")
            answer, retokenized = self._read(self.parse(reply), start, with_stops=bool(stop))
            if answer.finish_reason:
                break
        return answer, retokenized

    def _settings(self, seed: int | None) -> CompletionSettings:
        decoding = self.decoding
        end_ids = tuple(sorted(self.stop.end_ids))
        greedy = CompletionSettings(decoding.max_new_tokens, end_ids, decoding.stop)
        if seed is None:
            return greedy
        sampling = decoding.model_dump(include={"temperature", "top_k", "top_p"})
        return replace(greedy, seed=seed, **sampling)

    def _as_sent(self, ids: Sequence[int]) -> str | Sequence[int]:
        """Return a prompt's tokens, or else the text from which a server makes those tokens."""
        if self.dialect.takes_tokens:
            return ids
        tokenizer = self.prompts.tokenizer
        # A server tokenises as the tokenizer does by default, which may add a start token.
        start = tokenizer.encode("")[:1]
        own = ids[1:] if start and list(ids[:1]) == start else ids
        return self.prompts.detokenizer.standalone_text(own)

    def _read(
        self, completion: Completion, start: list[int], with_stops: bool
    ) -> tuple[Answer, bool]:
        """Put the tokens through the engine's criteria, and say whether they came from the text.

        The answer has no finish reason if the reply does not show why it ended.
        """
        listed_ids = self._confirmed_ids(completion)
        answer = Answer()
        new_ids = self._tokenize(completion.text) if listed_ids is None else listed_ids
        for token in [*start, *new_ids]:
            answer.extend(token, 0.0, 0.0, self.stop)
            if answer.finish_reason:
                return answer, listed_ids is None
        answer.text = self.stop.to_text(answer.ids)
        if completion.hit_limit or not with_stops:
            answer.finish_reason = "length" if completion.hit_limit else "eos"
        elif listed_ids is not None and completion.hides_tokens and self._would_stop(answer.text):
            # llama.cpp lists an end token, but not the tokens of a stop string.
            answer.finish_reason = "stop"
        return answer, listed_ids is None

    def _would_stop(self, text: str) -> bool:
        """Say whether every stop string would end an answer here, and not count as its opening."""
        return all(self.stop.first_stop(text + each) == len(text) for each in self.stop.strings)

    def _confirmed_ids(self, completion: Completion) -> list[int] | None:
        """Return the server's tokens, if they spell its text with this model's tokenizer.

        llama.cpp leaves out a token that holds only the first bytes of a character.
        """
        if completion.ids is None or (completion.hit_limit and completion.hides_tokens):
            return None
        decode = partial(self.prompts.tokenizer.decode, clean_up_tokenization_spaces=False)
        spellings = (decode(completion.ids, skip_special_tokens=skip) for skip in (False, True))
        # The text may end within the last token, where a stop string does.
        text = completion.text.lstrip().rstrip("\ufffd")
        return completion.ids if any(each.lstrip().startswith(text) for each in spellings) else None

    def _tokenize(self, text: str) -> list[int]:
        encode = partial(self.prompts.tokenizer.encode, add_special_tokens=False, verbose=False)
        ids = encode(text)
        # SentencePiece puts a space before a text, also if it begins with one.
        doubles_space = text.startswith(" ") and self.prompts.detokenizer.text(ids) == f" {text}"
        return encode(text[1:]) if doubles_space else ids


def _trial_prompt(prompts: PromptBuilder) -> list[int]:
    return prompts.encode([prompts.text(_TRIAL_QUESTION)])[0]


def _warn(message: str) -> None:
    warnings.warn(message, ProbestackWarning, stacklevel=3)
