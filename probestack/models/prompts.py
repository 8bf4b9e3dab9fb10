"""Turn a row into its prompt's text and tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import filterfalse, pairwise, takewhile
from os.path import commonprefix
from typing import Any, NamedTuple

import polars as pl
from jinja2 import TemplateError

from probestack.config.extract import LONG_FORM, placeholders
from probestack.errors import DataError, listed
from probestack.final_answer import ThinkingMarkers
from probestack.models.control_tokens import ControlTokens
from probestack.models.detokenizer import Detokenizer
from probestack.models.thinking import closing_text, markers_opened_by
from probestack.models.turns import (
    ASSISTANT,
    LETTERS,
    SYSTEM,
    USER,
    Message,
    is_system,
    joined_by_role,
    lettered,
    turn,
    with_preface,
    without_system,
)
from probestack.store.recipe import PromptRecipe
from probestack.store.schema import OPTIONAL_INPUTS, with_optional_inputs

PROMPT_COLUMNS = "question", "context", *OPTIONAL_INPUTS
"""The columns of a row that its prompt is written from."""

# Some chat templates print today's date, which would make a store's prompts differ by the day.
_TEMPLATE_DATE = date(2024, 7, 26)
_CONTRAST_ENDINGS = ("\nIs that correct? Yes", "\nIs that correct? No")
_MARKER = "AN-ANSWER"
# This stands for the question of a `long_form` row that has only a source.
_NEUTRAL_REQUEST = "Write a text that is based only on the information above."
# This many of a prompt's last tokens are enough to show how a letter is joined to it.
_SEAM_TOKENS = 4


class TokenizedRow(NamedTuple):
    prompt_ids: list[int]
    given_ids: list[int] | None
    """The tokens of the row's given answer, or None if the model is to answer."""


