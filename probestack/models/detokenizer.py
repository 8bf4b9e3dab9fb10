"""Turn an answer's tokens back into text, as they read after the prompt."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any


class Detokenizer:
    """The text of token ids, with special tokens and spaces left as the model wrote them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._anchor_length = len(self.standalone_text(self._anchor))

    def standalone_text(self, ids: Sequence[int]) -> str:
        """Decode tokens as a text of their own. SentencePiece then drops the first one's space."""
        return self._tokenizer.decode(
            list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def text(self, ids: Sequence[int]) -> str:
        """Decode tokens as the continuation of a text, so that the first one keeps its space."""
        return self.standalone_text([*self._anchor, *ids])[self._anchor_length :]

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """Return the text of each token.

        Where SentencePiece spells a character in bytes, the last byte gets the character and the
        others are empty. A byte-level token that holds part of a character shows U+FFFD for it.
        """
        texts = []
        for is_byte, group in groupby(ids, self._is_fallback_byte):
            run = list(group)
            texts += self._byte_texts(run) if is_byte else [self.text([token]) for token in run]
        return texts

    def _is_fallback_byte(self, token: int) -> bool:
        piece = self._tokenizer.convert_ids_to_tokens(token) or ""
        return bool(re.fullmatch(r"<0x[0-9A-F]{2}>", piece)) and self.text([token]) != piece

    def _byte_texts(self, ids: list[int]) -> list[str]:
        text = self.text(ids)
        texts = [part for char in text for part in (*[""] * (len(char.encode()) - 1), char)]
        # The counts differ if the bytes are not valid UTF-8. Each is then decoded as U+FFFD.
        return texts if len(texts) == len(ids) else ["\ufffd"] * len(ids)
