"""Keep the spelling of a control token, such as `<|im_end|>`, as text where the data has it.

A tokenizer cannot tell the chat template's `<|im_end|>` from one in a question. So the data's
spellings are escaped before the template is rendered. A prompt that has any is then tokenised by a
copy of the tokenizer in which the control tokens go by other names. Only the template's tokens are
given those names, and the data's spellings are tokenised in place like any other text.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from secrets import token_hex
from typing import Any

from probestack.errors import ModelError

# The nonce is random so that no data can hold it. It never reaches the model.
_NONCE = token_hex(12)
_ESCAPED = rf"<{_NONCE}-text-(\d+)>"


@dataclass(frozen=True)
class ControlTokens:
    """The added tokens of a tokenizer that stand for structure, and not for text."""

    tokenizer: Any
    template_text: str
    """The chat template's source and a sample of its output, or nothing for a plain prompt."""

    @cached_property
    def ids(self) -> dict[str, int]:
        """Each control token's id, by its spelling."""
        return {
            token.content: index
            for index, token in self.tokenizer.added_tokens_decoder.items()
            if token.special or self._is_unflagged_control(token.content)
        }

    def _is_unflagged_control(self, spelling: str) -> bool:
        """Tell tags such as `<think>` from added words, white space or HTML, which are text."""
        is_tag = re.search(r"\w", spelling) and re.search(r"[^\w\s]", spelling)
        has_bars = spelling.startswith("<|") and spelling.endswith("|>")
        return has_bars or bool(is_tag and spelling in self.template_text)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Match an escaped token or a spelling. The longest spelling wins, as in a tokenizer."""
        spellings = map(re.escape, sorted(self.ids, key=len, reverse=True))
        return re.compile("|".join([_ESCAPED, *spellings]))

    def escape(self, text: str) -> str:
        """Mark the control tokens that a text spells, so that `encode` keeps them as text."""
        return self._pattern.sub(lambda found: f"<{_NONCE}-text-{self.ids[found[0]]}>", text)

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        """Tokenise texts. One with nothing escaped gets exactly the tokenizer's own tokens."""
        encoded = self.tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)
        return [
            self._encode_escaped(text, add_special_tokens) if _NONCE in text else ids
            for text, ids in zip(texts, encoded["input_ids"], strict=True)
        ]

    def _encode_escaped(self, text: str, add_special_tokens: bool) -> list[int]:
        spellings = {str(index): spelling for spelling, index in self.ids.items()}
        renamed = self._pattern.sub(
            lambda found: spellings[found[1]] if found[1] else self._aliases[found[0]], text
        )
        return self._aliased_tokenizer.encode(renamed, add_special_tokens=add_special_tokens).ids

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {spelling: f"<{_NONCE}-control-{index}>" for spelling, index in self.ids.items()}

    @cached_property
    def _aliased_tokenizer(self) -> Any:
        if not self.tokenizer.is_fast:
            raise ModelError(
                f"A row spells a control token, which {type(self.tokenizer).__name__} cannot read "
                "as text; remove the spelling from the row, or extract with --no-chat."
            )
        backend = self.tokenizer.backend_tokenizer
        definition = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        _rename_tokens(definition, self._aliases)
        return type(backend).from_str(json.dumps(definition))


def _rename_tokens(definition: dict[str, Any], aliases: Mapping[str, str]) -> None:
    """Rename tokens throughout the contents of a `tokenizer.json`, keeping their ids.

    The vocabulary is renamed too, since it could otherwise build a control token from its spelling.
    """

    def renamed(token: str) -> str:
        return aliases.get(token, token)

    for token in definition["added_tokens"]:
        token["content"] = renamed(token["content"])
    model = definition["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed(token): index for token, index in model["vocab"].items()}
    else:
        model["vocab"] = [(renamed(token), score) for token, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = renamed(model["unk_token"])
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if aliases.keys().isdisjoint([*pair, "".join(pair)])
        ]