@dataclass(frozen=True)
class PromptBuilder:
    """The prompts of one recipe, written and tokenised for one model."""

    recipe: PromptRecipe
    tokenizer: Any

    def text(
        self,
        question: str,
        context: str | None = None,
        choices: Sequence[str] | None = None,
        messages: Sequence[Message] | None = None,
    ) -> str:
        """Return the whole prompt for a question, with the instruction and the examples.

        `messages` is the conversation whose last turn is the question. The prompt may hold escaped
        control tokens, so only `encode` can tokenise it.
        """
        recipe, own = self.recipe, self._turns(question, context, choices, messages)
        opening = list(takewhile(is_system, own))
        turns = [*self._example_turns, *own[len(opening) :]]
        if recipe.system and not any(map(is_system, own)):
            opening = [turn(SYSTEM, self._escaped(recipe.system))]
        if not recipe.chat:
            for preface in reversed([*(each["content"] for each in opening), recipe.instruction]):
                turns[0] = with_preface(preface, turns[0])
            return self._transcript(turns)
        # The instruction is not a system message, since not every template takes one.
        place = 0 if recipe.examples else -1
        turns[place] = with_preface(recipe.instruction, turns[place])
        turns = [*opening, *turns]
        roles = [each["role"] for each in turns]
        try:
            return self._render(turns if self.keeps_system_turns(roles) else without_system(turns))
        except TemplateError as error:
            raise DataError(
                f"The model's chat template refuses the conversation that ends in "
                f"{question[:40]!r}, with the roles {listed(roles)} "
                f"({error}); change or remove that row, or extract with --no-chat."
            ) from None

    def _turns(
        self,
        question: str,
        context: str | None,
        choices: Sequence[str] | None,
        messages: Sequence[Message] | None,
    ) -> list[Message]:
        """Return a row's turns, escaped, with the question written by the template."""
        turns = [*(messages or [])[:-1], turn(USER, question)]
        turns = [turn(each["role"], self._escaped(each["content"])) for each in turns]
        *earlier, last = turns if self.recipe.chat else joined_by_role(turns)
        if not self.recipe.chat:
            # In plain text, only the template shows where a user's turn begins and ends.
            earlier = [
                turn(USER, self._fill_template(each["content"])) if each["role"] == USER else each
                for each in earlier
            ]
        shown = lettered(choices) if choices and self.recipe.shows_choices else ""
        beside = self._escaped(context or ""), self._escaped(shown)
        return [*earlier, turn(USER, self._fill_template(last["content"], *beside))]

    @cached_property
    def _example_turns(self) -> list[Message]:
        turns = []
        for example in self.recipe.examples:
            messages = [each.model_dump() for each in example.messages or ()]
            asked = self._turns(example.question, example.context, example.choices, messages)
            turns += [
                *filterfalse(is_system, asked),
                turn(ASSISTANT, self._escaped(example.answer)),
            ]
        return turns

    def _transcript(self, turns: Sequence[Message]) -> str:
        """Write turns as paragraphs of plain text, with each answer right after its question."""
        paragraphs = [turns[0]["content"]]
        for before, each in pairwise(turns):
            if (before["role"], each["role"]) == (USER, ASSISTANT):
                paragraphs[-1] = self._with_answer(paragraphs[-1], each["content"])
            else:
                paragraphs.append(each["content"])
        return "\n\n".join(paragraphs)

    def _render(self, turns: Sequence[Message]) -> str:
        return self.tokenizer.apply_chat_template(
            turns,
            tokenize=False,
            add_generation_prompt=True,
            chat_template=self._chat_template,
            **{self.recipe.thinking_switch: self.recipe.thinking},
        )

    def keeps_system_turns(self, roles: Sequence[str]) -> bool:
        """Say whether the chat template writes every system turn among turns with these roles.

        Some templates refuse or drop all of them, and some those that do not come first.
        """
        if SYSTEM not in roles:
            return True
        try:
            text = self._render([turn(role, _MARKER if role == SYSTEM else "?") for role in roles])
        except TemplateError:
            return False
        return text.count(_MARKER) >= roles.count(SYSTEM)

    @cached_property
    def _chat_template(self) -> str:
        return re.sub(
            r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""",
            lambda call: repr(_TEMPLATE_DATE.strftime(call[2])),
            self.tokenizer.get_chat_template(),
        )

    @cached_property
    def _sample_conversation(self) -> str:
        turns = [turn(USER, "?"), turn(ASSISTANT, _MARKER)]
        return self.tokenizer.apply_chat_template(turns, tokenize=False)

    @cached_property
    def control_tokens(self) -> ControlTokens:
        # Some templates build a token from parts, so that only their output spells it.
        template_text = self._chat_template + self._sample_conversation if self.recipe.chat else ""
        return ControlTokens(self.tokenizer, template_text)

    @cached_property
    def detokenizer(self) -> Detokenizer:
        return Detokenizer(self.tokenizer)

    @cached_property
    def opened_thinking(self) -> ThinkingMarkers | None:
        """The markers of the thinking that every prompt opens, if it does."""
        return markers_opened_by(self.text(""))

    def end_of_turn_ids(self) -> set[int]:
        """Return the token that the chat template puts after an answer, if there is one.

        Some models do not declare it as an end token.
        """
        if not self.recipe.chat:
            return set()
        after = self._sample_conversation.rpartition(_MARKER)[2]
        first = self.tokenizer.encode(after.strip(), add_special_tokens=False)[:1]
        return set(first) & set(self.tokenizer.added_tokens_decoder)

    def _escaped(self, text: str) -> str:
        """Escape text from the data. The user's template and instruction keep their tokens."""
        return self.control_tokens.escape(text) if self.recipe.escape_control_tokens else text

    def _fill_template(self, question: str, context: str = "", choices: str = "") -> str:
        """Write a user's turn. What the template has no place for goes beside the question."""
        template = self.recipe.template
        if self.recipe.task == LONG_FORM and context:
            question = question or _NEUTRAL_REQUEST
        elif self.recipe.task == LONG_FORM:
            template = template.removeprefix("{context}\n\n")
        places = placeholders(template)
        if choices and "choices" not in places:
            question = f"{question}\n{choices}"
        text = template.format(question=question, context=context, choices=choices)
        return f"Context: {context}\n{text}" if context and "context" not in places else text

    def _with_answer(self, prompt: str, answer: str) -> str:
        spaced = self.recipe.chat or not prompt or prompt[-1].isspace()
        return prompt + answer if spaced else f"{prompt} {answer}"

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenise prompts that `text` returned."""
        # A chat template writes its own start token.
        return self.control_tokens.encode(texts, add_special_tokens=not self.recipe.chat)

    def tokenize(self, rows: pl.DataFrame) -> list[TokenizedRow]:
        """Tokenise each row's prompt as a whole, and its given answer if it has one."""
        texts = [self.text(*row) for row in with_optional_inputs(rows)[PROMPT_COLUMNS].rows()]
        return [
            TokenizedRow(ids or [self._start_id()], self._given_ids(text, ids, response))
            for text, ids, response in zip(texts, self.encode(texts), rows["response"], strict=True)
        ]

    def letter_ids(self, prompt_ids: Sequence[int], n_choices: int) -> list[list[int]]:
        """Return the tokens of each choice's letter, as an answer to this prompt."""
        ending = self.detokenizer.standalone_text(list(prompt_ids[-_SEAM_TOKENS:]))
        (ids,) = self.encode([ending])
        return [self._given_ids(ending, ids, letter) or [] for letter in LETTERS[:n_choices]]

    def contrast_endings(self) -> list[list[int]]:
        """Return the tokens that follow an answer for `contrast_yes` and for `contrast_no`."""
        return [self.tokenizer.encode(text, add_special_tokens=False) for text in _CONTRAST_ENDINGS]

    @cached_property
    def n_fixed_tokens(self) -> int:
        """The number of tokens that all prompts begin with."""
        prompts = self.encode([self.text(question) for question in ("Who?", "1")])
        return len(commonprefix(prompts))  # noqa: RUF071

    def _start_id(self) -> int:
        """Return the token that stands for an empty prompt, to predict a statement's first from."""
        start = self.tokenizer.bos_token_id
        return self.tokenizer.eos_token_id if start is None else start

    def _as_written(self, response: str) -> str:
        """Return a given answer as the model would have written it after the prompt."""
        markers = self.opened_thinking
        if not (markers and self.recipe.close_thinking):
            return self._escaped(response)
        thinking, closing, reply = response.removeprefix(markers.opening).partition(markers.closing)
        if closing or response.startswith(markers.opening):
            return self._escaped(thinking) + closing + self._escaped(reply)
        return closing_text(markers) + self._escaped(response)

    def _given_ids(self, prompt: str, ids: list[int], response: str | None) -> list[int] | None:
        if response is None:
            return None
        if not response:
            return []
        whole = self._with_answer(prompt, self._as_written(response))
        (joined,) = self.encode([whole])
        if joined[: len(ids)] == ids:
            return joined[len(ids) :]
        # A token would span the boundary. The prompt keeps the tokens that generation would see.
        return self.control_tokens.encode([whole[len(prompt) :]])[0]
