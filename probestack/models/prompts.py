"""Turn a row into its prompt's text and tokens, and check that they fit the model's context."""

import re
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import polars as pl

from probestack.config.extract import placeholders
from probestack.errors import DataError, listed
from probestack.models.control_tokens import ControlTokens
from probestack.models.detokenizer import Detokenizer
from probestack.sites import CONTRAST_PAIR
from probestack.store.recipe import PromptRecipe, Recipe

# Some chat templates print today's date, which would make a store's prompts differ by the day.
_TEMPLATE_DATE = date(2024, 7, 26)
_CONTRAST_ENDINGS = ("\nIs that correct? Yes", "\nIs that correct? No")
_ANSWER_MARKER = "AN-ANSWER"

# A row needs at most one token a byte, plus these for its context's label, a space and the seams.
_SPARE_TOKENS = 16
_ROWS_TOKENISED_AT_ONCE = 256


class TokenizedRow(NamedTuple):
    prompt_ids: list[int]
    given_ids: list[int] | None
    """The tokens of the row's given answer, or None if the model is to answer."""


@dataclass(frozen=True)
class PromptBuilder:
    """The prompts of one recipe, written and tokenised for one model."""

    recipe: PromptRecipe
    tokenizer: Any

    def text(self, question: str, context: str | None = None) -> str:
        """Return the whole prompt for a question, with the instruction and the examples.

        It may hold escaped control tokens, so only `encode` can tokenise it.
        """
        recipe = self.recipe
        asked = [
            self._fill_template(example.question, example.context) for example in recipe.examples
        ]
        asked.append(self._fill_template(question, context))
        asked[0] = "\n\n".join(filter(None, [recipe.instruction, asked[0]]))
        answers = (self._escaped(example.answer) for example in recipe.examples)
        solved = list(zip(asked, answers, strict=False))
        if not recipe.chat:
            return "\n\n".join([*(self._with_answer(*pair) for pair in solved), asked[-1]])
        # The instruction is not a system message, since not every template takes one.
        turns = [*(turn for pair in solved for turn in pair), asked[-1]]
        return self.tokenizer.apply_chat_template(
            [
                {"role": "assistant" if index % 2 else "user", "content": turn}
                for index, turn in enumerate(turns)
            ],
            tokenize=False,
            add_generation_prompt=True,
            chat_template=self._chat_template,
            enable_thinking=recipe.thinking,
        )

    @cached_property
    def _chat_template(self) -> str:
        return re.sub(
            r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""",
            lambda call: repr(_TEMPLATE_DATE.strftime(call[2])),
            self.tokenizer.get_chat_template(),
        )

    @cached_property
    def _sample_conversation(self) -> str:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER_MARKER}]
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
    def opens_thinking(self) -> bool:
        """Whether the prompt ends in the tag that the model would otherwise write itself."""
        return self.text("").rstrip().endswith("<think>")

    def end_of_turn_ids(self) -> set[int]:
        """Return the token that the chat template puts after an answer, if there is one.

        Some models do not declare it as an end token.
        """
        if not self.recipe.chat:
            return set()
        after = self._sample_conversation.rpartition(_ANSWER_MARKER)[2]
        first = self.tokenizer.encode(after.strip(), add_special_tokens=False)[:1]
        return set(first) & set(self.tokenizer.added_tokens_decoder)

    def _escaped(self, text: str) -> str:
        """Escape text from the data. The user's template and instruction keep their tokens."""
        return self.control_tokens.escape(text) if self.recipe.escape_control_tokens else text

    def _fill_template(self, question: str, context: str | None) -> str:
        question, context = self._escaped(question), self._escaped(context or "")
        text = self.recipe.template.format(question=question, context=context)
        if context and "context" not in placeholders(self.recipe.template):
            return f"Context: {context}\n{text}"
        return text

    def _with_answer(self, prompt: str, answer: str) -> str:
        spaced = self.recipe.chat or not prompt or prompt[-1].isspace()
        return prompt + answer if spaced else f"{prompt} {answer}"

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenise prompts that `text` returned."""
        # A chat template writes its own start token.
        return self.control_tokens.encode(texts, add_special_tokens=not self.recipe.chat)

    def tokenize(self, rows: pl.DataFrame) -> list[TokenizedRow]:
        """Tokenise each row's prompt as a whole, and its given answer if it has one."""
        texts = [self.text(*row) for row in rows.select("question", "context").iter_rows()]
        return [
            TokenizedRow(ids or [self._start_id()], self._given_ids(text, ids, response))
            for text, ids, response in zip(texts, self.encode(texts), rows["response"], strict=True)
        ]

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

    def _given_ids(self, prompt: str, ids: list[int], response: str | None) -> list[int] | None:
        if response is None:
            return None
        if not response:
            return []
        whole = self._with_answer(prompt, self._escaped(response))
        (joined,) = self.encode([whole])
        if joined[: len(ids)] == ids:
            return joined[len(ids) :]
        # A token would span the boundary. The prompt keeps the tokens that generation would see.
        return self.control_tokens.encode([whole[len(prompt) :]])[0]


def require_fit(
    rows: pl.DataFrame, prompts: PromptBuilder, recipe: Recipe, context_tokens: int
) -> None:
    """Refuse, by name, the rows whose prompt and answer do not fit the model's context."""
    max_new_tokens = recipe.decoding.max_new_tokens
    if CONTRAST_PAIR[0] in recipe.capture.positions:
        context_tokens -= max(map(len, prompts.contrast_endings()))
    # No token is shorter than a byte, so only the long rows need to be tokenised here.
    (shared,) = prompts.encode([prompts.text("")])
    own = sum(
        pl.col(name).str.len_bytes().fill_null(0)
        * max(1, prompts.recipe.template.count(f"{{{name}}}"))
        for name in ("question", "context")
    )
    # A given answer may have sampled ones beside it.
    min_answer = max_new_tokens if recipe.decoding.samples else 0
    answer = pl.col("response").str.len_bytes().fill_null(max_new_tokens).clip(min_answer)
    long_rows = rows.filter(answer + own + len(shared) + _SPARE_TOKENS > context_tokens)
    for chunk in long_rows.iter_slices(_ROWS_TOKENISED_AT_ONCE):
        too_long = []
        for row, request in zip(chunk.iter_rows(named=True), prompts.tokenize(chunk), strict=True):
            n_prompt = len(request.prompt_ids)
            n_answer = max_new_tokens if request.given_ids is None else len(request.given_ids)
            n_answer = max(n_answer, min_answer)
            if n_prompt + n_answer > context_tokens:
                opening = (row["question"] or row["response"])[:40]
                too_long.append(f"{row['id']} ({opening!r}: {n_prompt:,} + {n_answer:,} tokens)")
        if too_long:
            raise DataError(
                f"The model's context holds {context_tokens:,} tokens, too few for the prompt and "
                f"answer of these rows: {listed(too_long, most=3)}; shorten or remove them, or "
                "extract with lower --shots or --max-new-tokens."
            )
